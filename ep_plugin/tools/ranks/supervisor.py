"""Runs functions in child processes, and ends them all if one fails, dies or falls silent.

The parent never touches a GPU or a process group, so nothing that a child does can hang it.
"""

import ctypes
import logging
import os
import signal
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, TypeVar

from ep_plugin.errors import LoadError, RankLostError
from ep_plugin.tools.errors import InputError, RunError

T = TypeVar("T")

MARGIN_S = 20.0  # lets a rank's own deadline, which knows more, expire before ours
SETTLE_S = 0.5  # a death and its effect on the other ranks are noticed in either order
REAP_S = 10.0  # a process inside a stuck driver outlives even SIGKILL
_PR_SET_PDEATHSIG = 1


class Progress(NamedTuple):
    """A line to keep or, with a total, the state of the work."""

    text: str
    done: int = 0
    total: int | None = None


class SilenceLimit(NamedTuple):
    """How long a rank may take to its next sign of life, and the option that says so."""

    seconds: float
    option: str


class _Failure(NamedTuple):
    at: float  # zero for a death, which explains whatever else is reported
    error: Exception
    lost_peer: bool = False


class _Result(NamedTuple):
    value: Any


class Link(logging.Handler):
    """A child's line to its parent. It also carries the plugin's log, whose critical records are
    the last words of a watchdog."""

    def __init__(self, pipe: Connection) -> None:
        super().__init__(logging.WARNING)
        self._pipe = pipe
        self._sending = threading.Lock()

    def send(self, message: Progress | SilenceLimit | _Failure | _Result) -> None:
        with self._sending:
            self._pipe.send(message)

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage().removeprefix("ep-plugin: ")
        if record.levelno >= logging.CRITICAL:
            self.send(_Failure(time.monotonic(), RunError(text), lost_peer=True))
        else:
            self.send(Progress(f"warning: {text}"))


@dataclass
class _Child:
    name: str
    pid: int
    pipe: Connection
    signs_of_life: int = 0
    result: _Result | None = None
    exit_code: int | None = None

    def reap(self, until: float) -> None:
        while self.exit_code is None and time.monotonic() < until:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            if pid:
                self.exit_code = os.waitstatus_to_exitcode(status)
            else:
                time.sleep(0.01)

    def receive(self) -> object:
        try:
            return self.pipe.recv()
        except (EOFError, OSError):
            self.reap(time.monotonic() + REAP_S)
        code = self.exit_code or 0
        how = f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
        hint = "Memory may have run out." if code == -signal.SIGKILL else "See its output above."
        return _Failure(0, RunError(f"{self.name} {how} before it finished. {hint}"))


def supervise(
    jobs: Mapping[str, Callable[[Link], T]],
    silence_limit: SilenceLimit,
    show: Callable[[Progress], None],
) -> list[T]:
    """Each named job's result. Raises InputError or RunError, and leaves no process behind."""
    children: list[_Child] = []
    try:
        for name, job in jobs.items():
            children.append(_start(name, job))
        _watch(children, silence_limit, show)
        return [child.result.value for child in children if child.result]
    finally:
        for child in children:
            if child.exit_code is None:
                os.kill(child.pid, signal.SIGKILL)
        until = time.monotonic() + REAP_S
        for child in children:
            child.reap(until)
            child.pipe.close()


def _watch(
    children: list[_Child], silence_limit: SilenceLimit, show: Callable[[Progress], None]
) -> None:
    running = {child.pipe: child for child in children}
    failures: list[_Failure] = []
    while running:
        ready = wait(list(running), SETTLE_S if failures else silence_limit.seconds + MARGIN_S)
        if not ready:
            break
        for child in [child for pipe, child in running.items() if pipe in ready]:
            message = child.receive()
            if isinstance(message, SilenceLimit):
                silence_limit = message
                child.signs_of_life += 1
            elif isinstance(message, Progress):
                show(message)
            else:
                del running[child.pipe]
                if isinstance(message, _Failure):
                    failures.append(message)
                elif isinstance(message, _Result):
                    child.result = message
    least = min((child.signs_of_life for child in running.values()), default=0)
    behind = ", ".join(child.name for child in running.values() if child.signs_of_life == least)
    if failures:
        first = min(failures, key=lambda failure: failure.at)
        if first.lost_peer and behind:
            raise RunError(f"{str(first.error).rstrip('.')}. No word came from {behind}.")
        raise first.error
    if behind:
        raise RunError(
            f"{behind} hung ({silence_limit.option} {silence_limit.seconds:g}). If the machine is "
            "only slow, raise that option."
        )


def _start(name: str, job: Callable[[Link], object]) -> _Child:
    ours, theirs = Pipe()
    parent = os.getpid()
    # Until it has left this function, a child must not run its parent's handlers.
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # about BLAS's idle threads
            pid = os.fork()
        if pid == 0:
            _be_child(name, job, theirs, parent)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    theirs.close()
    return _Child(name, pid, ours)


def _be_child(name: str, job: Callable[[Link], object], pipe: Connection, parent: int) -> NoReturn:
    try:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(1)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to act on
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        os.dup2(2, 1)  # gloo, NCCL and MORI print to stdout, which is the report's
        warnings.simplefilter("ignore", FutureWarning)  # torch's, which a user cannot fix
        link = Link(pipe)
        logger = logging.getLogger("ep_plugin")
        logger.handlers, logger.propagate = [link], False
        try:
            link.send(_Result(job(link)))
        except Exception as error:
            lost_peer = isinstance(error, RankLostError)
            link.send(_Failure(time.monotonic(), _explain(name, error), lost_peer))
        with suppress(EOFError):
            pipe.recv()  # waits to be ended: an exit would look like a fault to the other ranks
    finally:
        os._exit(1)


def _explain(name: str, error: Exception) -> Exception:
    if isinstance(error, InputError | RunError):
        return error
    if isinstance(error, LoadError | RankLostError):
        return RunError(error.args[0])
    frame = traceback.extract_tb(error.__traceback__)[-1]
    cause = str(error).strip().partition("\n")[0].removeprefix("ep-plugin: ")
    where = f"{Path(frame.filename).name}:{frame.lineno}"
    return RunError(f"{name} failed with {type(error).__name__} at {where}: {cause}")

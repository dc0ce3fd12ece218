"""Runs functions in child processes, and ends them all if one fails, dies or falls silent.

The parent never touches a GPU or a process group, so nothing that a child does can hang it.
"""

import logging
import signal
import threading
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, TypeVar

from ep_plugin.errors import (
    Inconclusive,
    InputError,
    LoadError,
    RankLostError,
    RunError,
    lacks_memory,
)
from ep_plugin.tools.child import Child

P = ParamSpec("P")
S = TypeVar("S")
T = TypeVar("T")

MARGIN_S = 20.0  # lets a rank's own deadline, which knows more, expire before ours
SETTLE_S = 0.5  # a death and its effect on the other ranks are noticed in either order
REAP_S = 10.0


class StatusUpdate(NamedTuple):
    """A line to keep or, with a total, the state of the work."""

    text: str
    done: int = 0
    total: int | None = None


ShowProgress = Callable[[StatusUpdate], None]


class SilenceLimit(NamedTuple):
    """How long a rank may stay silent from now on, and the option that sets that."""

    seconds: float
    option: str


class _Failure(NamedTuple):
    at: float  # zero for a death, which explains whatever else is reported
    error: Exception
    lost_rank: bool = False


class _Result(NamedTuple):
    value: Any


class ParentPipe(logging.Handler):
    """A child's pipe to its parent. It also carries the plugin's log, in which a critical record
    means that a watchdog is about to end the child."""

    def __init__(self, pipe: Connection) -> None:
        super().__init__(logging.WARNING)
        self._pipe = pipe
        self._sending = threading.Lock()

    def send(self, message: StatusUpdate | SilenceLimit | _Failure | _Result) -> None:
        with self._sending:
            self._pipe.send(message)

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage().removeprefix("ep-plugin: ")
        if record.levelno >= logging.CRITICAL:
            self.send(_Failure(time.monotonic(), RunError(text), lost_rank=True))
        else:
            self.send(StatusUpdate(f"warning: {text}"))


def supervise(
    jobs: Mapping[str, Callable[[ParentPipe], T]],
    silence_limit: SilenceLimit,
    show: ShowProgress,
) -> list[T]:
    """Each named job's result. Raises InputError or RunError, and leaves no process behind."""
    children: dict[str, Child] = {}
    try:
        for name, job in jobs.items():
            children[name] = Child(partial(_run_job, name, job))
        results = _watch(children, silence_limit, show)
        return [results[name].value for name in jobs]
    finally:
        for child in children.values():
            child.kill()
        until = time.monotonic() + REAP_S
        for child in children.values():
            child.reap(until)


class Resident(Generic[S]):
    """An object that lives in a child process. A call that fails, dies or hangs ends that process,
    and the next call makes the object again in a new one."""

    def __init__(self, name: str, make: Callable[[], S], show: ShowProgress) -> None:
        self._name, self._make, self._show = name, make, show
        self._child: Child | None = None

    def call(
        self,
        limit: SilenceLimit,
        method: Callable[Concatenate[S, P], T],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        """Raises InputError or RunError."""
        child = self._child = self._child or Child(partial(_serve, self._name, self._make))
        try:
            with suppress(OSError):  # it has died, which is noticed next
                child.pipe.send((method, args, kwargs))
            result: T = _watch({self._name: child}, limit, self._show)[self._name].value
        except BaseException:
            self.close()
            raise
        return result

    def close(self) -> None:
        if self._child is not None:
            self._child.kill()
            self._child.reap(time.monotonic() + REAP_S)
        self._child = None


def _watch(
    children: Mapping[str, Child], silence_limit: SilenceLimit, show: ShowProgress
) -> dict[str, _Result]:
    running, results, failures = dict(children), {}, list[_Failure]()
    keep_alives: Counter[str] = Counter()
    while running:
        pipes = [child.pipe for child in running.values()]
        if not (ready := wait(pipes, SETTLE_S if failures else silence_limit.seconds + MARGIN_S)):
            break
        for name in [name for name, child in running.items() if child.pipe in ready]:
            match message := _receive(name, running[name]):
                case SilenceLimit():
                    silence_limit = message
                    keep_alives[name] += 1
                case StatusUpdate():
                    show(message)
                case _Failure():
                    failures.append(message)
                    del running[name]
                case _Result():
                    results[name] = message
                    del running[name]
    least = min((keep_alives[name] for name in running), default=0)
    behind = ", ".join(name for name in running if keep_alives[name] == least)
    if failures:
        first = min(failures, key=lambda failure: failure.at)
        if first.lost_rank and behind:
            raise RunError(f"{str(first.error).rstrip('.')}. No word came from {behind}.")
        raise first.error
    if behind:
        raise Inconclusive(
            f"{behind} hung ({silence_limit.option} {silence_limit.seconds:g}). If the machine is "
            "only slow, raise that option."
        )
    return results


def _receive(name: str, child: Child) -> object:
    try:
        return child.pipe.recv()
    except (EOFError, OSError):
        child.reap(time.monotonic() + REAP_S)
    code = child.exit_code or 0
    how = f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
    ending = f"{name} {how} before it finished."
    if code == -signal.SIGKILL:
        return _Failure(0, Inconclusive(f"{ending} Memory may have run out."))
    return _Failure(0, RunError(f"{ending} See its output above."))


def _serve(name: str, make: Callable[[], object], pipe: Connection) -> None:
    def answer(request: Any, _: ParentPipe) -> object:
        method, args, kwargs = request
        return method(made(), *args, **kwargs)

    made, request = cache(make), pipe.recv()
    while True:
        request = _run_job(name, partial(answer, request), pipe)


def _run_job(name: str, job: Callable[[ParentPipe], object], pipe: Connection) -> Any:
    """Then waits for its parent's next word."""
    warnings.simplefilter("ignore", FutureWarning)  # torch's, which a user cannot fix
    parent = ParentPipe(pipe)
    logger = logging.getLogger("ep_plugin")
    logger.handlers, logger.propagate = [parent], False
    try:
        parent.send(_Result(job(parent)))
    except Exception as error:
        lost_rank = isinstance(error, RankLostError)
        parent.send(_Failure(time.monotonic(), _explain(name, error), lost_rank))
    return pipe.recv()  # an exit would look like a fault to the other ranks


def _explain(name: str, error: Exception) -> Exception:
    if isinstance(error, InputError | RunError):
        return error
    if isinstance(error, LoadError | RankLostError):
        return RunError(error.args[0])
    frame = traceback.extract_tb(error.__traceback__)[-1]
    cause = str(error).strip().partition("\n")[0].removeprefix("ep-plugin: ")
    where = f"{Path(frame.filename).name}:{frame.lineno}"
    kind = Inconclusive if lacks_memory(error) else RunError
    return kind(f"{name} failed with {type(error).__name__} at {where}: {cause}")

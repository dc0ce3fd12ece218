"""Runs checks in a child, since a broken library or driver can crash or hang whoever calls it."""

import os
import signal
import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from typing import IO, NoReturn

from ep_plugin.errors import LoadError
from ep_plugin.tools.doctor.findings import Check, Facts, Finding, Findings, Request

EXIT_WAIT_S = 2.0  # a process inside a hung driver outlives SIGKILL


class CheckRunner:
    """One child runs check after check. If it is lost, a new one goes on with the next."""

    def __init__(self, request: Request, timeout_s: float) -> None:
        self._request, self._timeout_s = request, timeout_s
        self.facts = Facts()

    def run(self, checks: Sequence[Check]) -> Findings:
        todo = deque(checks)
        blamed: dict[str, str] = {}  # for a check that did not pass, the one that failed
        while todo:
            with _forked(self._request, checks, self._timeout_s) as child:
                while todo and child.alive:
                    check = todo.popleft()
                    if cause := next(filter(None, map(blamed.get, check.needs)), None):
                        blamed[check.name] = cause
                        text, fix = f"needs {cause}", f"Fix {cause} first."
                        yield Finding(check.name, "skipped", text, fix)
                        continue
                    for finding in self._ask(child, check, checks.index(check)):
                        if finding.status == "failed":
                            blamed[check.name] = check.name
                        yield finding

    def _ask(self, child: "_Child", check: Check, index: int) -> Findings:
        deadline = time.monotonic() + self._timeout_s
        try:
            child.pipe.send((index, self.facts))
            while child.pipe.poll(max(0, deadline - time.monotonic())):
                finding, self.facts = child.pipe.recv()
                if finding is None:
                    return
                yield finding
        except (EOFError, OSError):
            words = child.last_output()
            yield check.failed(f"the check {child.end()}{f': {words}' if words else ''}")
        else:
            child.end()
            yield check.failed(
                f"the check hung for {self._timeout_s:g} s",
                f"If this machine is only slow, raise --timeout. {check.fix}",
            )


class _Child:
    def __init__(self, pid: int, pipe: Connection, log: IO[bytes]) -> None:
        self._pid, self.pipe, self._log = pid, pipe, log
        self.alive = True

    def end(self) -> str:
        """Ends it and what it started, and says how it ended."""
        self.alive = False
        with suppress(ProcessLookupError):
            os.killpg(self._pid, signal.SIGKILL)
        deadline = time.monotonic() + EXIT_WAIT_S
        while time.monotonic() < deadline:
            pid, status = os.waitpid(self._pid, os.WNOHANG)
            if pid:
                code = os.waitstatus_to_exitcode(status)
                return f"crashed ({signal.strsignal(-code)})" if code < 0 else f"exited with {code}"
            time.sleep(0.01)
        return "was lost"

    def last_output(self) -> str:
        self._log.seek(0)
        return self._log.read().decode(errors="replace").strip().rpartition("\n")[2][:300]


@contextmanager
def _forked(request: Request, checks: Sequence[Check], timeout_s: float) -> Iterator[_Child]:
    ours, theirs = Pipe()
    sys.stdout.flush()
    # The log is in memory, so that a read-only container gets its report too.
    with ours, os.fdopen(os.memfd_create("log"), "r+b") as log:
        if not (pid := os.fork()):
            ours.close()
            _serve(theirs, log.fileno(), request, checks, timeout_s)
        theirs.close()
        child = _Child(pid, ours, log)
        try:
            os.setpgid(pid, pid)
            yield child
        finally:
            if child.alive:
                child.end()


def _serve(
    pipe: Connection, log: int, request: Request, checks: Sequence[Check], timeout_s: float
) -> NoReturn:
    try:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGALRM):
            signal.signal(number, signal.SIG_DFL)
        for stream in (1, 2):  # libraries print, and vLLM logs to stdout
            os.dup2(log, stream)
        while True:
            index, facts = pipe.recv()
            os.ftruncate(log, 0)
            os.lseek(log, 0, os.SEEK_SET)
            signal.alarm(int(timeout_s) + 10)  # in case the command is killed while this hangs
            for finding in _findings(checks[index], request, facts):
                pipe.send((finding, facts))
            signal.alarm(0)
            pipe.send((None, facts))
    finally:
        os._exit(1)


def _findings(check: Check, request: Request, facts: Facts) -> Findings:
    try:
        yield from check.run(check, request, facts)
    except LoadError as error:
        yield check.refused(error.args[0])
    except (Exception, SystemExit) as error:
        yield check.failed(f"{type(error).__name__}: {' '.join(str(error).split())[:500]}")

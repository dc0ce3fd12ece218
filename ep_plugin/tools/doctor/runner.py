"""Runs checks in a child, since a broken library or driver can crash or hang whoever calls it."""

import ctypes
import os
import time
from collections.abc import Sequence
from functools import partial
from multiprocessing.connection import Connection
from typing import IO

from msgspec.structs import replace

from ep_plugin.errors import LoadError
from ep_plugin.tools.child import Child
from ep_plugin.tools.doctor.findings import Check, DoctorRequest, Facts, Finding, Findings

REAP_S = 2.0
_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC


class CheckRunner:
    """One child runs check after check. If it is lost, a new one goes on with the next."""

    def __init__(self, request: DoctorRequest, timeout_s: float) -> None:
        self._request, self._timeout_s = request, timeout_s
        self._child: Child | None = None
        self.facts = Facts()

    def run(self, checks: Sequence[Check]) -> Findings:
        blamed: dict[str, str] = {}  # for a check that did not pass, the one that failed
        # The log is in memory, so that a read-only container gets its report too. conda-forge's
        # Pythons lack os.memfd_create().
        memory = ctypes.CDLL(None).memfd_create(b"log", _CLOSE_ON_EXEC)
        with os.fdopen(memory, "r+b", buffering=0) as log:
            try:
                for index, check in enumerate(checks):
                    if cause := next(filter(None, map(blamed.get, check.needs)), None):
                        blamed[check.name] = cause
                        text, fix = f"needs {cause}", f"Fix {cause} first."
                        yield Finding(check.name, "skipped", text, fix)
                        continue
                    for finding in self._run_in_child(checks, index, log):
                        if finding.status == "failed":
                            blamed[check.name] = check.name
                        yield finding
            finally:
                self._end_child()

    def _run_in_child(self, checks: Sequence[Check], index: int, log: IO[bytes]) -> Findings:
        self._child = self._child or Child(partial(_serve, self._request, checks), log.fileno())
        child, check, command = self._child, checks[index], self._request.command
        log.truncate(log.seek(0))
        try:
            child.pipe.send((index, self.facts))
            while child.pipe.poll(self._timeout_s):
                finding, self.facts = child.pipe.recv()
                if finding is None:
                    return
                yield finding
        except (EOFError, OSError):
            self._end_child()
            log.seek(0)
            line = log.read().decode(errors="replace").strip().rpartition("\n")[2]
            if command and any(word.startswith("--config") for word in command.arguments):
                line = ""  # only the child knew that file's secrets
            line = (command.redact(line) if command else line)[:300]
            yield check.failed(f"the check {child.ending}{line and f': {line}'}")
        else:
            self._end_child()
            fix = f"If this machine is only slow, raise --timeout. {check.fix}"
            yield check.failed(f"the check hung for {self._timeout_s:g} s", fix)

    def _end_child(self) -> None:
        if child := self._child:
            self._child = None
            child.kill()
            child.reap(time.monotonic() + REAP_S)


def _serve(request: DoctorRequest, checks: Sequence[Check], pipe: Connection) -> None:
    os.environ.update(request.command.variables if request.command else {})
    while True:
        index, facts = pipe.recv()
        for finding in _findings(checks[index], request, facts):
            pipe.send((finding, facts))
        pipe.send((None, facts))


def _findings(check: Check, request: DoctorRequest, facts: Facts) -> Findings:
    def redact(text: str) -> str:
        return request.command.redact(text) if request.command else text

    try:
        for found in check.run(check, request, facts):
            yield replace(found, text=redact(found.text), fix=found.fix and redact(found.fix))
    except LoadError as error:
        yield check.refused(redact(error.args[0]))
    except (Exception, SystemExit) as error:
        yield check.failed(f"{type(error).__name__}: {' '.join(redact(str(error)).split())[:500]}")

"""The process in which the plugin's side of a trial runs, as the rank that started it sees it."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from multiprocessing.connection import Pipe
from typing import Any, Self

import torch

from ep_plugin.runtime.trial.case import Case
from ep_plugin.text import printable
from ep_plugin.transports.topology import gpu_id

COMMAND = ("-m", "ep_plugin.runtime.trial.ours")
PATIENCE_S = 45.0  # for all waits together. While the engine's side compiles, nobody waits

_EXIT_S = 10.0  # a process inside a stuck driver outlives SIGKILL
_FAULTS = (signal.SIGABRT, signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)


class Stage(str):
    """What the kernels are to do next."""


class Failure(Exception):
    def __init__(self, cause: str, lasting: bool = False) -> None:
        super().__init__(cause, lasting)
        self.cause, self.lasting = cause, lasting


class Contender:
    """Its methods raise Failure. A new interpreter, because a fork cannot use the GPU, and
    multiprocessing allows a daemonic worker no child."""

    def __enter__(self) -> Self:
        """The process imports torch meanwhile, and takes no memory on the GPU before begin()."""
        self._stage: str | None = None
        self._left_s = PATIENCE_S
        variables = {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "HSA_DISABLE_COREDUMP_ON_EXCEPTION": "1",  # which would hold all the weights
        }
        with ExitStack() as stack:
            try:
                self._log = stack.enter_context(tempfile.TemporaryFile())
                self._pipe, theirs = Pipe()
                stack.enter_context(self._pipe)
                with theirs:
                    self._process = subprocess.Popen(
                        [sys.executable, "-P", *COMMAND, str(theirs.fileno())],
                        stdin=subprocess.DEVNULL, stdout=self._log, stderr=self._log,
                        pass_fds=[theirs.fileno()], env=os.environ | variables, process_group=0,
                    )  # fmt: skip
            except OSError as error:
                raise self._failed(first_line(error)) from None
            self._files = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        """With any compilers that it runs. Its memory is free when this returns."""
        with self._files, suppress(subprocess.TimeoutExpired):
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait(_EXIT_S)

    def begin(self, case: Case, device: torch.device) -> None:
        """It makes its weights, and compiles and checks its kernels."""
        self._send((case, device, gpu_id(device)))

    def wait_until_checked(self) -> None:
        self._receive()

    def time(self, rows: int) -> float:
        self._send(rows)
        return float(self._receive())

    def _send(self, message: object) -> None:
        with suppress(OSError):  # _receive() then finds out how it ended
            self._pipe.send(message)

    def _receive(self) -> Any:
        while True:
            began = time.monotonic()
            try:
                if not self._pipe.poll(max(self._left_s, 0)):
                    raise self._failed(f"they took over {PATIENCE_S:g} s")
                message = self._pipe.recv()
            except (EOFError, OSError):
                raise self._ended() from None
            self._left_s -= time.monotonic() - began
            if isinstance(message, Failure):
                raise self._failed(message.cause, message.lasting)
            if not isinstance(message, Stage):
                return message
            self._stage = message

    def _ended(self) -> Failure:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_S)
        code = self._process.returncode or 0
        cause = f"their process ended with {signal.strsignal(-code) if code < 0 else code!r}"
        self._log.seek(max(self._log.seek(0, os.SEEK_END) - 2000, 0))
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        last = f", after: {printable(lines[-1][:200])}" if lines else ""
        return self._failed(cause + last, -code in _FAULTS)

    def _failed(self, cause: str, lasting: bool = False) -> Failure:
        """Before the first stage no kernel of ours has run, so the cause lies around them."""
        lasting = lasting and self._stage is not None
        return Failure(f"the plugin's failed to {self._stage or 'start'}: {cause}", lasting)


def first_line(error: BaseException) -> str:
    """Triton's errors begin with a listing, and have the cause behind them."""
    while error.__cause__ is not None:
        error = error.__cause__
    text = str(getattr(error, "error_message", None) or error).strip().partition("\n")[0]
    return printable(f"{type(error).__name__}: {text[:200]}")

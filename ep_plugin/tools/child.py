"""A forked child, for code that may crash or hang whoever calls it, such as a GPU driver."""

import os
import signal
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe

from ep_plugin.health.exits import end_with_parent


def stop_signals() -> list[signal.Signals]:
    """Those that end a command cleanly. Under nohup, a closed terminal does not."""
    hangs_up = signal.getsignal(signal.SIGHUP) != signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *[signal.SIGHUP] * hangs_up]


class Child:
    """Runs `main` with the other end of `pipe`, and never outlives this process.

    Its output goes to stderr, because libraries print to stdout, which is the report's. With `log`,
    a file descriptor, its output goes there, and it leads a process group that is killed with it.
    multiprocessing.Process would wait at exit for a child that a stuck driver keeps alive.
    """

    def __init__(self, main: Callable[[Connection], None], log: int | None = None) -> None:
        self.pipe, theirs = Pipe()
        self.exit_code: int | None = None
        self._leads_group, parent = log is not None, os.getpid()
        sys.stdout.flush()
        # Until it has handlers of its own, the child must not run its parent's.
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, stop_signals())
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", DeprecationWarning)  # about BLAS's idle threads
                self._pid = os.fork()
            if self._pid == 0:
                try:
                    _set_up_child(parent, log)
                    main(theirs)
                finally:
                    os._exit(1)
            if self._leads_group:
                os.setpgid(self._pid, self._pid)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        theirs.close()

    @property
    def ending(self) -> str:
        """After reap(), for a sentence about it."""
        if (code := self.exit_code) is None:
            return "was lost"
        return f"crashed ({signal.strsignal(-code)})" if code < 0 else f"exited with {code}"

    def kill(self, number: signal.Signals = signal.SIGKILL) -> None:
        if self.exit_code is None:
            with suppress(ProcessLookupError):
                (os.killpg if self._leads_group else os.kill)(self._pid, number)

    def wait_for_end(self, until: float) -> None:
        """Until that monotonic time. It is not reaped, so kill() still reaches its group."""
        unreaped = os.WEXITED | os.WNOHANG | os.WNOWAIT
        while time.monotonic() < until and not os.waitid(os.P_PID, self._pid, unreaped):
            time.sleep(0.01)

    def reap(self, until: float) -> None:
        """Gives up at that monotonic time: a process inside a stuck driver outlives SIGKILL."""
        while self.exit_code is None and time.monotonic() < until:
            pid, status = os.waitpid(self._pid, os.WNOHANG)
            if pid:
                self.exit_code = os.waitstatus_to_exitcode(status)
            else:
                time.sleep(0.01)
        self.pipe.close()


def _set_up_child(parent: int, log: int | None) -> None:
    end_with_parent()
    if os.getppid() != parent:
        os._exit(1)
    for number in (signal.SIGINT, signal.SIGHUP):  # what the terminal sends is for the parent
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    if log is not None:
        os.dup2(log, 2)
    os.dup2(2, 1)

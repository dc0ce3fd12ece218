"""What follows a fault."""

import logging
import os
import resource
import threading
from collections.abc import Callable
from typing import Protocol

from ep_plugin.health.exits import exit_with
from ep_plugin.health.faults import Fault
from ep_plugin.metrics.exporter import count_timeout

EXIT_AFTER_S = 10.0  # after a trap, the process has this long to report its error

logger = logging.getLogger(__name__)


class Policy(Protocol):
    ends_process: bool  # if so, the monitor kills a worker that cannot act on a fault itself

    def handle(self, rank: int, fault: Fault) -> None:
        """Called once, on a thread of the plugin's, while the rest of the process may be stuck.
        Whoever found the fault watches no further."""

    def close(self) -> None:
        """The program has dealt with a failed step, and has freed its transport."""


class ExitPolicy:
    """Ends the process with status 1, so that its supervisor restarts the whole group."""

    ends_process = True

    def __init__(self, before_exit: Callable[[], None] = lambda: None) -> None:
        self._before_exit = before_exit
        self._exit: threading.Timer | None = None

    def handle(self, rank: int, fault: Fault) -> None:
        if not fault.traps:
            last_acts = [count_timeout] * fault.timed_out + [self._before_exit]
            exit_with(f"{fault.cause} Rank {rank} exits.", *last_acts)
        # A driver may never report a trap (seen when two processes trap on one GPU at once), and
        # the host then waits for ever. So might exit handlers, which is why this is no daemon.
        self._exit = threading.Timer(EXIT_AFTER_S, os._exit, [1])
        self._exit.daemon = False
        self._exit.start()  # first, as logging can block
        # On a trap ROCm writes all GPU memory to a core file, unless this limit is then 0.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        logger.critical(
            "ep-plugin: %s This step returns no token, and the worker will exit.", fault.cause
        )
        if fault.timed_out:
            count_timeout()

    def close(self) -> None:
        if self._exit is not None:
            self._exit.cancel()

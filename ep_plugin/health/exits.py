"""Ways to log and to end that work although the rest of the process is stuck."""

import ctypes
import logging
import os
import signal
import threading
import time
from collections.abc import Callable
from typing import NoReturn

LOGGING_S = 1.0  # the last line, and all that goes with it, has this long

_PR_SET_PDEATHSIG = 1

logger = logging.getLogger(__name__)


def log_aside(level: int, message: str) -> threading.Thread:
    """From a thread of its own, as logging can block."""
    return _aside(lambda: logger.log(level, "ep-plugin: %s", message))


def exit_with(message: str, *last_acts: Callable[[], object]) -> NoReturn:
    """Exits with status 1, whatever fails or blocks."""
    try:
        give_up = time.monotonic() + LOGGING_S
        line = log_aside(logging.CRITICAL, message)
        line.join(LOGGING_S / 5)  # those whom the last acts tell may kill this process
        for thread in [line, *map(_aside, last_acts)]:
            thread.join(max(give_up - time.monotonic(), 0))
    finally:
        os._exit(1)


def end_with_parent() -> None:
    """Linux kills this process when the thread that started it ends."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _aside(action: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=action, daemon=True)
    thread.start()
    return thread

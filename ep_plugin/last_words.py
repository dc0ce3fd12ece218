"""Logging and exiting, for a thread that must get on although the rest of its process is stuck."""

import logging
import os
import threading
from collections.abc import Callable
from typing import NoReturn

LOGGING_S = 2.0  # the last line has this long to be written

logger = logging.getLogger(__name__)


def log_aside(level: int, message: str) -> threading.Thread:
    """From a thread of its own, as logging can block."""
    thread = threading.Thread(
        target=lambda: logger.log(level, "ep-plugin: %s", message), daemon=True
    )
    thread.start()
    return thread


def exit_with(message: str, tell_others: Callable[[], object]) -> NoReturn:
    """Exits with status 1, whatever fails."""
    try:
        line = log_aside(logging.CRITICAL, message)
        line.join(LOGGING_S / 10)  # those who are told may kill this process
        tell_others()
        line.join(LOGGING_S)
    finally:
        os._exit(1)

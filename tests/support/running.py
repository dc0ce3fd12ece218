"""psutil counts a zombie as running, and an orphan may stay one for a while."""

from contextlib import suppress

import psutil


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False

"""Where a server's workers leave their pages, and how its front end reads them.

The first process names a directory in a variable that all later ones inherit. Each server
with metrics has a new one, so no page shows in another's scrape.
"""

import fcntl
import logging
import os
import secrets
import shutil
import tempfile
import time
from contextlib import suppress
from functools import cache
from multiprocessing.util import Finalize
from pathlib import Path

import msgspec

from ep_plugin.metrics.catalogue import METRICS

VARIABLE = "_EP_PLUGIN_METRICS_DIR"
ABANDONED_S = 3600

logger = logging.getLogger(__name__)


def reserve() -> None:
    """Names the directory early, as a fork server keeps the variables that it started with."""
    if VARIABLE not in os.environ:
        with suppress(OSError):  # create() says so
            _rename()


def create() -> None:
    """For the process that starts this host's engines. The directory goes when it exits."""
    try:
        if not Path(os.environ.get(VARIABLE, "")).name.startswith(_prefix()):
            _rename()  # the parent's, which may start other servers too
        path = Path(os.environ[VARIABLE])
        if path.is_dir():  # of an earlier engine. If that still runs, it writes its pages again
            for page in path.glob("*.json"):
                page.unlink()
            return
        path.mkdir(mode=0o700)
    except OSError as error:
        logger.error(
            "ep-plugin: this server exports no metrics, as it cannot make a directory for them "
            "(%s). Set TMPDIR to a writable one.",
            error,
        )
        return
    # Unlike atexit, this also runs in a multiprocessing child, and never in a fork of this process.
    Finalize(None, _remove, [path], exitpriority=-100)
    with suppress(OSError):  # held until the server's last process ends
        fcntl.flock(os.open(path, os.O_RDONLY), fcntl.LOCK_SH)
    _sweep(path.parent)


def write_page(name: str, page: dict[str, str]) -> None:
    """A reader finds the last page or this one, whole."""
    if VARIABLE not in os.environ:
        raise FileNotFoundError("no front end has made a directory for them")
    draft = Path(os.environ[VARIABLE], f"{name}-{os.getpid()}.draft")
    draft.write_bytes(msgspec.json.encode(page))
    draft.replace(draft.with_name(f"{name}.json"))


def scrape() -> bytes:
    """All ranks of this host, in Prometheus's text format. It never raises."""
    try:
        paths = sorted(Path(os.environ[VARIABLE]).glob("*.json"))
    except (KeyError, OSError):  # each worker says that it cannot write there
        paths = []
    pages = [_read_page(path) for path in paths]
    parts = []
    for name, type, _, help in METRICS:
        if lines := [page[name] for page in pages if name in page]:
            parts += [f"# HELP {name} {help}\n# TYPE {name} {type}\n", *lines]
    return "".join(parts).encode()


def _read_page(path: Path) -> dict[str, str]:
    try:
        return msgspec.json.decode(path.read_bytes(), type=dict[str, str])
    except (OSError, ValueError, msgspec.MsgspecError) as error:
        _warn_once(path, type(error).__name__)
        return {}


@cache
def _warn_once(path: Path, error: str) -> None:
    logger.warning("ep-plugin: scrapes leave out %s while it cannot be read (%s).", path, error)


def _prefix() -> str:
    return f"ep-plugin-{os.getpid()}-"


def _rename() -> None:
    os.environ[VARIABLE] = str(Path(tempfile.gettempdir(), _prefix() + secrets.token_hex(16)))


def _sweep(parent: Path) -> None:
    """Removes what killed servers left. A pid says nothing of another container's, and a lock may
    say nothing of another host's, so the directory must be old as well."""
    for path in parent.glob(f"ep-plugin-*-{'[0-9a-f]' * 32}"):
        with suppress(OSError):
            folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                status = os.fstat(folder)
                if status.st_uid == os.geteuid() and time.time() - status.st_mtime > ABANDONED_S:
                    fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    _remove(path)
            finally:
                os.close(folder)


def _remove(path: Path) -> None:
    with suppress(OSError):  # under another name, so that no worker adds a page meanwhile
        shutil.rmtree(path.rename(path.with_suffix(".gone")), ignore_errors=True)

"""Where a server's workers leave their pages, and how its front end reads them.

The first process names a directory in a variable that all later ones inherit. Each server
with metrics has a new one, so no page shows in another's scrape.
"""

import fcntl
import logging
import os
import secrets
import shutil
import stat
import tempfile
import threading
import time
from contextlib import suppress
from functools import cache
from multiprocessing.util import Finalize
from pathlib import Path

import msgspec

from ep_plugin.metrics import ray_relay
from ep_plugin.metrics.catalogue import METRICS

VARIABLE = "_EP_PLUGIN_METRICS_DIR"
ABANDONED_S = 3600
KEEP_S = 0.5

logger = logging.getLogger(__name__)

_keepers: dict[Path, "_Keeper"] = {}


def reserve() -> None:
    """Names the directory early, as a fork server keeps the variables that it started with."""
    if VARIABLE not in os.environ:
        _rename()


def create() -> None:
    """For the process that starts this host's engines. The directory is kept in place while that
    runs, and goes when it exits."""
    if not Path(os.environ.get(VARIABLE, "")).name.startswith(_prefix()):
        _rename()  # the parent's, which may start other servers too
    path = Path(os.environ[VARIABLE])
    if path not in _keepers:
        _keepers[path] = _Keeper(path)
        _sweep(path.parent)
    with suppress(OSError):  # an earlier engine's. If that still runs, it writes its pages again
        for page in _own(path).glob("*.json"):
            page.unlink()


def remove() -> None:
    """For a process that may not have the time for all its exit handlers, of which ours is last."""
    for path, keeper in _keepers.items():
        if path.name.startswith(_prefix()):
            keeper.end()


def write_page(name: str, page: dict[str, str]) -> None:
    """For a worker. A reader finds the last page or this one, whole."""
    send = ray_relay.send if ray_relay.VARIABLE in os.environ else store_page
    send(name, msgspec.json.encode(page))


def store_page(name: str, page: bytes) -> None:
    if VARIABLE not in os.environ:
        raise FileNotFoundError("no front end has made a directory for them")
    draft = _own(Path(os.environ[VARIABLE])) / f"{name}-{os.getpid()}.draft"
    draft.write_bytes(page)
    draft.replace(draft.with_name(f"{name}.json"))


def scrape() -> bytes:
    """All ranks of this server, in Prometheus's text format. It never raises."""
    try:
        paths = sorted(_own(Path(os.environ[VARIABLE])).glob("*.json"))
    except (KeyError, OSError):  # each worker says that it cannot write there
        paths = []
    pages = [_read_page(path) for path in paths]
    parts = []
    for name, type, _, help in METRICS:
        if lines := [page[name] for page in pages if name in page]:
            parts += [f"# HELP {name} {help}\n# TYPE {name} {type}\n", *lines]
    return "".join(parts).encode()


class _Keeper:
    """Makes the directory, and makes it again if it goes, as when a job cleans out TMPDIR."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._held: int | None = None
        self._failing = False
        self._ended = threading.Event()
        self._keep()
        self._thread = threading.Thread(target=self._run, name="ep-plugin-directory", daemon=True)
        self._thread.start()
        # Unlike atexit, this also runs in a multiprocessing child, and never in a fork of ours.
        Finalize(None, self.end, exitpriority=-100)

    def end(self) -> None:
        self._ended.set()
        self._thread.join()
        _remove(self._path)

    def _run(self) -> None:
        while not self._ended.wait(KEEP_S):
            self._keep()

    def _keep(self) -> None:
        try:
            self._path.mkdir(mode=0o700, parents=True, exist_ok=True)
            status = _own(self._path).stat()
            if stat.S_IMODE(status.st_mode) != 0o700:
                with suppress(OSError):  # some file systems have no modes
                    self._path.chmod(0o700)
            if self._held is None or not os.path.samestat(status, os.fstat(self._held)):
                self._hold()
        except OSError as error:
            if not self._failing:
                logger.error(
                    "ep-plugin: this server exports no metrics until it can make a directory for "
                    "them (%s). Make room there, or set TMPDIR to a writable one.",
                    error,
                )
            self._failing = True
        else:
            self._failing = False

    def _hold(self) -> None:
        """The lock tells other servers that it is in use."""
        last, self._held = self._held, os.open(self._path, os.O_RDONLY)
        with suppress(OSError):  # some network file systems have no locks
            fcntl.flock(self._held, fcntl.LOCK_SH | fcntl.LOCK_NB)
        if last is not None:
            os.close(last)
            logger.warning("ep-plugin: %s, for metrics, was removed and is made again.", self._path)


def _own(path: Path) -> Path:
    """Once the directory has been removed, another user can make one of its name."""
    status = path.lstat()
    ours = status.st_uid == os.geteuid() or status.st_uid == _our_uid_in(path.parent)
    if not (ours and stat.S_ISDIR(status.st_mode)):
        raise PermissionError(f"{path} is not a directory of this user's")
    return path


@cache
def _our_uid_in(folder: Path) -> int:
    """A network file system may give our files another owner."""
    with tempfile.TemporaryFile(dir=folder) as file:
        return os.fstat(file.fileno()).st_uid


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
        shutil.rmtree(_own(path).rename(path.with_suffix(".gone")), ignore_errors=True)

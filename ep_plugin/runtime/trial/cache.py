"""This host's verdicts, one file for each key. If they cannot be read or written, a load measures
again."""

import fcntl
import hashlib
import os
import threading
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import msgspec

from ep_plugin.runtime.trial.verdict import Verdict

Key = Mapping[str, str]

_UNPROVEN = ".unproven"


class Entry(msgspec.Struct, frozen=True):
    key: dict[str, str]
    verdict: Verdict


def folder() -> Path:
    root = os.environ.get("XDG_CACHE_HOME") or Path(os.environ.get("HOME", "/"), ".cache")
    return Path(root, "ep-plugin", "experts")


def digest(key: Key) -> str:
    return hashlib.sha256(msgspec.json.encode(sorted(key.items()))).hexdigest()[:24]


def path_of(key: Key) -> Path:
    return folder() / f"{digest(key)}.json"


def load(key: Key) -> Verdict | None:
    with suppress(OSError, ValueError, msgspec.MsgspecError):
        entry = msgspec.json.decode(path_of(key).read_bytes(), type=Entry)
        return entry.verdict if entry.key == key else None
    return None


def save(entry: Entry) -> bool:
    """Whether it is there now. Several ranks may write it at once."""
    path = path_of(entry.key)
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(msgspec.json.format(msgspec.json.encode(entry)))
        draft.replace(path)
    except OSError:
        with suppress(OSError):
            draft.unlink()
        return False
    return True


@contextmanager
def probation(key: Key, load: str) -> Iterator[Callable[[], None]]:
    """Leaves a mark if the function that it gives is called, and an empty one if the process ends
    meanwhile. The mark is locked until then, so that other loads do not take it for a failure."""
    draft = path_of(key).with_suffix(f".{load}.{uuid.uuid4().hex}")
    mark, failed = Path(f"{draft}{_UNPROVEN}"), threading.Event()
    with ExitStack() as stack:
        with suppress(OSError):
            fcntl.flock(stack.enter_context(draft.open("wb")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            draft.replace(mark)
        try:
            yield failed.set
        finally:
            with suppress(OSError):
                if failed.is_set():
                    mark.write_text("failed")
                else:
                    mark.unlink()


def failed_probations() -> dict[str, str]:
    """A pattern for the marks' paths, by the digests of their keys. A process may have been killed
    for any reason, so empty marks count only once two loads have left them."""
    found, deaths = set(), defaultdict(set)
    with suppress(OSError):
        for mark in folder().glob(f"*.*{_UNPROVEN}"):
            with suppress(OSError), mark.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                name, load, *_ = mark.name.split(".")
                if not mark.stat().st_size:  # which raises if its load has just passed
                    deaths[name].add(load)
                if mark.stat().st_size or len(deaths[name]) > 1:
                    found.add(name)
    return {name: str(folder() / f"{name}.*{_UNPROVEN}") for name in found}

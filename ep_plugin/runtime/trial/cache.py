"""This host's verdicts, one file for each key. If they cannot be read or written, a load measures
again."""

import fcntl
import hashlib
import os
import uuid
from collections.abc import Iterator, Mapping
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
def probation(key: Key) -> Iterator[None]:
    """Leaves a mark if what runs inside raises an error, or ends the process. The mark is locked
    meanwhile, so that other loads do not take it for a failure."""
    draft = path_of(key).with_suffix(f".{uuid.uuid4().hex}")
    mark = Path(f"{draft}{_UNPROVEN}")
    with ExitStack() as stack:
        with suppress(OSError):
            fcntl.flock(stack.enter_context(draft.open("wb")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            draft.replace(mark)
        failed = False
        try:
            yield
        except Exception:
            failed = True
            raise
        finally:
            if not failed:  # also when the user stops the server
                with suppress(OSError):
                    mark.unlink()


def failed_probations() -> dict[str, str]:
    """The marks' paths, by the digests of their keys."""
    found = {}
    with suppress(OSError):
        for mark in folder().glob(f"*{_UNPROVEN}"):
            with suppress(OSError), mark.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                if mark.exists():  # or its load has just passed
                    found[mark.name.partition(".")[0]] = str(mark)
    return found

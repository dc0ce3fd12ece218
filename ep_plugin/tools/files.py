"""Reads the text files that users give, and writes the commands' own files."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from ep_plugin.errors import InputError
from ep_plugin.text import printable

_AS_UTF8 = 'Save it as plain text in UTF-8, which a spreadsheet calls "CSV UTF-8".'


def read_text(path: Path, max_bytes: int, fix: str) -> str:
    name = printable(str(path))
    try:
        with path.open("rb") as file:
            return decode_text(file.read(max_bytes + 1), name, max_bytes, fix)
    except OSError as error:
        raise InputError(f"{name} cannot be read ({error.strerror}). {fix}") from None


def decode_text(data: bytes, name: str, max_bytes: int, fix: str) -> str:
    if len(data) > max_bytes:
        raise InputError(f"{name} is too large, at over {max_bytes >> 20} MB. {fix}")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{name} is not UTF-8 (at byte {error.start}). {_AS_UTF8}") from None
    if "\0" in text:
        raise InputError(f"{name} has NUL bytes, as UTF-16 and binary files do. {_AS_UTF8}")
    if not text.strip():
        raise InputError(f"{name} is empty. {fix}")
    return text


def write_atomically(path: Path, data: bytes) -> None:
    """A reader, or a crash, finds either the old file or the new one. A link that the user has put
    there stays, and so do the permissions of the old file."""
    target = Path(os.path.realpath(path))
    draft = target.parent / f".{target.name}.{os.getpid()}.draft"
    try:
        with draft.open("wb") as file:
            with suppress(OSError):  # there is no old file, or the file system has no modes
                shutil.copymode(target, draft)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise InputError(
            f"{path} cannot be written ({error.strerror}). Fix that, or choose another place."
        ) from None
    finally:
        with suppress(OSError):
            draft.unlink()

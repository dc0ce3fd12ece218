"""Writes a file so that a reader, or a crash, finds either the old one or the new one."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from ep_plugin.tools.errors import InputError


def write_atomically(path: Path, data: bytes) -> None:
    """A link that the user has put there stays, and so do the permissions of the old file."""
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

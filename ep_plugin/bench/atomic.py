"""Writes a file so that a reader, or a crash, finds either the old one or the new one."""

import os
from pathlib import Path

from ep_plugin.bench.errors import InputError


def write_atomically(path: Path, data: bytes) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}.draft")
    try:
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise InputError(
            f"{path} cannot be written ({error.strerror}). Mend that, or choose another place."
        ) from None
    finally:
        if draft.exists():
            draft.unlink()

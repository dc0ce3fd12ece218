"""Reads a GGUF's metadata, and names the key whose value is missing or impossible."""

from typing import Annotated, Any

import msgspec

from ep_plugin.checkpoints.gguf.errors import FileError, brief

REQUIRED: Any = object()


def between(least: float, most: float = 2**31 - 1) -> Any:
    """The type of the numbers in this range, which are whole if `least` is an int."""
    return Annotated[type(least), msgspec.Meta(ge=least, le=most)]


SIZE, POSITIVE = between(1), between(1e-30, 1e30)


class Keys:
    """Those under one prefix. `fix` ends every message."""

    def __init__(self, metadata: dict[str, Any], prefix: str, fix: str) -> None:
        self._metadata, self._prefix, self._fix = metadata, prefix, fix

    def full(self, key: str) -> str:
        return f"{self._prefix}.{key}"

    def get(self, key: str, kind: Any, default: Any = REQUIRED) -> Any:
        value = self._metadata.get(self.full(key))
        if value is None:
            if default is REQUIRED:
                raise FileError(f"the GGUF's metadata has no {self.full(key)}. {self._fix}")
            return default
        if isinstance(value, float):
            value = float(f"{value:.7g}")  # it was an FP32
        try:
            return msgspec.convert(value, kind)
        except msgspec.ValidationError as error:
            raise self.wrong(key, f"is {brief(repr(value))} ({error})") from None

    def wrong(self, key: str, why: str) -> FileError:
        return FileError(f"the GGUF's {self.full(brief(key))} {why}. {self._fix}")

"""Reads a GGUF's metadata, and names the key whose value is missing or impossible."""

from typing import Annotated, Any

import msgspec

from ep_plugin.checkpoints.gguf.errors import FileError, brief

_REQUIRED: Any = object()


def between(least: float, most: float = 2**31 - 1) -> Any:
    """The type of the numbers in this range, which are whole if `least` is an int."""
    return Annotated[type(least), msgspec.Meta(ge=least, le=most)]


class Keys:
    """Those under one prefix. `fix` ends every message."""

    def __init__(self, metadata: dict[str, Any], prefix: str, fix: str) -> None:
        self._metadata, self._prefix, self._fix = metadata, prefix, fix

    def get(self, key: str, kind: Any, default: Any = _REQUIRED) -> Any:
        value = self._metadata.get(f"{self._prefix}.{key}")
        if value is None:
            if default is _REQUIRED:
                raise FileError(f"the GGUF's metadata has no {self._prefix}.{key}. {self._fix}")
            return default
        if isinstance(value, float):
            value = float(f"{value:.7g}")  # it was an FP32
        try:
            return msgspec.convert(value, kind)
        except msgspec.ValidationError as error:
            raise self.wrong(key, f"is {brief(repr(value))} ({error})") from None

    def wrong(self, key: str, why: str) -> FileError:
        return FileError(f"the GGUF's {self._prefix}.{brief(key)} {why}. {self._fix}")

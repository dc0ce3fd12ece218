"""Errors that quote a model's files, whose text may be anything."""

from ep_plugin.errors import LoadError
from ep_plugin.text import printable

FETCH_AGAIN = "Download or copy it again."
_LONGEST_QUOTE = 80


class FileError(LoadError):
    def __str__(self) -> str:
        return printable(super().__str__())


def brief(value: object) -> str:
    text = str(value)
    return text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}..."

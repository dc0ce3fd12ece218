"""Errors that quote a model's files, whose text may be anything."""

from collections.abc import Iterator
from contextlib import contextmanager

from ep_plugin.errors import LoadError
from ep_plugin.text import printable

FETCH_AGAIN = "Download or copy it again."
_LONGEST_QUOTE = 80

# Where the user names another tokenizer, another configuration, and values that replace its own.
TOKENIZER, CONFIG = "the tokenizer setting", "the config setting"
OVERRIDES = "the overrides setting"


class FileError(LoadError):
    def __str__(self) -> str:
        return printable(super().__str__())


@contextmanager
def naming_settings(tokenizer: str, config: str, overrides: str) -> Iterator[None]:
    """Puts an engine's own names for those three into a FileError."""
    try:
        yield
    except FileError as error:
        text = error.args[0].replace(TOKENIZER, tokenizer).replace(CONFIG, config)
        error.args = (text.replace(OVERRIDES, overrides),)
        raise


def brief(value: object) -> str:
    text = str(value)
    return text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}..."

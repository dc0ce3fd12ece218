"""How the `profiles` commands take a profile."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

from typer import Argument, Option

from ep_plugin.errors import LoadError
from ep_plugin.tools.errors import InputError

Named = Annotated[
    str | None, Argument(metavar="PROFILE", help="The name of a shipped profile, or a path.")
]
RequireProfile = Annotated[bool, Option("--require-profile", help="A miss is an error.")]


def one_profile(argument: str | None, option: str | None) -> str:
    given = {argument, option} - {None}
    if len(given) != 1:
        raise InputError("name one profile, by path or as `ep-plugin profiles list` does.")
    return str(given.pop())


@contextmanager
def as_input_error() -> Iterator[None]:
    try:
        yield
    except LoadError as error:
        raise InputError(error.args[0]) from None

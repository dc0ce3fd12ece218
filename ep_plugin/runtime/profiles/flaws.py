"""How the checks of a profile report."""

from collections.abc import Iterator, Sequence

Flaws = Iterator[tuple[str, str]]  # a field, and what is wrong with it


def one_of(field: str, value: object, values: Sequence[object]) -> Flaws:
    if value not in values:
        yield field, f"is {value!r}, and must be one of {', '.join(map(str, values))}"

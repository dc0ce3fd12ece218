"""The global table that ships in the wheel."""

from functools import cache
from pathlib import Path

import msgspec

from ep_plugin.tuning.settings import TableEntry


def table_path() -> Path:
    """The shipped profiles lie beside it."""
    package = Path(__file__).parents[1]
    installed, checkout = package / "profiles", package.parent / "profiles"
    return (installed if installed.is_dir() else checkout) / "global_table.json"


@cache
def global_table() -> tuple[TableEntry, ...]:
    return msgspec.json.decode(table_path().read_bytes(), type=tuple[TableEntry, ...])

"""The global table that ships in the wheel."""

from functools import cache
from pathlib import Path

import msgspec

from ep_plugin.tuning.settings import TableEntry


@cache
def global_table() -> tuple[TableEntry, ...]:
    package = Path(__file__).parents[1]
    installed, checkout = package / "profiles", package.parent / "profiles"
    path = (installed if installed.is_dir() else checkout) / "global_table.json"
    return msgspec.json.decode(path.read_bytes(), type=tuple[TableEntry, ...])

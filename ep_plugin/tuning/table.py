"""The global table that ships in the wheel."""

from functools import cache
from pathlib import Path

import msgspec

from ep_plugin.options import Count
from ep_plugin.tuning.settings import Key, Settings, Tiles


class TableEntry(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Applies to every key that has the values in `match`, where a rank has that many compute
    units to itself."""

    match: dict[str, str | int]
    settings: Settings
    min_compute_units: int = 0

    def __post_init__(self) -> None:
        if unknown := self.match.keys() - set(Key.__struct_fields__):
            raise ValueError(f"a table entry cannot match on {', '.join(sorted(unknown))}")


class WgmmaRow(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The Hopper kernels' launch, up to a mean number of pairs for each expert, or for any."""

    pairs: Count
    stages: Count
    blocks_per_unit: Count
    burst: Count
    reads_once: bool
    even_tiles: bool = False  # an expert's pairs are shared out evenly, and not to full tiles first
    max_pairs_per_expert: float | None = None
    rounds_to_fp8: bool = False  # the activations; for a format that allows that


class Table(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    transports: tuple[TableEntry, ...]
    wgmma: dict[str, tuple[WgmmaRow, ...]]  # by format, and one for all of GGUF's
    tile_limits: tuple[float, ...]  # on the mean number of pairs for each expert
    tiles: dict[str, dict[str, tuple[Tiles, ...]]]  # Triton's, by kind of GPU, format and limit


def table_path() -> Path:
    """The shipped profiles lie beside it."""
    package = Path(__file__).parents[1]
    installed, checkout = package / "profiles", package.parent / "profiles"
    return (installed if installed.is_dir() else checkout) / "global_table.json"


@cache
def load_table() -> Table:
    return msgspec.json.decode(table_path().read_bytes(), type=Table)

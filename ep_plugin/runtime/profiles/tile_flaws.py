"""What a profile can get wrong about weight formats and their tiles."""

from ep_plugin.formats import FORMATS
from ep_plugin.runtime.profiles.flaws import Flaws, one_of
from ep_plugin.tuning.tiles import Tile

_SIDES = (16, 32, 64, 128, 256, 512)
_TILE_VALUES = {
    "pairs": _SIDES,
    "features": _SIDES,
    "depth": _SIDES,
    "warps": (1, 2, 4, 8, 16),
    "stages": tuple(range(1, 9)),
    "transposed": (0, 1),
}


def format_flaws(formats: list[str]) -> Flaws:
    for format in formats:
        yield from one_of("format", format, list(FORMATS))


def tile_flaws(tile: Tile, formats: list[str]) -> Flaws:
    for name, values in _TILE_VALUES.items():
        yield from one_of(name, getattr(tile, name), values)
    for format in formats:
        if format in FORMATS:
            yield from FORMATS[format].tile_flaws(tile)

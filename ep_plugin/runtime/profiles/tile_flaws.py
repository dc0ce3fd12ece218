"""What a profile can get wrong about weight formats and their tiles."""

from ep_plugin.runtime.profiles.flaws import Flaws, one_of
from ep_plugin.tuning.tiles import Tile

GGUF = ("q4_0", "q5_0", "q8_0", "q4_k", "q5_k", "q6_k")
FORMATS = ("dense", "fp8_block", "mxfp4", *GGUF)

# The columns that one FP8 scale covers, and one step of packed GGUF weights.
QUANTIZED_DEPTH = 128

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
        yield from one_of("format", format, FORMATS)


def tile_flaws(tile: Tile, formats: list[str]) -> Flaws:
    for name, values in _TILE_VALUES.items():
        yield from one_of(name, getattr(tile, name), values)
    if not set(formats) <= {"dense", "mxfp4"} and tile.depth != QUANTIZED_DEPTH:
        yield "depth", f"is {tile.depth}, and quantized weights need {QUANTIZED_DEPTH}"
    if "mxfp4" in formats and tile.depth < 32:
        yield "depth", f"is {tile.depth}, and an MXFP4 scale covers 32"
    if "fp8_block" in formats and tile.features > QUANTIZED_DEPTH:
        yield "features", f"is {tile.features}, and an FP8 scale covers only {QUANTIZED_DEPTH}"

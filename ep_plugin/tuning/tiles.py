"""The tiles of the grouped matmuls in Triton."""

import msgspec
from msgspec.structs import astuple


class Tile(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Of one grouped matmul."""

    pairs: int
    features: int  # of each matrix, where gate and up run together
    depth: int
    warps: int
    stages: int
    transposed: int = 0  # 1 puts the weights on the long side of the matrix instruction


class Tiles(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The two share one sort, so their `pairs` are equal."""

    gate_up: Tile
    down: Tile

    def __str__(self) -> str:
        return "/".join("x".join(map(str, astuple(tile))) for tile in (self.gate_up, self.down))


class TileSpan(msgspec.Struct, frozen=True):
    """For the steps, or the calls, that have from `min_tokens` to `max_tokens`."""

    min_tokens: int
    max_tokens: int
    tiles: Tiles
    field: str = ""  # of the profile

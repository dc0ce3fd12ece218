"""The tiles of the grouped matmuls in Triton."""

import msgspec


class Tile(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Of one grouped matmul: the fields of experts.tilings.Tiling."""

    pairs: int
    features: int
    depth: int
    warps: int
    stages: int
    transposed: int = 0


class Tiles(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The two share one sort, so their `pairs` are equal."""

    gate_up: Tile
    down: Tile

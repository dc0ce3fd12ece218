"""What is tuned, which is launch settings and tiles, and what it is tuned for."""

from collections.abc import Iterator

import msgspec
from msgspec.structs import astuple

from ep_plugin.abi import Family
from ep_plugin.options import Count, Geometry


class Key(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One family of one transport, as it is built at load."""

    gpu: str
    transport: str
    ranks: Count
    gpus_per_node: Count
    hidden: Count
    topk: Count
    experts_per_rank: Count
    wire: str
    family: Family
    capacity: Count
    ranks_per_gpu: Count = 1


class Bucket(Geometry, frozen=True):
    """The geometry for steps whose bound is at most `max_tokens`, or for any if that is None."""

    max_tokens: int | None = None


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    buckets: tuple[Bucket, ...]

    def __post_init__(self) -> None:
        *limits, last = [bucket.max_tokens for bucket in self.buckets] or [0]
        if last is not None or limits != sorted({n for n in limits if n is not None}):
            raise ValueError("buckets must have rising max_tokens, and the last one none")

    def bucket(self, bound: int) -> Bucket:
        return next(b for b in self.buckets if b.max_tokens is None or bound <= b.max_tokens)

    def spans(self, first: int, capacity: int) -> Iterator[tuple[int, int, Bucket]]:
        """Each bucket that takes a bound from `first` to `capacity`, after its first and last."""
        for bucket in self.buckets:
            last = min(bucket.max_tokens or capacity, capacity)
            if first <= last:
                yield first, last, bucket
                first = last + 1


UNSET = Settings((Bucket(),))


class Tile(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Of one grouped matmul."""

    pairs: int
    features: int  # of each matrix, where gate and up run together
    depth: int
    warps: int
    stages: int
    transposed: int = 0  # 1 puts the weights on the long side of the matrix instruction
    tail: int = 0  # a tile with no more pairs than these is multiplied as one of this size
    reach: int = 0  # where rows are short, a program takes blocks of features up to this much depth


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

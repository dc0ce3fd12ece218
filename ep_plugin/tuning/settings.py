"""What is tuned, and what it is tuned for."""

from collections.abc import Iterator

import msgspec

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


class TableEntry(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Applies to every key that has the values in `match`, where a rank has that many compute
    units to itself."""

    match: dict[str, str | int]
    settings: Settings
    min_compute_units: int = 0

    def __post_init__(self) -> None:
        if unknown := self.match.keys() - set(Key.__struct_fields__):
            raise ValueError(f"a table entry cannot match on {', '.join(sorted(unknown))}")

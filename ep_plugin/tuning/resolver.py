"""Chooses launch settings. A pure function, called once at load."""

from collections.abc import Iterable, Sequence
from typing import Literal

import msgspec
from msgspec.structs import asdict, replace

from ep_plugin.options import Geometry, Launch
from ep_plugin.tuning.matching import match, reaching, show_ranges
from ep_plugin.tuning.profile import LaunchRange, Profile
from ep_plugin.tuning.settings import UNSET, Bucket, Key, Settings
from ep_plugin.tuning.table import TableEntry

Source = Literal["override", "profile", "table", "default"]


class Resolved(msgspec.Struct, frozen=True):
    settings: Settings
    source: Source
    reason: str
    field: str | None = None  # of the profile, if some of the settings are from there
    ranges: tuple[tuple[int, int], ...] = ()  # the bounds for which they are
    lookup: Source = "default"  # the source for the others

    def source_for(self, bound: int) -> Source:
        covered = any(low <= bound <= high for low, high in self.ranges)
        return self.lookup if self.source == "profile" and not covered else self.source


def resolve(
    key: Key,
    table: Sequence[TableEntry],
    profile: Profile | None = None,
    overrides: Geometry | None = None,
    compute_units: int = 0,
    first: int = 1,
    last: int | None = None,
    default: Settings = UNSET,
) -> Resolved:
    """Overrides, field by field; then the profile, on an exact match of the whole key; then the
    table's most specific entry for a rank with that many `compute_units`; then the `default`.

    The family takes the bounds from `first` to `last`, which by default is its capacity.
    """
    lookup = _look_up(key, table, compute_units, default)
    resolved = _apply_profile(lookup, key, profile, first, last or key.capacity)
    if overrides is None or overrides == Geometry():
        return resolved
    return replace(
        resolved,
        settings=merge_buckets(_overlay(bucket, overrides) for bucket in resolved.settings.buckets),
        source="override",
        reason=f"the geometry option, over the {resolved.source}: {resolved.reason}",
    )


def _look_up(key: Key, table: Sequence[TableEntry], units: int, default: Settings) -> Resolved:
    fields = asdict(key).items()
    hits = [e for e in table if e.min_compute_units <= units and e.match.items() <= fields]
    if hits:
        best = max(hits, key=lambda entry: (len(entry.match), entry.min_compute_units))
        return Resolved(best.settings, "table", "the global table matches")
    return Resolved(default, "default", "the global table has no entry")


def _apply_profile(
    lookup: Resolved, key: Key, profile: Profile | None, first: int, last: int
) -> Resolved:
    found = match(key, profile)
    if found.entry is None:
        return replace(lookup, reason=f"{found.reason}; {lookup.reason}")
    measured = reaching(found.entry.launches, first, last)
    ranges = [r for r in measured if r.has_settings]
    if not ranges:
        why = "has no launch settings for these steps"
        if measured:
            why = f"measured {show_ranges(measured)} tokens, but its candidate was rejected"
        return replace(lookup, reason=f"{found.reason}, and {why}; {lookup.reason}")

    limits = {bucket.max_tokens or last for bucket in lookup.settings.buckets}
    limits |= {limit for r in ranges for limit in (r.min_tokens - 1, r.max_tokens)}
    buckets = []
    for limit in sorted(limit for limit in {*limits, last} if first <= limit <= last):
        bucket = replace(lookup.settings.bucket(limit), max_tokens=limit)
        covering = next((r for r in ranges if r.min_tokens <= limit <= r.max_tokens), None)
        buckets.append(bucket if covering is None else _overlay(bucket, covering))
    reason = f"{found.reason}, with launch settings for {show_ranges(ranges)} tokens"
    if sum(r.max_tokens - r.min_tokens + 1 for r in ranges) <= last - first:
        reason += f"; for other steps {lookup.reason}"
    ends, field = tuple((r.min_tokens, r.max_tokens) for r in ranges), f"{found.field}.launches"
    return Resolved(merge_buckets(buckets), "profile", reason, field, ends, lookup.source)


def _overlay(bucket: Bucket, given: Geometry | LaunchRange) -> Bucket:
    return replace(
        bucket,
        dispatch=_overlay_launch(bucket.dispatch, given.dispatch),
        combine=_overlay_launch(bucket.combine, given.combine),
        num_qp=given.num_qp or bucket.num_qp,
    )


def _overlay_launch(launch: Launch, given: Launch | None) -> Launch:
    fields = {} if given is None else asdict(given)
    return replace(launch, **{name: n for name, n in fields.items() if n is not None})


def merge_buckets(buckets: Iterable[Bucket]) -> Settings:
    """Equal neighbours become one, as MORI builds an op for each bucket."""
    merged: list[Bucket] = []
    for bucket in buckets:
        if merged and replace(merged[-1], max_tokens=bucket.max_tokens) == bucket:
            merged.pop()
        merged.append(bucket)
    return Settings((*merged[:-1], replace(merged[-1], max_tokens=None)))

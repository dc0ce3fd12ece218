"""What a load makes of its profile for one kind of layer: the experts' tiles, and the outcome."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from ep_plugin.options import Options
from ep_plugin.tuning.matching import (
    Match,
    Outcome,
    contrast,
    match,
    reaching,
    required,
    show_ranges,
)
from ep_plugin.tuning.plans import LaunchPlan
from ep_plugin.tuning.profile import Profile
from ep_plugin.tuning.resolver import Source
from ep_plugin.tuning.settings import Key, TileSpan
from ep_plugin.tuning.tiers import Tier


class ExpertKey(NamedTuple):
    """What tiles must match beside the entry's key."""

    num_experts: int
    intermediate: int
    format: str


class ProfileUse(msgspec.Struct, frozen=True):
    """For one tier."""

    key: Key
    outcome: Outcome
    source: Source  # of the launch settings, or of the tiles where the transport has none
    reason: str
    differing: tuple[str, ...]  # of the nearest entry, or of the matching entry's nearest tiles
    capacities: tuple[int, ...]
    tiles: tuple[TileSpan, ...]

    def __str__(self) -> str:
        return (
            f"profile={self.outcome} family={self.key.family} capacity={self.key.capacity} "
            f"settings={self.source} ({self.reason})"
        )


class _FoundTiles(NamedTuple):
    reason: str | None = None
    spans: tuple[TileSpan, ...] = ()
    differing: tuple[str, ...] = ()


def choose(
    options: Options,
    tiers: Sequence[Tier],
    plans: Sequence[LaunchPlan],
    profile: Profile | None,
    experts: ExpertKey,
    no_tiles: str | None = None,
) -> tuple[ProfileUse, ...]:
    """`plans` are those that run, and none where the transport has no launch settings.
    `no_tiles` says why these experts have no use for tiles, if they have none."""
    choices = []
    for index, tier in enumerate(tiers):
        key, resolved = tier.key, plans[index].resolved if plans else None
        found = match(key, profile)
        tiles = _find_tiles(found, experts, tier, no_tiles)
        outcome: Outcome
        if found.entry is None:
            outcome = "none" if profile is None else "miss"
        elif tiles.spans or (resolved and resolved.field):
            outcome = "hit"
        elif tiles.differing and not (resolved and found.entry.launches):
            outcome = "miss"  # tiles are all that the entry has, and they are for another layer
        else:
            outcome = "measured"

        source: Source = resolved.source if resolved else "profile" if tiles.spans else "default"
        reason = resolved.reason if resolved else found.reason
        if tiles.reason or (found.entry and not resolved):
            reason += f"; {tiles.reason or 'it has no tiles'}"
        if outcome == "miss" and options.require_profile:
            raise required(options, key, reason)
        differing = found.differing or tiles.differing
        choices.append(
            ProfileUse(key, outcome, source, reason, differing, found.capacities, tiles.spans)
        )
    return tuple(choices)


def _find_tiles(found: Match, wanted: ExpertKey, tier: Tier, no_tiles: str | None) -> _FoundTiles:
    if found.entry is None or not found.entry.experts:
        return _FoundTiles()
    if no_tiles:
        return _FoundTiles(f"its tiles are not used, as {no_tiles}")
    differences = [
        tuple(name for name in wanted._fields if getattr(experts, name) != getattr(wanted, name))
        for experts in found.entry.experts
    ]
    differing = min(differences, key=len)
    index = differences.index(differing)
    experts = found.entry.experts[index]
    if differing:
        details = contrast(experts, wanted, differing)
        return _FoundTiles(
            f"its tiles are not used, as they are for {details}", differing=differing
        )

    field = f"{found.field}.experts[{index}].ranges"
    measured = reaching(experts.ranges, tier.first, tier.last)
    spans = tuple(
        TileSpan(r.min_tokens, r.max_tokens, r.tiles, f"{field}[{place}].tiles")
        for place, whole in enumerate(experts.ranges)
        for r in reaching([whole], tier.first, tier.last)
        if r.tiles is not None
    )
    if spans:
        used = [r for r in measured if r.has_settings]
        return _FoundTiles(f"it has {wanted.format} tiles for {show_ranges(used)} tokens", spans)
    if measured:
        return _FoundTiles(
            f"it measured tiles for {show_ranges(measured)} tokens, and rejected them"
        )
    return _FoundTiles("it has no tiles for these steps")

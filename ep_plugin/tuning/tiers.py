"""Which family takes which steps, and under which key a profile is searched for them."""

from typing import NamedTuple

from msgspec.structs import replace

from ep_plugin.abi import Family
from ep_plugin.options import LL_MAX_TOKENS, Options
from ep_plugin.tuning.matching import canonical
from ep_plugin.tuning.profile import REACH, Entry, LaunchRange, Profile
from ep_plugin.tuning.settings import Key

# The share of a time that the other family must save, as a candidate must in the tuner's gates.
_MARGIN = 0.02

_Entries = dict[tuple[Family, int], Entry]


class Tier(NamedTuple):
    """The steps whose bound is from `first` to `last`, which is at most the key's capacity."""

    key: Key
    first: int
    last: int


def family_capacities(options: Options, capacity: int) -> dict[Family, int]:
    """As a load without a profile has them."""
    if options.family != "auto":
        return {options.family: capacity}
    switch = options.ll_max_tokens or LL_MAX_TOKENS
    return {"ll": capacity} if capacity <= switch else {"ll": switch, "ht": capacity}


def make_tiers(
    options: Options, load: Key, profile: Profile | None, buffers_per_tier: bool = False
) -> tuple[Tier, ...]:
    """`load` has the load's whole capacity, and any family.

    There is a tier for each family. Where each tier has its own buffers, an entry of a smaller
    capacity describes an op that a load can build as it was measured, and gets a tier too.
    """
    entries = _entries(load, profile) if buffers_per_tier else {}
    free = options.family == "auto" and options.ll_max_tokens is None
    tiers: list[Tier] = []
    for family, limit in family_capacities(options, load.capacity).items():
        sizes = _smaller_sizes(entries, family, _after(tiers), limit)
        top = limit
        if free and sizes:  # nobody chose this limit, so the next measured op can take its steps
            above = (n for f, n in entries if f == family and limit <= n <= REACH * sizes[-1])
            top = min(above, default=limit)
        for size, last in (*zip(sizes, sizes, strict=True), (top, limit)):
            first = _after(tiers)
            faster = _faster_family(entries, family, first, last) if free else family
            key = replace(load, family=faster, capacity=size)
            if tiers and tiers[-1].key == key:
                first = tiers.pop().first
            tiers.append(Tier(key, first, last))
    return tuple(tiers)


def _after(tiers: list[Tier]) -> int:
    return tiers[-1].last + 1 if tiers else 1


def _entries(load: Key, profile: Profile | None) -> _Entries:
    """Those that differ from the load only in their family and a smaller capacity."""
    wanted = canonical(load)
    return {
        (entry.key.family, entry.key.capacity): entry
        for entry in (profile.entries if profile else ())
        if entry.key.capacity <= load.capacity
        and replace(canonical(entry.key), family=load.family, capacity=load.capacity) == wanted
    }


def _smaller_sizes(entries: _Entries, family: Family, first: int, limit: int) -> list[int]:
    """They end where the measurements of the family's own entry begin."""
    own = entries[family, limit].launches if (family, limit) in entries else ()
    counts = [r.measured_tokens or r.max_tokens for r in own if r.max_tokens >= first]
    end = min(counts, default=limit)
    return sorted(size for f, size in entries if f == family and first <= size < end)


def _faster_family(entries: _Entries, usual: Family, first: int, last: int) -> Family:
    """The other one only if it has accepted settings, which beat what `usual` would run."""
    other: Family = "ht" if usual == "ll" else "ll"
    ours, theirs = (_measured(entries.get((f, last)), first, last) for f in (usual, other))
    if ours is None or theirs is None or not theirs.accepted:
        return usual
    to_beat = ours.candidate_us if ours.accepted else ours.reference_us
    wins = to_beat and theirs.candidate_us and theirs.candidate_us < (1 - _MARGIN) * to_beat
    return other if wins else usual


def _measured(entry: Entry | None, first: int, last: int) -> LaunchRange | None:
    """Its range that has all these steps, if that was timed at the last."""
    ranges = entry.launches if entry else ()
    covering = (r for r in ranges if r.min_tokens <= first and r.max_tokens == last)
    return next((r for r in covering if r.measured_tokens == last), None)

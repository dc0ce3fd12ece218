"""Finds a key's entry in a profile, or says how the nearest one differs."""

from collections.abc import Sequence
from math import log
from typing import Literal, NamedTuple, TypeVar

from msgspec.structs import replace

from ep_plugin.errors import LoadError
from ep_plugin.options import Options
from ep_plugin.text import printable
from ep_plugin.tuning.gpus import canonical_gpu, is_nameless
from ep_plugin.tuning.profile import Entry, Profile, Range
from ep_plugin.tuning.settings import Key

# "measured": an entry matches, and leaves everything to the lookup. "none": no profile.
Outcome = Literal["hit", "measured", "miss", "none"]

R = TypeVar("R", bound=Range)


class Match(NamedTuple):
    reason: str
    entry: Entry | None = None
    field: str = ""  # the entry's place in the file
    differing: tuple[str, ...] = ()  # where the nearest entry missed
    capacities: tuple[int, ...] = ()  # of the entries that are like that one in all else


def canonical(key: Key) -> Key:
    return replace(key, gpu=canonical_gpu(key.gpu))


def match(key: Key, profile: Profile | None) -> Match:
    if profile is None:
        return Match("no profile is selected")
    wanted, keys = canonical(key), [canonical(entry.key) for entry in profile.entries]
    index = min(range(len(keys)), key=lambda i: _distance(wanted, keys[i]))
    entry, differing = profile.entries[index], _differences(wanted, keys[index])
    alike = (other for other in keys if _differences(other, keys[index]) in ((), ("capacity",)))
    capacities = tuple(sorted(other.capacity for other in alike))
    if not differing:
        return Match(f"profile {profile.name} matches", entry, f"entries[{index}]", (), capacities)
    reason = (
        f"the nearest entry of profile {profile.name} has {contrast(entry.key, key, differing)}; "
        f"capacities on offer: {', '.join(map(str, capacities))}"
    )
    if is_nameless(entry.key.gpu):
        reason += "; that `gpu` fits any card, so put this one's name there if it was tuned on it"
    return Match(reason, differing=differing, capacities=capacities)


def required(options: Options, key: Key, reason: str) -> LoadError:
    return LoadError(
        f"require_profile is set, and {printable(str(options.profile))} misses for family "
        f"{key.family}: {reason}. `ep-plugin profiles export` prints flags that match. Or tune "
        "this set-up, or leave require_profile out."
    )


def contrast(theirs: object, ours: object, fields: Sequence[str]) -> str:
    pairs = (f"{field} {getattr(theirs, field)}, not {getattr(ours, field)}" for field in fields)
    return printable(" and ".join(pairs))


def reaching(ranges: Sequence[R], first: int, last: int) -> list[R]:
    """The ranges, in order, without the bounds that other tiers take."""
    kept = [
        replace(r, min_tokens=max(r.min_tokens, first), max_tokens=min(r.max_tokens, last))
        for r in ranges
    ]
    return sorted((r for r in kept if r.min_tokens <= r.max_tokens), key=lambda r: r.min_tokens)


def show_ranges(ranges: Sequence[Range]) -> str:
    return ", ".join(f"{r.min_tokens}-{r.max_tokens}" for r in ranges)


def _differences(a: Key, b: Key) -> tuple[str, ...]:
    return tuple(name for name in Key.__struct_fields__ if getattr(a, name) != getattr(b, name))


def _distance(a: Key, b: Key) -> tuple[int, float]:
    """Capacity counts last, as it is the easiest to change."""
    return len(set(_differences(a, b)) - {"capacity"}), abs(log(a.capacity / b.capacity))

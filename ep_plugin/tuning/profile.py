"""The format of a profile, shipped or tuned."""

from typing import Annotated, Literal

import msgspec

from ep_plugin.options import Count, Launch
from ep_plugin.tuning.settings import Key, Tiles

FORMAT_VERSION = 1
REACH = 4  # a measurement speaks for steps that are up to this many times smaller

Microseconds = Annotated[float, msgspec.Meta(gt=0, le=1e12)]


class _Record(
    msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True
):
    pass


class Provenance(_Record, frozen=True, kw_only=True):
    """Where the measurement was made. None is unknown, or absent there."""

    measured_by: str | None = None
    date: str | None = None
    gpu: str | None = None
    fabric: str | None = None
    nic: str | None = None
    driver: str | None = None
    rocm: str | None = None
    cuda: str | None = None
    mori: str | None = None
    torch: str | None = None
    triton: str | None = None
    ep_plugin: str | None = None
    commit: str | None = None
    seeds: tuple[int, ...] = ()
    routing: str | None = None
    mode: str | None = None
    experts: Literal["plugin", "engine"] | None = None  # the option, if it was given


class Range(_Record, frozen=True, kw_only=True):
    """The steps whose bound is from `min_tokens` to `max_tokens`, and the verdict for them."""

    min_tokens: Count
    max_tokens: Count
    accepted: bool
    measured_tokens: Count | None = None
    reference_us: Microseconds | None = None
    candidate_us: Microseconds | None = None


class LaunchRange(Range, frozen=True, kw_only=True):
    """Without settings it falls through to the lookup. A rejected range has settings only where
    the reference was an override, and they are the reference's."""

    num_qp: Count | None = None
    dispatch: Launch | None = None
    combine: Launch | None = None

    @property
    def has_settings(self) -> bool:
        return self.num_qp is not None or not {self.dispatch, self.combine} <= {None, Launch()}


class TileRange(Range, frozen=True, kw_only=True):
    tiles: Tiles | None = None

    @property
    def has_settings(self) -> bool:
        return self.tiles is not None


class Timing(_Record, frozen=True, kw_only=True):
    rows: Count  # the tokens of all ranks
    plugin_us: Microseconds
    engine_us: Microseconds


class Choice(_Record, frozen=True, kw_only=True):
    """Whose experts to serve with. It is for `profiles export` to pin, and no load reads it."""

    experts: Literal["plugin", "engine"]
    reason: str
    timings: tuple[Timing, ...] = ()


class ExpertEntry(_Record, frozen=True, kw_only=True):
    num_experts: Count  # on all ranks
    intermediate: Count
    format: str
    ranges: tuple[TileRange, ...]
    choice: Choice | None = None


class Entry(_Record, frozen=True, kw_only=True):
    model: str  # for people: it is not matched
    key: Key
    tp: Count = 1  # of the server without DP that has this key. It is not matched either
    launches: tuple[LaunchRange, ...] = ()
    experts: tuple[ExpertEntry, ...] = ()

    @property
    def has_ep(self) -> bool:
        shared_out = any(self.key.experts_per_rank < each.num_experts for each in self.experts)
        return self.key.ranks > 1 or (self.tp > 1 and shared_out)

    @property
    def chosen_experts(self) -> Literal["plugin", "engine"] | None:
        """None unless its layers agree."""
        chosen = {each.choice.experts for each in self.experts if each.choice}
        return chosen.pop() if len(chosen) == 1 else None


class Profile(_Record, frozen=True, kw_only=True):
    format_version: int
    name: str
    description: str = ""
    license: str | None = None  # of the figures, where they are someone else's
    provenance: Provenance
    entries: tuple[Entry, ...]

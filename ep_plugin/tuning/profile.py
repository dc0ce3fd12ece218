"""The format of a profile, shipped or tuned."""

import msgspec

from ep_plugin.tuning.settings import Key, Launch, Tiles

FORMAT_VERSION = 1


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


class Range(_Record, frozen=True, kw_only=True):
    """The steps whose bound is from `min_tokens` to `max_tokens`, and the verdict for them."""

    min_tokens: int
    max_tokens: int
    accepted: bool
    measured_tokens: int | None = None
    reference_us: float | None = None
    candidate_us: float | None = None


class LaunchRange(Range, frozen=True, kw_only=True):
    """Without settings it falls through to the lookup. A rejected range has settings only where
    the reference was an override, and they are the reference's."""

    num_qp: int | None = None
    dispatch: Launch | None = None
    combine: Launch | None = None


class TileRange(Range, frozen=True, kw_only=True):
    tiles: Tiles | None = None


class ExpertEntry(_Record, frozen=True, kw_only=True):
    num_experts: int  # on all ranks
    intermediate: int
    format: str
    ranges: tuple[TileRange, ...]


class Entry(_Record, frozen=True, kw_only=True):
    model: str  # for people: it is not matched
    key: Key
    launches: tuple[LaunchRange, ...] = ()
    experts: tuple[ExpertEntry, ...] = ()


class Profile(_Record, frozen=True, kw_only=True):
    format_version: int
    name: str
    description: str = ""
    provenance: Provenance
    entries: tuple[Entry, ...]

"""Chooses launch settings. A pure function, called once at load."""

from collections.abc import Sequence
from typing import Literal

import msgspec
from msgspec.structs import asdict, replace

from ep_plugin.options import Geometry, PhaseGeometry
from ep_plugin.tuning.settings import Bucket, Key, Launch, Profile, Settings, TableEntry

Source = Literal["override", "profile", "table", "default"]

# Resident on the smallest share of a GPU, and within 1,024 threads at either wave size.
DEFAULT = Settings((Bucket(Launch(blocks=4, warps=16), Launch(blocks=4, warps=16)),))
LEFT_TO_MORI = Settings((Bucket(Launch(), Launch()),))


class Resolved(msgspec.Struct, frozen=True):
    settings: Settings
    source: Source
    reason: str
    differing: tuple[str, ...] = ()  # where the selected profile's nearest entry missed


def resolve(
    key: Key,
    table: Sequence[TableEntry],
    profile: Profile | None = None,
    overrides: Geometry | None = None,
    compute_units: int = 0,
) -> Resolved:
    """Overrides, field by field; then the profile, on an exact match of the whole key; then the
    table's most specific entry for a rank with that many `compute_units`; then the default."""
    usable = [entry for entry in table if entry.min_compute_units <= compute_units]
    resolved = _look_up(key, usable, profile)
    if overrides is None or overrides == Geometry():
        return resolved
    buckets = tuple(
        replace(
            bucket,
            dispatch=_override(bucket.dispatch, overrides.dispatch),
            combine=_override(bucket.combine, overrides.combine),
            num_qp=overrides.num_qp or bucket.num_qp,
        )
        for bucket in resolved.settings.buckets
    )
    return Resolved(
        Settings(buckets),
        "override",
        f"the geometry option, over the {resolved.source}: {resolved.reason}",
        resolved.differing,
    )


def _look_up(key: Key, table: Sequence[TableEntry], profile: Profile | None) -> Resolved:
    differing: tuple[str, ...] = ()
    if profile is None:
        miss = "no profile is selected"
    elif key in profile.entries:
        return Resolved(profile.entries[key], "profile", f"profile {profile.name} matches")
    elif not profile.entries:
        miss = f"profile {profile.name} is empty"
    else:
        nearest = min(profile.entries, key=lambda entry: len(_differences(key, entry)))
        differing = _differences(key, nearest)
        details = (f"{f} {getattr(nearest, f)}, not {getattr(key, f)}" for f in differing)
        miss = f"the nearest entry of profile {profile.name} has {' and '.join(details)}"

    if hits := [entry for entry in table if entry.match.items() <= asdict(key).items()]:
        best = max(hits, key=lambda entry: (len(entry.match), entry.min_compute_units))
        return Resolved(best.settings, "table", f"{miss}; the global table matches", differing)
    default = LEFT_TO_MORI if key.transport == "mori" else DEFAULT
    return Resolved(default, "default", f"{miss}; the global table has no entry", differing)


def _differences(a: Key, b: Key) -> tuple[str, ...]:
    return tuple(name for name in Key.__struct_fields__ if getattr(a, name) != getattr(b, name))


def _override(launch: Launch, given: PhaseGeometry) -> Launch:
    return replace(launch, **{name: n for name, n in asdict(given).items() if n is not None})

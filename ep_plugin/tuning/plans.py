"""Which family of kernels takes which steps, and with what settings."""

from collections.abc import Sequence

import msgspec

from ep_plugin.options import Options
from ep_plugin.tuning.profile import Profile
from ep_plugin.tuning.resolver import Resolved, resolve
from ep_plugin.tuning.settings import Bucket, Family, Key, Launch
from ep_plugin.tuning.table import global_table

FAMILIES: tuple[Family, ...] = ("ll", "ht")  # in the order of ep::Family


class Plan(msgspec.Struct, frozen=True):
    """A family takes the steps up to its capacity that no earlier plan takes."""

    family: Family
    capacity: int
    resolved: Resolved

    def __str__(self) -> str:
        geometry = ",".join(map(show_bucket, self.resolved.settings.buckets))
        return (
            f"family={self.family} (up to {self.capacity} tokens) geometry={geometry} "
            f"settings={self.resolved.source} ({self.resolved.reason})"
        )


def family_capacities(options: Options, capacity: int) -> dict[Family, int]:
    if options.family != "auto":
        return {options.family: capacity}
    if capacity <= options.ll_max_tokens:
        return {"ll": capacity}
    return {"ll": options.ll_max_tokens, "ht": capacity}


def first_bounds(keys: Sequence[Key]) -> list[int]:
    """The smallest bound that each family takes."""
    return [1, *(key.capacity + 1 for key in keys[:-1])]


def resolve_plans(
    options: Options, keys: Sequence[Key], profile: Profile | None, compute_units: int
) -> tuple[Plan, ...]:
    """For a GPU with that many `compute_units`, which its ranks share."""
    plans = []
    for key, first in zip(keys, first_bounds(keys), strict=True):
        share = compute_units // key.ranks_per_gpu
        resolved = resolve(key, global_table(), profile, options.geometry, share, first)
        plans.append(Plan(key.family, key.capacity, resolved))
    return tuple(plans)


def plan_for(plans: Sequence[Plan], bound: int) -> Plan:
    return next(plan for plan in plans if bound <= plan.capacity)


def show_bucket(bucket: Bucket) -> str:
    qp = f" num_qp={bucket.num_qp}" if bucket.num_qp else ""
    return f"{show_launch(bucket.dispatch)}/{show_launch(bucket.combine)}{qp}"


def show_launch(launch: Launch) -> str:
    rdma = f"({launch.rdma_blocks} RDMA)" if launch.rdma_blocks else ""
    return f"{launch.blocks or '?'}{rdma}x{launch.warps or '?'}"

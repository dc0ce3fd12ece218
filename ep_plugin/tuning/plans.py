"""The launch settings of each tier of steps."""

from collections.abc import Sequence

import msgspec

from ep_plugin.abi import Family
from ep_plugin.options import Geometry, Launch, Options
from ep_plugin.tuning.profile import Profile
from ep_plugin.tuning.resolver import Resolved, resolve
from ep_plugin.tuning.settings import Settings
from ep_plugin.tuning.table import load_table
from ep_plugin.tuning.tiers import Tier


class LaunchPlan(msgspec.Struct, frozen=True):
    """A family takes the steps up to its capacity that no earlier plan takes."""

    family: Family
    capacity: int
    resolved: Resolved
    op_capacity: int = 0  # of its buffers, if the settings were measured with larger ones

    def __str__(self) -> str:
        geometry = ",".join(map(show_bucket, self.resolved.settings.buckets))
        return (
            f"family={self.family} (up to {self.capacity} tokens) geometry={geometry} "
            f"settings={self.resolved.source} ({self.resolved.reason})"
        )


def resolve_plans(
    options: Options, tiers: Sequence[Tier], profile: Profile | None, units: int, default: Settings
) -> tuple[LaunchPlan, ...]:
    """For a GPU with that many compute `units`, which its ranks share."""
    plans, table = [], load_table().transports
    for key, first, last in tiers:
        share = units // key.ranks_per_gpu
        resolved = resolve(key, table, profile, options.geometry, share, first, last, default)
        larger = key.capacity if resolved.field and last < key.capacity else 0
        plans.append(LaunchPlan(key.family, last, resolved, larger))
    return tuple(plans)


def plan_for(plans: Sequence[LaunchPlan], bound: int) -> LaunchPlan:
    return next(plan for plan in plans if bound <= plan.capacity)


def show_bucket(bucket: Geometry) -> str:
    qp = f" num_qp={bucket.num_qp}" if bucket.num_qp else ""
    return f"{show_launch(bucket.dispatch)}/{show_launch(bucket.combine)}{qp}"


def show_launch(launch: Launch) -> str:
    rdma = f"({launch.rdma_blocks} RDMA)" if launch.rdma_blocks else ""
    return f"{launch.blocks or '?'}{rdma}x{launch.warps or '?'}"

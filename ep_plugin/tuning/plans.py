"""Which family of kernels takes which steps, and with what settings."""

from collections.abc import Sequence
from typing import Literal

import msgspec

from ep_plugin.options import Options
from ep_plugin.tuning.resolver import Resolved
from ep_plugin.tuning.settings import Launch

Family = Literal["ll", "ht"]
FAMILIES: tuple[Family, ...] = ("ll", "ht")  # in the order of ep::Family


class Plan(msgspec.Struct, frozen=True):
    """A family takes the steps up to its capacity that no earlier plan takes."""

    family: Family
    capacity: int
    resolved: Resolved

    def __str__(self) -> str:
        settings = self.resolved.settings
        geometry = ",".join(f"{_show(b.dispatch)}/{_show(b.combine)}" for b in settings.buckets)
        qp = f" num_qp={settings.num_qp}" if settings.num_qp else ""
        return (
            f"family={self.family} (up to {self.capacity} tokens) geometry={geometry}{qp} "
            f"settings={self.resolved.source} ({self.resolved.reason})"
        )


def family_capacities(options: Options, capacity: int) -> dict[Family, int]:
    if options.family != "auto":
        return {options.family: capacity}
    if capacity <= options.ll_max_tokens:
        return {"ll": capacity}
    return {"ll": options.ll_max_tokens, "ht": capacity}


def plan_for(plans: Sequence[Plan], bound: int) -> Plan:
    return next(plan for plan in plans if bound <= plan.capacity)


def _show(launch: Launch) -> str:
    rdma = f"({launch.rdma_blocks} RDMA)" if launch.rdma_blocks else ""
    return f"{launch.blocks or '?'}{rdma}x{launch.warps or '?'}"

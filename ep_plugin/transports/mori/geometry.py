"""Turns a plan into MORI's configs, checks the geometry that they will run, and reports it."""

import os
import re
from typing import Any

from msgspec.structs import replace

from ep_plugin.errors import LoadError
from ep_plugin.transports.base import Shape
from ep_plugin.transports.facts import Site, Topology
from ep_plugin.transports.mori.library import GEOMETRY_FIELDS, VARIABLES, MoriApi
from ep_plugin.transports.mori.limits import why_not_launch
from ep_plugin.tuning import Bucket, Launch, LaunchPlan, Resolved
from ep_plugin.tuning.resolver import merge_buckets

KERNELS = {"ll": "v2_ll", "ht": "v2"}


def lay_out(
    mori: MoriApi, shape: Shape, site: Site, rank: int, plan: LaunchPlan
) -> tuple[LaunchPlan, dict[int, Any]]:
    """The plan as it will really run, and its ops' configs by their largest bound: one for each
    bucket, as an op has one set of pinned values. Allocates nothing, and talks to no other rank."""
    variables = _read_variables()
    configs, buckets, pins = {}, [], []
    for first, last, given in plan.resolved.settings.spans(1, plan.capacity):
        if given.num_qp is not None and given.num_qp < 1:
            raise LoadError(f"num_qp is {given.num_qp}. Give 1 or more, or leave it out.")
        pins.append(_pinned(given))
        size = max(last, plan.op_capacity) if last == plan.capacity else last
        fields = {"internode_kernel": KERNELS[plan.family], "max_num_inp_token_per_rank": size}
        fields |= {} if given.num_qp is None else {"num_qp_per_pe": given.num_qp}
        configs[last] = config = _config(mori, shape, site.topology, rank, **fields, **pins[-1])
        for _, most, bucket in merge_buckets(mori.schedule(config)).spans(first, last):
            for phase, launch in (("dispatch", bucket.dispatch), ("combine", bucket.combine)):
                if problem := why_not_launch(launch, site.gpus[rank].compute_units):
                    raise LoadError(_refusal(plan, phase, launch, problem, variables))
            buckets.append(replace(bucket, max_tokens=most))

    resolved = _credit(plan.resolved, pins, variables, mori.has_table_entry(config))
    return replace(plan, resolved=replace(resolved, settings=merge_buckets(buckets))), configs


def _pinned(bucket: Bucket) -> dict[str, int]:
    return {
        name: value
        for phase, launch in (("dispatch", bucket.dispatch), ("combine", bucket.combine))
        for name, value in zip(
            GEOMETRY_FIELDS[phase], (launch.blocks, launch.rdma_blocks, launch.warps), strict=True
        )
        if value is not None
    }


def _config(mori: MoriApi, shape: Shape, topology: Topology, rank: int, **fields: Any) -> Any:
    try:
        return mori.config(
            rank=rank,
            world_size=topology.size,
            gpu_per_node=topology.gpus_per_node,
            hidden_dim=shape.hidden,
            num_experts_per_rank=shape.num_experts // topology.size,
            num_experts_per_token=shape.topk,
            dispatch_data_type=shape.encoding or shape.dtype,
            combine_data_type=shape.dtype,
            scale_dim=shape.sent.num_scales,
            scale_type_size=4 if shape.encoding else 0,
            kernel_backend="hip",
            **fields,
        )
    except ValueError as error:
        raise LoadError(
            f'MORI refuses this layer: {error}. Set "transport": "collective".'
        ) from None


def _read_variables() -> dict[str, str]:
    """For each phase whose variable is set, `NAME=value`."""
    found = {}
    for phase, name in VARIABLES.items():
        if value := os.environ.get(name):
            if not re.fullmatch(r" *-?[0-9]+ *(, *-?[0-9]+ *){2}", value):
                raise LoadError(
                    f"{name} is {value!r}. Give blocks, RDMA blocks and warps, such as 64,32,8, "
                    "or unset it."
                )
            found[phase] = f"{name}={value.replace(' ', '')}"
    return found


def _refusal(
    plan: LaunchPlan, phase: str, launch: Launch, why: str, variables: dict[str, str]
) -> str:
    if phase in variables:
        fix = f"Change or unset {VARIABLES[phase]}"
    else:
        fix = f'Set all three in "geometry": {{"{phase}": ...}}; MORI chooses those left out'
    return (
        f"MORI's {plan.family} {phase} cannot run with blocks={launch.blocks}, "
        f"rdma_blocks={launch.rdma_blocks}, warps={launch.warps}: {why}. {fix}."
    )


def _credit(
    asked: Resolved, pins: list[dict[str, int]], variables: dict[str, str], in_table: bool
) -> Resolved:
    """Where the values come from, in MORI's order: its variables, what we pin, its table."""
    details = [asked.reason]
    for phase, setting in variables.items():
        ignored = any(name in pinned for pinned in pins for name in GEOMETRY_FIELDS[phase])
        details.append(f"{setting} sets {phase}" + (f", over the {asked.source}" * ignored))
    open_fields = [
        name
        for phase, names in GEOMETRY_FIELDS.items()
        for name in names
        if phase not in variables and any(name not in pinned for pinned in pins)
    ]
    given = bool(variables) or any(pins)
    if open_fields:
        what = "the rest of the geometry" if given else "the geometry"
        if variables:
            details.append(f"{what} is MORI's default, as either variable turns its table off")
        elif in_table:
            details.append(f"{what} is from MORI's table")
        else:
            details.append(f"{what} is MORI's default, as its table has no entry")

    asked = replace(asked, lookup="table" if in_table else "default")
    if variables:
        asked = replace(asked, source="override")
    elif not given and all(bucket.num_qp is None for bucket in asked.settings.buckets):
        asked = replace(asked, source=asked.lookup)
    return replace(asked, reason="; ".join(details))

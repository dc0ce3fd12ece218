"""Turns a plan into MORI's configs, checks the geometry that they will run, and reports it."""

import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec.structs import replace

from ep_plugin.errors import LoadError
from ep_plugin.transports.base import Shape
from ep_plugin.transports.mori.library import GEOMETRY_FIELDS, Library, Triple
from ep_plugin.tuning import Bucket, Launch, Plan, Resolved
from ep_plugin.tuning.limits import why_mori_cannot
from ep_plugin.tuning.resolver import merge_buckets

KERNELS = {"ll": "v2_ll", "ht": "v2"}
VARIABLES = {"dispatch": "MORI_EP_DISP_GEOM", "combine": "MORI_EP_COMB_GEOM"}


class Site(NamedTuple):
    rank: int
    ranks: int
    gpus_per_node: int
    num_cus: int


class Blueprint(NamedTuple):
    """One op, for the steps whose bound is at most `max_tokens`."""

    family: str
    max_tokens: int
    config: Any


def lay_out(library: Library, shape: Shape, site: Site, plan: Plan) -> tuple[Plan, list[Blueprint]]:
    """The plan as it will really run, and its ops: one for each bucket, since an op has one set of
    pinned values. Allocates nothing, and talks to no other rank."""
    variables = _read_variables()
    settings = plan.resolved.settings
    blueprints, buckets, pins, covered = [], [], [], 0
    for limit, given in _clip(
        [(bucket.max_tokens, bucket) for bucket in settings.buckets], 0, plan.capacity
    ):
        if given.num_qp is not None and given.num_qp < 1:
            raise LoadError(f"num_qp is {given.num_qp}. Give 1 or more, or leave it out.")
        pinned = _pinned(given)
        size = max(limit, plan.op_capacity) if limit == plan.capacity else limit
        config = _config(library, shape, site, plan.family, size, given.num_qp, pinned)
        schedule = [(most, launches) for most, *launches in library.schedule(config)]
        for most, (dispatch, combine) in _clip(schedule, covered, limit):
            for phase, triple in (("dispatch", dispatch), ("combine", combine)):
                if problem := why_mori_cannot(triple, site.num_cus):
                    raise LoadError(_refusal(plan, phase, triple, problem, variables))
            buckets.append(Bucket(_launch(dispatch), _launch(combine), most, config.num_qp_per_pe))
        blueprints.append(Blueprint(plan.family, limit, config))
        pins.append(pinned)
        covered = limit

    running = merge_buckets(buckets)
    resolved = _credit(plan.resolved, pins, variables, library.has_table_entry(config))
    return replace(plan, resolved=replace(resolved, settings=running)), blueprints


def _clip(rows: list[tuple[int | None, Any]], above: int, upto: int) -> Iterator[tuple[int, Any]]:
    """The rows, given with rising limits, that apply to some count in (above, upto]."""
    for limit, row in rows:
        if limit is None or limit >= upto:
            yield upto, row
            return
        if limit > above:
            yield limit, row


def _pinned(bucket: Bucket) -> dict[str, int]:
    return {
        name: value
        for phase, launch in (("dispatch", bucket.dispatch), ("combine", bucket.combine))
        for name, value in zip(
            GEOMETRY_FIELDS[phase], (launch.blocks, launch.rdma_blocks, launch.warps), strict=True
        )
        if value is not None
    }


def _config(
    library: Library,
    shape: Shape,
    site: Site,
    family: str,
    capacity: int,
    num_qp: int | None,
    pinned: dict[str, int],
) -> Any:
    try:
        return library.config(
            rank=site.rank,
            world_size=site.ranks,
            gpu_per_node=site.gpus_per_node,
            hidden_dim=shape.hidden,
            max_num_inp_token_per_rank=capacity,
            num_experts_per_rank=shape.num_experts // site.ranks,
            num_experts_per_token=shape.topk,
            dispatch_data_type=shape.fp8 or shape.dtype,
            combine_data_type=shape.dtype,
            scale_dim=shape.num_scales,
            scale_type_size=4 if shape.fp8 else 0,
            kernel_backend="hip",
            internode_kernel=KERNELS[family],
            **({} if num_qp is None else {"num_qp_per_pe": num_qp}),
            **pinned,
        )
    except ValueError as error:
        raise LoadError(
            f'MORI refuses this layer: {error}. Set "transport": "collective".'
        ) from None


def _launch(triple: Triple) -> Launch:
    blocks, rdma_blocks, warps = triple
    return Launch(blocks=blocks, rdma_blocks=rdma_blocks, warps=warps)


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


def _refusal(plan: Plan, phase: str, triple: Triple, why: str, variables: dict[str, str]) -> str:
    if phase in variables:
        fix = f"Change or unset {VARIABLES[phase]}"
    else:
        fix = f'Set all three in "geometry": {{"{phase}": ...}}; MORI chooses those left out'
    blocks, rdma_blocks, warps = triple
    return (
        f"MORI's {plan.family} {phase} cannot run with blocks={blocks}, rdma_blocks={rdma_blocks}, "
        f"warps={warps}: {why}. {fix}."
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

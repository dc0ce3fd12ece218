"""Builds MORI's communicator and ops, on all ranks together."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch

from ep_plugin.ops.device import describe
from ep_plugin.ops.library import synchronize
from ep_plugin.ranks import Ranks
from ep_plugin.transports.base import Shape, Transport
from ep_plugin.transports.mori import geometry, guard, library
from ep_plugin.transports.mori.transport import Lane, MoriTransport
from ep_plugin.transports.topology import Topology
from ep_plugin.tuning import Plan
from ep_plugin.tuning.resolver import LEFT_TO_MORI

_GIB = 1 << 30

_OR_COLLECTIVE = 'Or set "transport": "collective".'
_SOCKETS = f"Set MORI_SOCKET_IFNAME to an interface that all hosts can reach. {_OR_COLLECTIVE}"
_FABRIC = f"Run `mori check` on every host, and see MORI_RDMA_DEVICES. {_OR_COLLECTIVE}"
_BUILD = f"It needs hipcc, and memory in step with --max-num-batched-tokens. {_FABRIC}"


def connect_mori(
    shape: Shape,
    ranks: Ranks,
    topology: Topology,
    owners: Sequence[int],
    plans: Sequence[Plan],
    device: torch.device,
) -> Transport:
    """For arguments for which plan() chose mori. After a LoadError the process must end,
    as MORI may still be waiting in it."""
    mori = library.load()
    num_cus = describe(device).compute_units
    site = geometry.Site(ranks.rank, ranks.size, topology.gpus_per_node, num_cus)
    laid_out = ranks.together(
        lambda: [geometry.lay_out(mori, shape, site, plan) for plan in plans], _OR_COLLECTIVE
    )
    running = tuple(plan for plan, _ in laid_out)
    blueprints = [
        blueprint
        for (plan, after), (_, ops) in zip(pairwise([*plans, None]), laid_out, strict=True)
        for blueprint in ops
        if not _share_an_op(plan, after)
    ]
    # Now, because ranks that build different ops would wait for each other.
    ranks.agree({"MORI's version": library.version()})
    ranks.agree({f"MORI's launch settings for {p.family} up to {p.capacity}": p for p in running})

    together = partial(guard.together, ranks, device)
    unique_id = together(
        "open its rendezvous",
        lambda: mori.communicator.get_unique_id() if ranks.rank == 0 else None,
        _SOCKETS,
    )
    unique_id = ranks.share(unique_id)[0]
    # Only addresses are reserved. The spare ones are for alignment, and for each op's queues.
    arenas = [mori.arena_bytes(blueprint.config) for blueprint in blueprints]
    vmm_bytes = sum(size // _GIB + 2 for size in arenas) * _GIB
    communicator = together(
        "join the other ranks",
        lambda: mori.communicator.init(ranks.size, ranks.rank, unique_id, per_rank_vmm=vmm_bytes),
        _SOCKETS,
    )
    lanes = []
    for family, max_tokens, config in blueprints:
        op = together(f"build its {family} op", partial(mori.op, config, communicator), _BUILD)
        together(f"finish an empty {family} step", partial(_idle, op, shape, device), _FABRIC)
        lanes.append(Lane(max_tokens, op))
    return MoriTransport(
        shape, ranks.rank, ranks.size, running, communicator, lanes, sum(arenas), device
    )


def _share_an_op(plan: Plan | None, after: Plan | None) -> bool:
    """Neighbours with no settings do, as they would without a profile."""
    if plan is None or after is None or plan.family != after.family:
        return False
    return plan.resolved.settings == after.resolved.settings == LEFT_TO_MORI


def _idle(op: Any, shape: Shape, device: torch.device) -> None:
    """Tries the links, and has MORI make the views that it would otherwise make in a capture."""
    empty = partial(torch.empty, device=device)
    *_, routing = op.dispatch(
        empty((0, shape.hidden), dtype=shape.fp8 or shape.dtype),
        empty((0, shape.topk), dtype=torch.float32),
        None,
        empty((0, shape.topk), dtype=torch.int32),
        return_routing=True,
    )
    op.combine(op.combine_in_view(), routing=routing)
    synchronize(device)

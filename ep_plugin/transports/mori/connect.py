"""Builds MORI's communicator and ops, on all ranks together."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from ep_plugin.ops.library import synchronize
from ep_plugin.transports.base import ConnectArgs, Shape
from ep_plugin.transports.mori import geometry, guard, library
from ep_plugin.transports.mori.transport import MoriTransport
from ep_plugin.tuning import LaunchPlan
from ep_plugin.tuning.settings import UNSET

_GIB = 1 << 30

_OR_COLLECTIVE = 'Or set "transport": "collective".'
_SOCKETS = f"Set MORI_SOCKET_IFNAME to an interface that all hosts can reach. {_OR_COLLECTIVE}"
_FABRIC = f"Run `mori check` on every host, and see MORI_RDMA_DEVICES. {_OR_COLLECTIVE}"


def connect_mori(args: ConnectArgs) -> MoriTransport:
    """For arguments for which plan() chose mori. After a LoadError the process must end,
    as MORI may still be waiting in it."""
    shape, ranks, site, _, plans, *_ = args
    mori = library.MoriApi()
    laid_out = ranks.together(
        lambda: [geometry.lay_out(mori, shape, site, ranks.rank, p) for p in plans], _OR_COLLECTIVE
    )
    running = tuple(plan for plan, _ in laid_out)
    wanted = [
        (plan.family, max_tokens, config)
        for plan, after, (_, configs) in zip(plans, [*plans[1:], None], laid_out, strict=True)
        for max_tokens, config in configs.items()
        if not _share_an_op(plan, after)
    ]
    # Now, because ranks that build different ops would wait for each other.
    ranks.agree({"MORI's version": library.version()})
    ranks.agree({f"MORI's launch settings for {p.family} up to {p.capacity}": p for p in running})

    arenas = [mori.arena_bytes(config) for _, _, config in wanted]
    communicator, ops = open_ops(mori, args, wanted, arenas)
    return MoriTransport(args._replace(plans=running), communicator, ops, sum(arenas))


def open_ops(
    mori: library.MoriApi,
    args: ConnectArgs,
    wanted: Sequence[tuple[str, int, Any]],
    arenas: list[int],
) -> tuple[Any, dict[int, Any]]:
    """The communicator, and an op for each family, largest bound and config, by that bound.
    `arenas` has the bytes of each."""
    shape, ranks, site, *_, device = args
    together = partial(guard.together, ranks, device)
    unique_id = together(
        "open its rendezvous",
        lambda: mori.communicator.get_unique_id() if ranks.rank == 0 else None,
        _SOCKETS,
    )
    unique_id = ranks.share(unique_id)[0]
    # Only addresses are reserved. The spare ones are for alignment, and for each op's queues.
    vmm_bytes = sum(size // _GIB + 2 for size in arenas) * _GIB
    communicator = together(
        "join the other ranks",
        lambda: mori.communicator.init(ranks.size, ranks.rank, unique_id, per_rank_vmm=vmm_bytes),
        _SOCKETS,
    )
    ops, fix = {}, f"It needs hipcc, and memory in step with {site.wording.capacity}. {_FABRIC}"
    for family, max_tokens, config in wanted:
        op = together(f"build its {family} op", partial(mori.op, config, communicator), fix)
        together(f"finish an empty {family} step", partial(_idle, op, shape, device), _FABRIC)
        ops[max_tokens] = op
    return communicator, ops


def _share_an_op(plan: LaunchPlan, after: LaunchPlan | None) -> bool:
    """Neighbours with no settings do, as they would without a profile."""
    if after is None or plan.family != after.family:
        return False
    return plan.resolved.settings == after.resolved.settings == UNSET


def _idle(op: Any, shape: Shape, device: torch.device) -> None:
    """Tries the links, and has MORI make the views that it would otherwise make in a capture."""
    empty = partial(torch.empty, device=device)
    *_, routing = op.dispatch(
        empty((0, shape.hidden), dtype=shape.encoding or shape.dtype),
        empty((0, shape.topk), dtype=torch.float32),
        None,
        empty((0, shape.topk), dtype=torch.int32),
        return_routing=True,
    )
    op.combine(op.combine_in_view(), routing=routing)
    synchronize(device)

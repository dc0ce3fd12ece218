"""Ops over csrc/comm/peer_dispatch_combine.cu, and the layout of the memory that ranks share."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ep_plugin import abi
from ep_plugin.abi import PACK_BYTES, RECEIVE, SEND
from ep_plugin.metrics.on_host import Traffic
from ep_plugin.ops import extension
from ep_plugin.ops.library import FLOAT_TYPES, address, dtype_code, kernel_op, stream_of
from ep_plugin.ops.matmul import num_blocks
from ep_plugin.ops.stamps import native_span


@dataclass(frozen=True)
class ArenaLayout:
    """Byte offsets of one rank's buffers, after the flags. Its arena ends where the results start,
    which are an allocation of their own: an old ROCm cannot map one of 2 GiB."""

    ids: int
    weights: int
    scales: int
    x: int
    results: int
    size: int


@cache
def arena_layout(rows: int, hidden: int, itemsize: int, topk: int, quantized: bool) -> ArenaLayout:
    scales, x = (4 * num_blocks(hidden), hidden) if quantized else (0, hidden * itemsize)
    offsets = [abi.FLAG_BYTES]
    for width in (topk * 4, topk * 4, scales, x, hidden * itemsize):
        offsets.append(offsets[-1] + -(-rows * width // 256) * 256)
    return ArenaLayout(*offsets)


def resident_blocks(
    phase: str, family: int, dtype: torch.dtype, quantized: bool, warps: int
) -> int:
    """How many blocks of that kernel the current GPU can hold at once."""
    codes = (abi.EXCHANGES.index(phase), family, FLOAT_TYPES.index(dtype))
    return int(extension.load().resident_peer_blocks(*codes, quantized, warps))


def _start_round(
    tokens: Tensor,
    topk: int,
    routes: Tensor,
    arena: Tensor,
    state: Tensor,
    arenas: list[int],
    mailbox: int,
    encoding: int,
    tag: int,
    bound: int,
    stages: int,
    span: Any,
) -> tuple[Any, ArenaLayout]:
    """Checks what both phases share, and returns the ep::Round."""
    (num_tokens, hidden), capacity = tokens.shape, len(routes)
    row_bytes = hidden * tokens.itemsize
    if not num_tokens <= bound <= capacity:
        raise ValueError(f"need tokens <= bound <= capacity, not {num_tokens}, {bound}, {capacity}")
    if row_bytes % PACK_BYTES or tokens.data_ptr() % PACK_BYTES:
        raise ValueError(f"token rows must start on multiples of {PACK_BYTES} bytes")
    if not 1 <= topk <= abi.MAX_TOPK or stages not in (SEND, RECEIVE, SEND | RECEIVE):
        raise ValueError(f"top-k {topk} or stages {stages} is out of range")
    if not 0 <= encoding < len(abi.ENCODINGS) or (encoding and hidden % abi.FP8_UNIT):
        raise ValueError(f"rows of {hidden} values cannot have encoding {encoding}")
    layout = arena_layout(len(arenas) * capacity, hidden, tokens.itemsize, topk, encoding > 0)
    native = extension.load().Round(
        arenas=arenas,
        state=address("state", state, torch.int32, abi.STATE_WORDS),
        mailbox=mailbox,
        routes=address("routes", routes, torch.int32, capacity),
        tag=tag,
        rank=arenas.index(address("arena", arena, torch.uint8, layout.results)),
        num_tokens=num_tokens,
        bound=bound,
        stages=stages,
        row_bytes=row_bytes,
        span=span,
    )
    return native, layout


@kernel_op("routes", "arena", "state", "counters")
def peer_dispatch(
    x: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    owners: Tensor,
    routes: Tensor,
    arena: Tensor,
    state: Tensor,
    arenas: list[int],
    mailbox: int,
    encoding: int,
    tag: int,
    bound: int,
    geometry: list[int],
    stages: int,
    counters: Tensor | None,
    place: Sequence[int],
) -> None:
    """Sends x [T, hidden] to the ranks that own its ids [T, k], and receives into `arena`.

    `arenas` has the address of every rank's arena in this process, and `mailbox` that of an
    ep::Mailbox. `routes` [capacity] records for the combine where each token went. `encoding` is a
    place in abi.ENCODINGS, and `geometry` has the family, the blocks and the warps.
    """
    topk, span = topk_ids.shape[-1], native_span(counters, place)
    native, layout = _start_round(
        x, topk, routes, arena, state, arenas, mailbox, encoding, tag, bound, stages, span
    )
    extension.load().peer_dispatch(
        round=native,
        x=address("x", x, x.dtype, *x.shape),
        ids=address("topk_ids", topk_ids, torch.int32, len(x), topk),
        weights=address("topk_weights", topk_weights, torch.float32, len(x), topk),
        owners=address("owners", owners, torch.int32, len(owners)),
        topk=topk,
        num_experts=len(owners),
        encoding=encoding,
        x_offset=layout.x,
        scales_offset=layout.scales,
        ids_offset=layout.ids,
        weights_offset=layout.weights,
        dtype=dtype_code("x", x),
        geometry=extension.load().Geometry(*geometry),
        stream=stream_of(x),
    )


@kernel_op("out", "arena", "state", "counters")
def peer_combine(
    out: Tensor,
    topk: int,
    results: list[int],
    routes: Tensor,
    arena: Tensor,
    state: Tensor,
    arenas: list[int],
    mailbox: int,
    encoding: int,
    tag: int,
    bound: int,
    geometry: list[int],
    stages: int,
    counters: Tensor | None,
    place: Sequence[int],
) -> None:
    """out [T, hidden] = the FP32 sum, in rank order, of each token's results. Ends the round.

    `results` has the address of every rank's in this process.
    """
    span = native_span(counters, place)
    native, _ = _start_round(
        out, topk, routes, arena, state, arenas, mailbox, encoding, tag, bound, stages, span
    )
    hidden = out.shape[1]
    row_back = hidden * out.itemsize
    row_out = hidden + 4 * num_blocks(hidden) if encoding else row_back
    slots_out = (len(arenas) - 1) * bound * topk * 8  # every rank gets each id and weight
    extension.load().peer_combine(
        round=native,
        out=address("out", out, out.dtype, *out.shape),
        results=results,
        traffic=extension.load().Traffic(*Traffic(slots_out, 0, row_out, row_back)),
        dtype=dtype_code("out", out),
        geometry=extension.load().Geometry(*geometry),
        stream=stream_of(out),
    )

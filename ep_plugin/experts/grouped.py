"""The GPU path: sort the pairs by expert, then multiply tile by tile. Nothing here waits for the
device or takes a shape from data, so all of it can be captured in a graph."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from ep_plugin.experts.matrix import ExpertMatrix
from ep_plugin.experts.tilings import Tiling, choose_tilings
from ep_plugin.ops.matmul import grouped_matmul, num_blocks, quantize_fp8
from ep_plugin.ops.pairs import TILE_WORDS, group_pairs, max_tiles, sum_pairs
from ep_plugin.ops.timers import UNTIMED, Span

if TYPE_CHECKING:
    from ep_plugin.experts.swiglu import Experts

SCRATCH_BYTES = 1536 << 20  # a larger call is worked through in chunks


class Groups(NamedTuple):
    pair_expert: Tensor
    grouped_pairs: Tensor
    num_live: Tensor
    tiles: Tensor


def runs_on(x: Tensor) -> bool:
    return x.is_cuda


def mul_mat_id(matrix: ExpertMatrix, x: Tensor, ids: Tensor) -> Tensor:
    out = x.new_zeros((*ids.shape, matrix.rows), dtype=torch.float32)
    if ids.numel() == 0:
        return out
    _, tiling = choose_tilings((matrix,), x.dtype, ids.numel() / matrix.num_experts)
    groups = _group(ids, None, matrix.num_experts, tiling, UNTIMED)
    pairs_per_input = ids.shape[1] if x.ndim == 2 else 1
    inputs = _inputs_for(matrix, x.view(-1, matrix.cols))
    _project(matrix, inputs, pairs_per_input, None, groups, tiling, out.view(-1, matrix.rows))
    return out


def fused_moe(
    experts: Experts, x: Tensor, weights: Tensor, ids: Tensor, out: Tensor, span: Span
) -> None:
    chunk = _chunk_rows(experts, x.itemsize, ids.shape[1])
    for start in range(0, len(x), chunk):
        rows = slice(start, start + chunk)
        opening = span if start == 0 else UNTIMED
        closing = span if start + chunk >= len(x) else UNTIMED
        _run_chunk(experts, x[rows], weights[rows], ids[rows], out[rows], opening, closing)


def _chunk_rows(experts: Experts, itemsize: int, topk: int) -> int:
    """A power of two, at least 16, so that every chunk is aligned as the first one is."""
    inner, hidden = experts.gate.rows, experts.gate.cols
    row_bytes = topk * (hidden * itemsize + inner * (itemsize + 1)) + hidden
    return max(16, 1 << (SCRATCH_BYTES // row_bytes).bit_length() >> 1)


def _run_chunk(
    experts: Experts,
    x: Tensor,
    weights: Tensor,
    ids: Tensor,
    out: Tensor,
    opening: Span,
    closing: Span,
) -> None:
    gate, up, down = experts.gate, experts.up, experts.down
    num_pairs, topk = ids.numel(), ids.shape[1]
    first, second = choose_tilings((gate, up, down), x.dtype, num_pairs / experts.num_global)
    groups = _group(ids, experts.expert_map, gate.num_experts, first, opening)

    inner = x.new_empty((num_pairs, gate.rows))
    up_x, up_x_scales = (None, None) if up.format == gate.format else _inputs_for(up, x)
    grouped_matmul(
        *_inputs_for(gate, x), gate.data, gate.scales,
        up_x, up_x_scales, up.data, up.scales,
        experts.swiglu_limit, None, groups.grouped_pairs, groups.tiles, topk, list(first), inner,
    )  # fmt: skip

    pair_rows = x.new_empty((num_pairs, down.rows))
    inputs = _inputs_for(down, inner, groups.num_live)
    _project(down, inputs, 0, weights.view(-1), groups, second, pair_rows)
    sum_pairs(pair_rows, groups.pair_expert, out, closing.counters, closing.series)


def _group(
    ids: Tensor, expert_map: Tensor | None, num_local: int, tiling: Tiling, span: Span
) -> Groups:
    groups = Groups(
        pair_expert=torch.empty_like(ids),
        grouped_pairs=ids.new_empty(ids.numel()),
        num_live=ids.new_empty(1),
        tiles=ids.new_empty((max_tiles(ids.numel(), num_local, tiling.pairs), TILE_WORDS)),
    )
    group_pairs(ids, expert_map, num_local, tiling.pairs, *groups, span.counters, span.series)
    return groups


def _inputs_for(
    matrix: ExpertMatrix, x: Tensor, num_live: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """x as `matrix` multiplies it, and its scales."""
    if matrix.format == "dense":
        return x, None
    quantized = torch.empty_like(x, dtype=torch.float8_e4m3fn)
    scales = x.new_empty((len(x), num_blocks(matrix.cols)), dtype=torch.float32)
    quantize_fp8(x, num_live, quantized, scales)
    return quantized, scales


def _project(
    matrix: ExpertMatrix,
    inputs: tuple[Tensor, Tensor | None],
    pairs_per_input: int,
    pair_weights: Tensor | None,
    groups: Groups,
    tiling: Tiling,
    out: Tensor,
) -> None:
    grouped_matmul(
        *inputs, matrix.data, matrix.scales,
        None, None, None, None, None,
        pair_weights, groups.grouped_pairs, groups.tiles, pairs_per_input, list(tiling), out,
    )  # fmt: skip

"""The `tiled` route in Triton: sort the pairs by expert, then multiply tile by tile."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ep_plugin.experts.matrix import ExpertMatrix
from ep_plugin.experts.routes import Batch
from ep_plugin.experts.tilings import Tiling, choose_tilings
from ep_plugin.ops.matmul import grouped_matmul, num_blocks, quantize_fp8
from ep_plugin.ops.pairs import Groups, group_pairs
from ep_plugin.ops.timers import UNTIMED, Span

if TYPE_CHECKING:
    from ep_plugin.experts.swiglu import Experts


def mul_mat_id(matrix: ExpertMatrix, x: Tensor, ids: Tensor, batch: Batch, out: Tensor) -> None:
    """Writes the rows of out [pairs, rows] that belong to live pairs."""
    _, tiling = choose_tilings((matrix,), x.dtype, batch.pairs_per_expert)
    groups = _group(ids, None, matrix.num_experts, tiling, UNTIMED)
    _project(matrix, _inputs_for(matrix, x), ids.numel() // len(x), None, groups, tiling, out)


def weighted_pairs(
    experts: Experts,
    x: Tensor,
    x_scales: Tensor | None,
    weights: Tensor,
    ids: Tensor,
    dtype: torch.dtype,
    batch: Batch,
    span: Span,
) -> tuple[Tensor, Tensor]:
    """Each live pair's weighted result [pairs, hidden], and each pair's local expert or -1.

    With `x_scales`, x is quantized already, as gate and up both want it.
    """
    gate, up, down = experts.gate, experts.up, experts.down
    num_pairs, topk = ids.numel(), ids.shape[1]
    first, second = experts.tilings(batch, dtype)
    groups = _group(ids, experts.expert_map, gate.num_experts, first, span)

    inner = x.new_empty((num_pairs, gate.rows), dtype=dtype)
    inputs = _inputs_for(gate, x) if x_scales is None else (x, x_scales)
    same_inputs = (gate.format == "fp8_block") == (up.format == "fp8_block")
    up_x, up_x_scales = (None, None) if same_inputs else _inputs_for(up, x)
    grouped_matmul(
        *inputs, gate.data, gate.scales, gate.format,
        up_x, up_x_scales, up.data, up.scales, up.format,
        experts.swiglu_limit, None, groups.grouped_pairs, groups.tiles, topk, list(first), inner,
    )  # fmt: skip

    pair_rows = inner.new_empty((num_pairs, down.rows))
    inputs = _inputs_for(down, inner, groups.num_live)
    _project(down, inputs, 0, weights.view(-1), groups, second, pair_rows)
    return pair_rows, groups.pair_expert


def _group(
    ids: Tensor, expert_map: Tensor | None, num_local: int, tiling: Tiling, span: Span
) -> Groups:
    groups = Groups.empty(ids, num_local, tiling.pairs)
    group_pairs(ids, expert_map, num_local, tiling.pairs, *groups, span.counters, span.place)
    return groups


def _inputs_for(
    matrix: ExpertMatrix, x: Tensor, num_live: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """x as `matrix` multiplies it, and its scales."""
    if matrix.format != "fp8_block":
        return x, None
    quantized = torch.empty_like(x, dtype=matrix.data.dtype)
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
        *inputs, matrix.data, matrix.scales, matrix.format,
        None, None, None, None, None, None,
        pair_weights, groups.grouped_pairs, groups.tiles, pairs_per_input, list(tiling), out,
    )  # fmt: skip

"""The routes that multiply GGUF weights by Q8_1 activations, in integers.

`grouped` and `per_pair` run the same mat-vec kernels, one on tiles of pairs that share an expert
and the other on single pairs, so their results have the same bits.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ep_plugin.experts.matrix import ExpertMatrix
from ep_plugin.metrics.routes import Route
from ep_plugin.ops.device import Device
from ep_plugin.ops.pairs import Groups
from ep_plugin.ops.q8 import TILE_ROWS, empty_q8, prepare_q8, q8_product, q8_swiglu
from ep_plugin.ops.timers import UNTIMED, Span

if TYPE_CHECKING:
    from ep_plugin.experts.swiglu import Experts

# Each pair's local expert; and the sorted pairs and their tiles, where the route sorts.
Work = tuple[Tensor, Tensor | None, Tensor | None]


def runs(route: Route, device: Device) -> bool:
    """Whether this module has the kernels of a GPU route."""
    if route.name == "tiled":
        return route.reason != "format" and device.has_int8_mma
    return route.name in TILE_ROWS


def mul_mat_id(matrix: ExpertMatrix, x: Tensor, ids: Tensor, route: str, out: Tensor) -> None:
    """Writes the rows of out [pairs, rows] that belong to live pairs."""
    inputs, work = _prepare(x, ids, None, matrix.num_experts, route, UNTIMED)
    q8_product(inputs, matrix.data, matrix.format, matrix.cols, None, route, *work, out)


def weighted_pairs(
    experts: Experts, x: Tensor, weights: Tensor, ids: Tensor, route: str, span: Span
) -> tuple[Tensor, Tensor]:
    """Each live pair's weighted result [pairs, hidden], and each pair's local expert or -1."""
    gate, up, down = experts.gate, experts.up, experts.down
    inner = empty_q8(ids.numel(), down.cols, x.device)
    pair_rows = x.new_empty((ids.numel(), down.rows))
    inputs, work = _prepare(x, ids, experts.expert_map, gate.num_experts, route, span)
    q8_swiglu(
        inputs, gate.data, gate.format, up.data, up.format, gate.rows, gate.cols,
        experts.swiglu_limit, route, *work, inner,
    )  # fmt: skip
    q8_product(inner, down.data, down.format, down.cols, weights.view(-1), route, *work, pair_rows)
    return pair_rows, work[0]


def _prepare(
    x: Tensor, ids: Tensor, expert_map: Tensor | None, num_local: int, route: str, span: Span
) -> tuple[Tensor, Work]:
    inputs = empty_q8(len(x), x.shape[1], x.device)
    pair_expert, grouped_pairs, num_live, tiles = (
        (torch.empty_like(ids), None, None, None)
        if route == "per_pair"
        else Groups.empty(ids, num_local, TILE_ROWS[route])
    )
    prepare_q8(
        x, ids, expert_map, num_local, route, inputs,
        pair_expert, grouped_pairs, num_live, tiles, span.counters, span.place,
    )  # fmt: skip
    return inputs, (pair_expert, grouped_pairs, tiles)

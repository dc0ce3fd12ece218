"""Ops over csrc/gguf: packed GGUF weights times Q8_1 activations.

`route` chooses the kernels. For "per_pair" nothing is sorted, and there are no tiles.
"""

from collections.abc import Sequence
from math import inf
from typing import Any

import torch
from torch import Tensor

from ep_plugin.abi import TILE_WORDS
from ep_plugin.ops import extension
from ep_plugin.ops.library import address, dtype_code, kernel_op, optional_address, stream_of
from ep_plugin.ops.packed import LAYOUTS, PIECE, num_steps
from ep_plugin.ops.pairs import max_tiles, native_grouping

TILE_ROWS = {"per_pair": 1, "grouped": 16, "tiled": 64}  # ep::kMatvecTileRows, ep::kMmaTileRows
_STEP_BYTES = 160  # ep::Q8Step


def empty_q8(rows: int, cols: int, device: torch.device) -> Tensor:
    return torch.empty((rows, num_steps(cols), _STEP_BYTES), dtype=torch.uint8, device=device)


def _q8_address(name: str, tensor: Tensor, rows: int, cols: int) -> int:
    return address(name, tensor, torch.uint8, rows, num_steps(cols), _STEP_BYTES)


def _native_matrix(data: Tensor, format: str, rows: int, cols: int) -> Any:
    LAYOUTS[format].check(data, format, rows, cols)
    if data.data_ptr() % PIECE:
        raise ValueError(f"packed weights must start at a multiple of {PIECE} bytes; clone them")
    return extension.load().PackedMatrix(data.data_ptr(), list(LAYOUTS).index(format))


def _native_work(
    inputs: Tensor,
    shape: tuple[int, int, int],
    route: str,
    pair_expert: Tensor,
    grouped_pairs: Tensor | None,
    tiles: Tensor | None,
) -> Any:
    num_local, rows, cols = shape
    num_pairs = pair_expert.numel()
    if num_pairs % len(inputs) or {grouped_pairs is None, tiles is None} != {route == "per_pair"}:
        raise ValueError(f"the inputs or the tiles do not fit the pairs and the {route} route")
    num_tiles = max_tiles(num_pairs, num_local, TILE_ROWS[route])
    return extension.load().Q8Work(
        inputs=_q8_address("inputs", inputs, len(inputs), cols),
        pair_expert=address("pair_expert", pair_expert, torch.int32, *pair_expert.shape),
        grouped_pairs=optional_address("grouped_pairs", grouped_pairs, torch.int32, num_pairs),
        tiles=optional_address("tiles", tiles, torch.int32, num_tiles, TILE_WORDS),
        num_tiles=num_tiles,
        num_inputs=len(inputs),
        pairs_per_input=num_pairs // len(inputs),
        rows=rows,
        steps=num_steps(cols),
    )


@kernel_op("inputs", "pair_expert", "grouped_pairs", "num_live", "tiles", "counters")
def prepare_q8(
    x: Tensor,
    ids: Tensor,
    expert_map: Tensor | None,
    num_local: int,
    route: str,
    inputs: Tensor,
    pair_expert: Tensor,
    grouped_pairs: Tensor | None,
    num_live: Tensor | None,
    tiles: Tensor | None,
    counters: Tensor | None,
    place: Sequence[int],
) -> None:
    """Quantizes x [rows, cols] into `inputs`, and does what `group_pairs` does in that launch."""
    rows, cols = x.shape
    outputs = (pair_expert, grouped_pairs, num_live, tiles, counters, place)
    extension.load().prepare_q8(
        grouping=native_grouping(ids, expert_map, num_local, TILE_ROWS[route], *outputs),
        x=address("x", x, x.dtype, rows, cols),
        inputs=_q8_address("inputs", inputs, rows, cols),
        rows=rows,
        cols=cols,
        dtype=dtype_code("x", x),
        stream=stream_of(x),
    )


@kernel_op("out")
def q8_swiglu(
    inputs: Tensor,
    gate: Tensor,
    gate_format: str,
    up: Tensor,
    up_format: str,
    rows: int,
    cols: int,
    swiglu_limit: float | None,
    route: str,
    pair_expert: Tensor,
    grouped_pairs: Tensor | None,
    tiles: Tensor | None,
    out: Tensor,
) -> None:
    """Row p of `out` is SwiGLU of live pair p's two products, quantized as `inputs` are."""
    shape = (len(gate), rows, cols)
    extension.load().q8_swiglu(
        work=_native_work(inputs, shape, route, pair_expert, grouped_pairs, tiles),
        gate=_native_matrix(gate, gate_format, rows, cols),
        up=_native_matrix(up, up_format, rows, cols),
        limit=inf if swiglu_limit is None else swiglu_limit,
        out=_q8_address("out", out, pair_expert.numel(), rows),
        mma=route == "tiled",
        stream=stream_of(out),
    )


@kernel_op("out")
def q8_product(
    inputs: Tensor,
    w: Tensor,
    format: str,
    cols: int,
    pair_weights: Tensor | None,
    route: str,
    pair_expert: Tensor,
    grouped_pairs: Tensor | None,
    tiles: Tensor | None,
    out: Tensor,
) -> None:
    """Row p of out [pairs, rows] is live pair p's product. It is weighted if there are
    `pair_weights`, and then this must follow `q8_swiglu`, not `prepare_q8`."""
    num_pairs, rows = pair_expert.numel(), out.shape[-1]
    extension.load().q8_product(
        work=_native_work(inputs, (len(w), rows, cols), route, pair_expert, grouped_pairs, tiles),
        matrix=_native_matrix(w, format, rows, cols),
        pair_weights=optional_address("pair_weights", pair_weights, torch.float32, num_pairs),
        out=address("out", out, out.dtype, num_pairs, rows),
        dtype=dtype_code("out", out),
        mma=route == "tiled",
        stream=stream_of(out),
    )

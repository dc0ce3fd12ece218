"""Ops over csrc/gguf: packed GGUF weights times Q8_1 activations.

`route` chooses the kernels. For "per_pair" nothing is sorted, and `groups` is empty.
"""

from collections.abc import Sequence
from math import inf
from typing import Any

import torch
from torch import Tensor

from ep_plugin import abi
from ep_plugin.ops import extension
from ep_plugin.ops.codebooks import codebook
from ep_plugin.ops.library import address, dtype_code, kernel_op, optional_address, stream_of
from ep_plugin.ops.packed import LAYOUTS, PIECE, num_steps
from ep_plugin.ops.pairs import max_tiles, native_grouping

TILE_ROWS = {"per_pair": 1, "grouped": abi.MATVEC_TILE_ROWS, "tiled": abi.MMA_TILE_ROWS}


def empty_q8(rows: int, cols: int, beside: Tensor) -> Tensor:
    return beside.new_empty((rows, num_steps(cols), abi.Q8_STEP_BYTES), dtype=torch.uint8)


def _q8_address(name: str, tensor: Tensor, rows: int, cols: int) -> int:
    return address(name, tensor, torch.uint8, rows, num_steps(cols), abi.Q8_STEP_BYTES)


def _native_matrix(data: Tensor, format: str, rows: int, cols: int) -> Any:
    LAYOUTS[format].check(data, format, rows, cols)
    if data.data_ptr() % PIECE:
        raise ValueError(f"packed weights must start at a multiple of {PIECE} bytes; clone them")
    table = codebook(format, data.device)
    place = (0, 0) if table is None else (table.data_ptr(), table.nbytes // PIECE)
    return extension.load().PackedMatrix(data.data_ptr(), *place, abi.GGUF_FORMATS.index(format))


def _native_work(
    inputs: Tensor,
    shape: list[int],
    route: str,
    pair_expert: Tensor,
    groups: list[Tensor],
) -> Any:
    num_local, rows, cols = shape
    num_pairs, (grouped_pairs, _, tiles) = pair_expert.numel(), groups or (None,) * 3
    if num_pairs % len(inputs) or bool(groups) == (route == "per_pair"):
        raise ValueError(f"the inputs or the tiles do not fit the pairs and the {route} route")
    num_tiles = max_tiles(num_pairs, num_local, TILE_ROWS[route])
    return extension.load().Q8Work(
        inputs=_q8_address("inputs", inputs, len(inputs), cols),
        pair_expert=address("pair_expert", pair_expert, torch.int32, *pair_expert.shape),
        grouped_pairs=optional_address("grouped_pairs", grouped_pairs, torch.int32, num_pairs),
        tiles=optional_address("tiles", tiles, torch.int32, num_tiles, abi.TILE_WORDS),
        num_tiles=num_tiles,
        num_inputs=len(inputs),
        pairs_per_input=num_pairs // len(inputs),
        rows=rows,
        steps=num_steps(cols),
    )


@kernel_op("inputs", "pair_expert", "groups", "counters")
def prepare_q8(
    x: Tensor,
    ids: Tensor,
    expert_map: Tensor | None,
    num_local: int,
    inputs: Tensor,
    route: str,
    pair_expert: Tensor,
    groups: list[Tensor],
    counters: Tensor | None,
    place: Sequence[int],
) -> None:
    """Quantizes x [rows, cols] into `inputs`, and does what `group_pairs` does in that launch."""
    rows, cols = x.shape
    outputs = (pair_expert, groups, counters, place)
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
def q8_matmul(
    out: Tensor,
    inputs: Tensor,
    matrices: list[Tensor],
    formats: str,
    shape: list[int],
    route: str,
    pair_expert: Tensor,
    groups: list[Tensor],
    pair_weights: Tensor | None = None,
    swiglu_limit: float | None = None,
) -> None:
    """Row p of `out` is live pair p's product with one matrix [experts, rows, cols], or with two
    SwiGLU of both products, quantized as `inputs` are. `formats` has theirs, as in "q4_k+q5_k".

    With `pair_weights` the product is weighted, and must follow a SwiGLU, not `prepare_q8`.
    """
    native, num_pairs, (_, rows, cols) = extension.load(), pair_expert.numel(), shape
    work = _native_work(inputs, shape, route, pair_expert, groups)
    named = zip(matrices, formats.split("+"), strict=True)
    packed = [_native_matrix(data, format, rows, cols) for data, format in named]
    launch = (route == "tiled", stream_of(out))
    if len(packed) == 2:
        limit = inf if swiglu_limit is None else swiglu_limit
        native.q8_swiglu(work, *packed, limit, _q8_address("out", out, num_pairs, rows), *launch)
        return
    weights = optional_address("pair_weights", pair_weights, torch.float32, num_pairs)
    result = address("out", out, out.dtype, num_pairs, rows), dtype_code("out", out)
    native.q8_product(work, *packed, weights, *result, *launch)

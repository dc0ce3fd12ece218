"""The Triton kernels: sort the pairs by expert, then multiply tile by tile."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf
from typing import TYPE_CHECKING

from ep_plugin.abi import FP8_BLOCK
from ep_plugin.experts.backends.base import Backend, Batch, Problem
from ep_plugin.experts.backends.q8 import Q8, best_variant
from ep_plugin.metrics.routes import ROUTES, Route
from ep_plugin.ops.packed import LAYOUTS
from ep_plugin.ops.records import RECORDS
from ep_plugin.tuning.settings import Tile, Tiles
from ep_plugin.tuning.table import load_table

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from ep_plugin.experts.matrix import ExpertMatrix
    from ep_plugin.experts.operands import Chunk, SwigluWeights
    from ep_plugin.ops.timers import Span

# Upper limits on the mean number of pairs for each expert. A table has tiles for each.
LIMITS = (*load_table().tile_limits, inf)

_TABLES = load_table().tiles
# Not tuned: these fit 99 KiB of shared memory, the least that an NVIDIA GPU has from sm_80 on.
# Triton 3.6 fails to compile GGUF's 64 pairs for sm_90 unless they are transposed.
PORTABLE = _TABLES["portable"]
HOPPER = PORTABLE | _TABLES["hopper"]  # measured on an H200, on the shapes in docs/performance.md
# There Triton 3.6 fails on these formats in any tile that is large enough for tcgen05.
BLACKWELL = PORTABLE | _TABLES["blackwell"]
# Never timed. They follow AITER's and vLLM's, as far as the compiler's reports allow.
CDNA3, RDNA = PORTABLE | _TABLES["cdna3"], PORTABLE | _TABLES["rdna"]
CDNA4 = CDNA3 | _TABLES["cdna4"]

# For FP32, and for a mix of formats or types. It is right for all of them, and fast for none.
GENERAL = Tiles(Tile(16, 32, 128, 4, 1), Tile(16, 32, 128, 4, 1))

_TILE_FIELDS = Tile.__struct_fields__


class Tiled(Backend):
    name, routes = "triton", tuple(route for route in ROUTES if route.name == "tiled")
    formats = frozenset(("dense", "fp8_block", "fp8_channel", "mxfp4", *RECORDS, *LAYOUTS))
    has_mul_mat_id = measures_itself = True
    no_tiles = None

    def why_not(self, problem: Problem, batch: Batch) -> None:
        return None

    def route(self, problem: Problem, batch: Batch) -> Route:
        left_by_q8 = Q8.formats.issuperset(problem.formats)
        return Route("tiled", best_variant(problem, batch)[1] if left_by_q8 else "format")

    def token_limits(self, topk: int, num_experts: int) -> list[float]:
        return [limit * num_experts / topk for limit in LIMITS]

    def run(self, experts: SwigluWeights, chunk: Chunk, batch: Batch) -> None:
        import torch

        from ep_plugin.ops.matmul import empty_fp8, grouped_matmul

        gate, up, down, x, ids = experts.gate, experts.up, experts.down, chunk.x, chunk.ids
        tiles = tiles_for(experts, batch, chunk.out.dtype)
        routing = (ids, experts.expert_map, gate.num_experts)
        pair_expert, groups = _group(*routing, tiles.gate_up, chunk.opening)
        grid = groups, _likely_tiles(gate, batch._replace(tokens=len(ids)), tiles.gate_up)
        arch = gate.device_info.arch
        of_gate, of_up = _encoding(gate, tiles.gate_up), _encoding(up, tiles.gate_up)
        of_down = _encoding(down, tiles.down)

        first, second = [x, chunk.scales, gate.data, gate.scales], [None, None, up.data, up.scales]
        # Under EP most tokens are other ranks'.
        slots = None if experts.expert_map is None else pair_expert
        if chunk.scales is None:
            first = _factors(gate, of_gate, x, None, slots)
        if (of_gate is None) != (of_up is None):
            second = _factors(up, of_up, x, None, slots)
        inner_scales = None
        has_groups = tiles.gate_up.features == FP8_BLOCK and chunk.out.dtype == torch.bfloat16
        if of_down is not None and has_groups:
            inner, inner_scales = empty_fp8(x, ids.numel(), gate.rows, of_down)
        else:
            inner = chunk.out.new_empty((ids.numel(), gate.rows))
        rest = (*grid, batch.topk, _fields(tiles.gate_up), None, experts.swiglu_limit, arch)
        grouped_matmul(inner, inner_scales, first, gate.format, second, up.format, *rest)

        third = [inner, inner_scales, down.data, down.scales]
        if inner_scales is None:
            third = _factors(down, of_down, inner, groups[1])
        pair_rows = chunk.out.new_empty((ids.numel(), down.rows))
        last = (*grid, 0, _fields(tiles.down), chunk.weights.view(-1), None, arch)
        grouped_matmul(pair_rows, None, third, down.format, [], None, *last)
        chunk.sum_slots(experts, pair_rows, pair_expert)

    def mul_mat_id(
        self, matrix: ExpertMatrix, x: Tensor, ids: Tensor, batch: Batch, out: Tensor
    ) -> None:
        from ep_plugin.ops.matmul import grouped_matmul
        from ep_plugin.ops.timers import UNTIMED

        x, out = x.view(-1, matrix.cols), out.view(-1, matrix.rows)
        tile = default_tiles((matrix,), x.dtype, batch.pairs_per_expert).down
        _, groups = _group(ids, None, matrix.num_experts, tile, UNTIMED)
        grid = groups, _likely_tiles(matrix, batch, tile)
        rest = (*grid, ids.numel() // len(x), _fields(tile), None, None, matrix.device_info.arch)
        first = _factors(matrix, _encoding(matrix, tile), x)
        grouped_matmul(out, None, first, matrix.format, [], None, *rest)


def tiles_for(experts: SwigluWeights, batch: Batch, dtype: torch.dtype) -> Tiles:
    for span in experts.tuned:
        if span.min_tokens <= batch.tokens <= span.max_tokens:
            return span.tiles
    return default_tiles((experts.gate, experts.up, experts.down), dtype, batch.pairs_per_expert)


def default_tiles(
    matrices: Sequence[ExpertMatrix], dtype: torch.dtype, pairs_per_expert: float
) -> Tiles:
    """From the global table, for activations of `dtype`."""
    row = sum(pairs_per_expert > limit for limit in LIMITS[:-1])
    others = [matrix for matrix in matrices if matrix.format not in LAYOUTS]
    # A GGUF file may keep some of a layer's matrices as floats.
    are_halves = all(matrix.data.dtype == dtype and dtype.itemsize == 2 for matrix in others)
    first = matrices[0]
    tables = tables_for(first.device_info.arch)
    if are_halves and len(others) < len(matrices):
        # A type has tiles of its own where two matrices of it would spill in the others'.
        own = [m.format for m in matrices[:2] if m.format in LAYOUTS and m.format in tables]
        return tables[own[0] if own else "gguf"][row]
    if not all(m.format == first.format and _is_native(m, dtype) for m in matrices):
        return Tiles(_shallow(matrices[:2]), _shallow(matrices[-1:])) if tables is RDNA else GENERAL
    if first.device_info.has_scaled_fp4 and all(m.weight_format.allows_fp8 for m in matrices):
        return tables["mxfp4_fp8"][row]
    return tables["records" if first.format in RECORDS else first.format][row]


def tables_for(arch: str) -> dict[str, tuple[Tiles, ...]]:
    if arch.startswith("gfx9"):
        return CDNA4 if arch == "gfx950" else CDNA3
    if arch.startswith("sm_10"):
        return BLACKWELL
    return RDNA if arch.startswith("gfx") else HOPPER if arch == "sm_90" else PORTABLE


def _shallow(matrices: Sequence[ExpertMatrix]) -> Tile:
    """RDNA's general tile. It multiplies FP32 without a matrix instruction, and with a whole step
    in registers."""
    depth = max(matrix.weight_format.tile_depth or 0 for matrix in matrices)
    return Tile(16, 16, depth, 8, 1) if depth else Tile(16, 32, 32, 4, 1)


def _encoding(matrix: ExpertMatrix, tile: Tile) -> torch.dtype | None:
    """The FP8 of a matrix's input. CDNA4's scaled instruction needs that, so MXFP4 has it where its
    model allows it and a step is as deep as one of FP8's scales."""
    gpu = matrix.device_info
    if gpu.has_scaled_fp4 and matrix.weight_format.allows_fp8 and tile.depth == FP8_BLOCK:
        return gpu.fp8
    return matrix.input_encoding


def _is_native(matrix: ExpertMatrix, dtype: torch.dtype) -> bool:
    """Whether the product is taken in 16 bits or fewer. Else codes are widened to FP32."""
    if matrix.weight_format.quantized:
        is_fast = str(dtype).removeprefix("torch.") in matrix.weight_format.fast_dtypes
        return matrix.input_encoding is not None or is_fast
    return matrix.data.dtype == dtype and dtype.itemsize == 2


def _fields(tile: Tile) -> list[int]:
    """torch.compile cannot trace msgspec's astuple()."""
    return [getattr(tile, name) for name in _TILE_FIELDS]


def _likely_tiles(matrix: ExpertMatrix, batch: Batch, tile: Tile) -> int:
    """Enough if these experts get no more than their share of the pairs, and a little over. Under
    EP the worst routing has many times as many, and even an empty program takes time."""
    pairs = batch.tokens * batch.topk * matrix.num_experts // batch.num_experts
    return min(2 * pairs + batch.topk, matrix.num_experts) + pairs // tile.pairs


def _group(
    ids: Tensor, expert_map: Tensor | None, num_local: int, tile: Tile, span: Span
) -> tuple[Tensor, list[Tensor]]:
    """Each pair's local expert, and the sorted groups."""
    from ep_plugin.ops.pairs import empty_groups, group_pairs

    outputs = ids.new_empty(ids.shape), empty_groups(ids, num_local, tile.pairs)
    group_pairs(ids, expert_map, num_local, tile.pairs, *outputs, span.counters, span.place)
    return outputs


def _factors(
    matrix: ExpertMatrix,
    encoding: torch.dtype | None,
    x: Tensor,
    num_live: Tensor | None = None,
    pair_expert: Tensor | None = None,
) -> list[Tensor | None]:
    """x as `matrix` multiplies it, the matrix, and the scales of each."""
    from ep_plugin.ops.matmul import to_fp8

    inputs = (x, None) if encoding is None else to_fp8(x, encoding, num_live, pair_expert)
    return [*inputs, matrix.data, matrix.scales]


TILED = Tiled()
BACKENDS = (TILED,)

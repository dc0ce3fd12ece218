"""The kernels that multiply GGUF weights by Q8_1 activations, in integers.

`grouped` and `per_pair` run the same mat-vec kernels, one on tiles of pairs that share an expert
and the other on single pairs, so their results have the same bits. `tiled` uses the matrix cores.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, NamedTuple

from ep_plugin.experts.backends.base import Backend, Batch, Problem
from ep_plugin.experts.routes import why_not_grouped
from ep_plugin.metrics.routes import ROUTES, Route
from ep_plugin.ops.packed import LAYOUTS

if TYPE_CHECKING:
    from torch import Tensor

    from ep_plugin.experts.matrix import ExpertMatrix
    from ep_plugin.experts.operands import Chunk, SwigluWeights
    from ep_plugin.ops.timers import Span

Variant = Literal["per_pair", "grouped", "tiled"]

# Up to this many tokens, `grouped` reads every expert once whatever the routing.
DECODE_TOKENS = 16


class Crossover(NamedTuple):
    """The mean number of pairs for each expert above which tiles are faster than a variant."""

    per_pair: float
    grouped: float


# Both were measured on an H200: for gguf_mma.cu, and for the Triton kernel that other GPUs use.
TO_MMA, TO_TRITON = Crossover(0.6, 4.5), Crossover(8, 48)


def best_variant(problem: Problem, batch: Batch) -> tuple[Variant, str]:
    """How GGUF weights are to be multiplied, and the reason as the metric has it."""
    gpu, setting = problem.gpu, problem.grouped_mmid
    if batch.tokens == 1:
        return "per_pair", "one_token"
    limits = TO_MMA if gpu.has_int8_mma else TO_TRITON
    if batch.tokens > DECODE_TOKENS and batch.pairs_per_expert > limits.grouped:
        return "tiled", "large_batch"
    if setting == "off":
        reason = "opted_out"
    elif why_not_grouped(gpu):
        reason = "unsupported_gpu"
    elif gpu.is_amd and setting == "auto":
        reason = "not_opted_in"
    else:
        return "grouped", "default" if setting == "auto" else "opted_in"
    return "per_pair" if batch.pairs_per_expert <= limits.per_pair else "tiled", reason


class Q8(Backend):
    formats = frozenset(LAYOUTS)
    has_mul_mat_id = measures_itself = True
    no_tiles = "GGUF experts run in C++ on this GPU, which has no tiles"

    def __init__(self, variant: Variant) -> None:
        self.name, self.variant = f"q8_{variant}", variant
        self.routes = tuple(route for route in ROUTES if route.name == variant)

    def why_not(self, problem: Problem, batch: Batch) -> str | None:
        if self.variant == "tiled" and not problem.gpu.has_int8_mma:
            return "it needs sm_80 or later"
        if best_variant(problem, batch)[0] != self.variant:
            return "another variant suits this batch and grouped_mmid"
        return None

    def route(self, problem: Problem, batch: Batch) -> Route:
        return Route(*best_variant(problem, batch))

    def token_limits(self, topk: int, num_experts: int) -> list[float]:
        return [1, DECODE_TOKENS, *(limit * num_experts / topk for limit in TO_MMA + TO_TRITON)]

    def run(self, experts: SwigluWeights, chunk: Chunk, batch: Batch) -> None:
        from ep_plugin.ops.q8 import empty_q8, q8_matmul

        gate, up, down, x, ids = experts.gate, experts.up, experts.down, chunk.x, chunk.ids
        inner = empty_q8(ids.numel(), down.cols, x)
        pair_rows, weights = x.new_empty((ids.numel(), down.rows)), chunk.weights.view(-1)
        inputs, work = self._prepare(x, ids, experts.expert_map, gate.num_experts, chunk.opening)
        both, formats = [gate.data, up.data], f"{gate.format}+{up.format}"
        q8_matmul(inner, inputs, both, formats, gate.shape, *work, None, experts.swiglu_limit)
        q8_matmul(pair_rows, inner, [down.data], down.format, down.shape, *work, weights)
        chunk.sum_slots(experts, pair_rows, work[1])

    def mul_mat_id(
        self, matrix: ExpertMatrix, x: Tensor, ids: Tensor, batch: Batch, out: Tensor
    ) -> None:
        from ep_plugin.ops.q8 import q8_matmul
        from ep_plugin.ops.timers import UNTIMED

        x, out = x.view(-1, matrix.cols), out.view(-1, matrix.rows)
        inputs, work = self._prepare(x, ids, None, matrix.num_experts, UNTIMED)
        q8_matmul(out, inputs, [matrix.data], matrix.format, matrix.shape, *work)

    def _prepare(
        self, x: Tensor, ids: Tensor, expert_map: Tensor | None, num_local: int, span: Span
    ) -> tuple[Tensor, tuple[str, Tensor, list[Tensor]]]:
        """The quantized x. Then the route, each pair's local expert, and any sorted groups."""
        from ep_plugin.ops.pairs import empty_groups
        from ep_plugin.ops.q8 import TILE_ROWS, empty_q8, prepare_q8

        route, inputs = self.variant, empty_q8(x.shape[0], x.shape[1], x)
        groups = [] if route == "per_pair" else empty_groups(ids, num_local, TILE_ROWS[route])
        work = (route, ids.new_empty(ids.shape), groups)
        prepare_q8(x, ids, expert_map, num_local, inputs, *work, span.counters, span.place)
        return inputs, work


BACKENDS = PER_PAIR, GROUPED, MMA = Q8("per_pair"), Q8("grouped"), Q8("tiled")

"""Hopper's own kernels, for BF16 activations, and with INT4 weights for FP16 too."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ep_plugin import formats
from ep_plugin.abi import FEW_PAIRS, WGMMA_SLAB
from ep_plugin.abi import WGMMA_STEP as STEP
from ep_plugin.experts.backends.base import Backend, Batch, Problem
from ep_plugin.experts.backends.q8 import DECODE_TOKENS, Q8
from ep_plugin.metrics.routes import Route
from ep_plugin.ops.packed import LAYOUTS
from ep_plugin.tuning.table import load_table

if TYPE_CHECKING:
    from ep_plugin.experts.operands import Chunk, SwigluWeights

TABLE = dict(load_table().wgmma)  # for each format, its launches from the smallest batch up

# The mean number of pairs for each expert above which GGUF weights are faster here than in the
# integer kernels. It was measured on an H200, for the format that gains last.
GGUF_CROSSOVER = 16


class Wgmma(Backend):
    name, routes = "wgmma", (Route("wgmma", "hopper"),)
    formats = frozenset(TABLE) - {"gguf"}
    no_tiles = "these experts run the Hopper kernels, which have no tiles"
    measures_itself = takes_homes = True

    def why_not(self, problem: Problem, batch: Batch) -> str | None:
        if problem.gpu.arch != "sm_90":
            return "it needs sm_90"
        if not problem.gpu.allows_hopper:
            return "it is switched off, or not in this build"
        dtypes = formats.find(problem.formats[0]).fast_dtypes
        if problem.dtype not in dtypes or len(set(problem.formats)) > 1:
            return f"it needs {' or '.join(dtypes)} activations, and one format for all matrices"
        if problem.inner % STEP or problem.hidden % (2 * STEP):
            return f"it needs multiples of {2 * STEP} and {STEP} as hidden and intermediate size"
        if not problem.is_aligned:
            return "the weights have another type or alignment"
        return None

    def takes_shared(self, problem: Problem) -> bool:
        return problem.shared_inner > 0 and problem.shared_inner % STEP == 0

    def token_bytes(self, problem: Problem, topk: int, itemsize: int) -> int:
        """Small batches keep SwiGLU's results twice, and are far from any limit."""
        results = 0 if problem.has_homes else min(problem.hidden, WGMMA_SLAB)
        shared = problem.shared_inner and problem.shared_inner + results
        return (problem.hidden + topk * (problem.inner + results) + shared) * itemsize + topk * 16

    def token_limits(self, topk: int, num_experts: int) -> list[float]:
        limits = (row.max_pairs_per_expert for rows in TABLE.values() for row in rows)
        return [FEW_PAIRS // topk, *(limit * num_experts / topk for limit in limits if limit)]

    def run(self, experts: SwigluWeights, chunk: Chunk, batch: Batch) -> None:
        from ep_plugin.ops.wgmma import wgmma_experts

        gate, matrices, load = experts.gate, experts.matrices, batch.pairs_per_expert
        # The kernel for MXFP4 and FP8 takes two steps at a time.
        allows_fp8 = all(m.weight_format.allows_fp8 and m.cols % (2 * STEP) == 0 for m in matrices)
        for row in TABLE["gguf" if gate.format in LAYOUTS else gate.format]:
            fits = row.max_pairs_per_expert is None or load <= row.max_pairs_per_expert
            if fits and (allows_fp8 or not row.rounds_to_fp8):
                break
        blocks = row.blocks_per_unit * gate.device_info.compute_units
        launch = (
            row.pairs,
            row.stages,
            blocks,
            row.burst,
            int(row.reads_once),
            int(row.even_tiles),
        )
        wgmma_experts(
            chunk.x, chunk.scales, chunk.weights, chunk.ids, experts.expert_map,
            [m.data for m in matrices], [m.scales for m in matrices],
            gate.format, experts.down.format, experts.swiglu_limit,
            launch, row.rounds_to_fp8,
            chunk.out, chunk.closing.counters, chunk.closing.place,
            chunk.opening.counters is not None, chunk.route, chunk.scratch_bytes,
            *chunk.homes or (),
        )  # fmt: skip
        if chunk.homes:
            chunk.count_load(experts)


class WgmmaGguf(Wgmma):
    """Large batches only. The weights are widened to BF16, and the activations are not rounded."""

    name, formats, no_tiles = "wgmma_gguf", Q8.formats, Q8.no_tiles

    def why_not(self, problem: Problem, batch: Batch) -> str | None:
        is_small = batch.tokens <= DECODE_TOKENS or batch.pairs_per_expert <= GGUF_CROSSOVER
        if is_small and not problem.has_homes:  # which only these kernels write to
            return "the integer kernels suit this batch"
        if len(set(problem.formats[:-1])) > 1:
            return "it needs one format for gate and up"
        return super().why_not(problem._replace(formats=problem.formats[:1]), batch)

    def token_limits(self, topk: int, num_experts: int) -> list[float]:
        return [DECODE_TOKENS, GGUF_CROSSOVER * num_experts / topk]


WGMMA = Wgmma()
BACKENDS = (WGMMA, WgmmaGguf())

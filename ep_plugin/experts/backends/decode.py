"""The kernels for a decode step of a few tokens. They spread even one expert over the GPU."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ep_plugin.abi import FEW_PAIRS, FEW_TOKENS, FP8_BLOCK, MATVEC_PAIRS, MATVEC_TOKENS
from ep_plugin.experts.backends.base import Backend, Batch, Problem
from ep_plugin.experts.backends.wgmma import WGMMA
from ep_plugin.metrics.routes import Route

if TYPE_CHECKING:
    from ep_plugin.experts.operands import Chunk, SwigluWeights

# The mean number of pairs for each expert up to which reading an expert again for each is faster
# than sorting them. It was measured on an H200.
MATVEC_LOAD = 0.5


class Decode(Backend):
    name, routes = "decode", (Route("decode", "few_tokens"),)
    formats = frozenset(("dense", "fp8_block", "fp8_channel", "mxfp4", "int4", "nvfp4"))
    measures_itself = on_hopper = True

    def why_not(self, problem: Problem, batch: Batch) -> str | None:
        if batch.in_fp8 or batch.tokens > self.token_limits(batch.topk, 0)[0]:
            return f"it takes up to {FEW_TOKENS} tokens and {FEW_PAIRS} pairs, not in FP8"
        return WGMMA.why_not(problem, batch)  # so that a layer has both, or neither

    def takes_shared(self, problem: Problem) -> bool:
        return WGMMA.takes_shared(problem)

    def token_limits(self, topk: int, num_experts: int) -> list[float]:
        return [min(FEW_TOKENS, FEW_PAIRS // topk)]

    def run(self, experts: SwigluWeights, chunk: Chunk, batch: Batch) -> None:
        from ep_plugin.ops.decode import decode_experts

        matrices = experts.matrices
        decode_experts(
            chunk.x, chunk.weights, chunk.ids, experts.expert_map,
            [matrix.data for matrix in matrices], [matrix.scales for matrix in matrices],
            experts.gate.format, experts.swiglu_limit, experts.gate.device_info.compute_units,
            self.on_hopper, chunk.out, chunk.closing.counters, chunk.closing.place, chunk.route,
        )  # fmt: skip


class Matvec(Decode):
    """For any GPU."""

    name, routes, on_hopper = "matvec", (Route("matvec", "few_tokens"),), False
    formats = frozenset(("dense", "fp8_block", "fp8_channel", "mxfp4"))

    def why_not(self, problem: Problem, batch: Batch) -> str | None:
        if batch.in_fp8 or batch.tokens > self.token_limits(batch.topk, batch.num_experts)[0]:
            return "it takes only a few tokens, not in FP8"
        if WGMMA.why_not(problem, batch) is None:
            return "the Hopper kernels are faster"
        if problem.dtype != "bfloat16" or len(set(problem.formats)) > 1:
            return "it needs bfloat16 activations, and one format for all matrices"
        if (problem.hidden | problem.inner) % FP8_BLOCK or not problem.is_aligned:
            return f"it needs aligned weights, whose sizes are multiples of {FP8_BLOCK}"
        return None

    def takes_shared(self, problem: Problem) -> bool:
        return False

    def token_limits(self, topk: int, num_experts: int) -> list[float]:
        return [min(MATVEC_TOKENS, min(MATVEC_PAIRS, MATVEC_LOAD * num_experts) // topk)]


BACKENDS = DECODE, MATVEC = Decode(), Matvec()

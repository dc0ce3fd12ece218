"""The CPU's back end: the arithmetic in plain torch, for every format."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ep_plugin.experts.backends.base import Backend, Batch, Problem
from ep_plugin.metrics.routes import Route

if TYPE_CHECKING:
    from torch import Tensor

    from ep_plugin.experts.matrix import ExpertMatrix
    from ep_plugin.experts.operands import Chunk, SwigluWeights


class Reference(Backend):
    name, routes = "reference", (Route("reference", "cpu"),)
    has_mul_mat_id = True
    no_tiles = None  # so that a load on the CPU treats a profile as one on a GPU does

    def why_not(self, problem: Problem, batch: Batch) -> str | None:
        return None if problem.gpu.arch == "cpu" else "it is only for the CPU"

    def takes_shared(self, problem: Problem) -> bool:
        return True

    def run(self, experts: SwigluWeights, chunk: Chunk, batch: Batch) -> None:
        chunk.out.copy_(experts.expected(chunk.x, chunk.weights, chunk.ids))

    def mul_mat_id(
        self, matrix: ExpertMatrix, x: Tensor, ids: Tensor, batch: Batch, out: Tensor
    ) -> None:
        from ep_plugin.reference import mul_mat_id

        out.copy_(mul_mat_id(matrix, x, ids))


BACKENDS = (Reference(),)

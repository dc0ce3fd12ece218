"""What a back end declares. Only the methods that take tensors import torch or a kernel."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, NamedTuple

from ep_plugin.experts.routes import Setting
from ep_plugin.metrics.routes import Route
from ep_plugin.tuning.gpus import Gpu

if TYPE_CHECKING:
    from torch import Tensor

    from ep_plugin.experts.matrix import ExpertMatrix
    from ep_plugin.experts.operands import Chunk, SwigluWeights


class Problem(NamedTuple):
    """What stays the same from one call of a layer to the next."""

    gpu: Gpu
    formats: tuple[str, ...]  # of its matrices
    hidden: int  # the columns of gate, or of the one matrix
    inner: int  # and its rows
    dtype: str  # of the activations
    grouped_mmid: Setting = "auto"
    is_aligned: bool = True  # as ExpertMatrix finds it. A plan has no tensors, and assumes so
    one_matrix: bool = False  # for mul_mat_id
    has_homes: bool = False  # the results go to the ranks that the tokens came from
    # The intermediate size of a shared expert with the others' formats, alignment and limit.
    shared_inner: int = 0


class Batch(NamedTuple):
    tokens: int
    topk: int
    num_experts: int  # that the ids range over, on all ranks
    in_fp8: bool = False  # the tokens, as the FP8 or the FP4 wire brings them

    @property
    def pairs_per_expert(self) -> float:
        return self.tokens * self.topk / self.num_experts


class Backend(ABC):
    name: str
    routes: tuple[Route, ...]  # the labels that route() can give
    formats: frozenset[str] | None = None  # the names of those that it has code for; None is all
    has_mul_mat_id = False
    no_tiles: str | None = "these experts' kernels have no tiles"  # None if it takes a profile's
    # If set, a call comes in chunks that bound the scratch memory, and the kernels take the chunk's
    # spans and route. If not, it comes whole and never in FP8, and is timed and counted around it.
    measures_itself = False
    takes_homes = False  # whether run() sends the pairs' results to any chunk.homes

    @abstractmethod
    def why_not(self, problem: Problem, batch: Batch) -> str | None:
        """Why it does not take this call, though it has the formats. Every call asks this."""

    @abstractmethod
    def run(self, experts: SwigluWeights, chunk: Chunk, batch: Batch) -> None:
        """Writes every row of chunk.out, by itself or with chunk.sum_slots(). `batch` is the whole
        call's."""

    def takes_shared(self, problem: Problem) -> bool:
        """Whether run() adds experts.shared. If not, it is given experts that have none."""
        return False

    def token_bytes(self, problem: Problem, topk: int, itemsize: int) -> int:
        """The scratch memory that run() needs for each token, if it measures itself."""
        return (topk * (2 * problem.inner + problem.hidden) + problem.hidden) * itemsize

    def mul_mat_id(
        self, matrix: ExpertMatrix, x: Tensor, ids: Tensor, batch: Batch, out: Tensor
    ) -> None:
        """As the public function. `out` holds zeros."""
        raise NotImplementedError(f"{self.name} sets has_mul_mat_id, and lacks the method")

    def route(self, problem: Problem, batch: Batch) -> Route:
        return self.routes[0]

    def token_limits(self, topk: int, num_experts: int) -> list[float]:
        """The numbers of tokens past which it runs other kernels, which the warm-up must reach."""
        return []

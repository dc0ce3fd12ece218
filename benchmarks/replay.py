"""Times a routed layer under graph replay.

A figure is the median over 9 replays of a graph of 8 to 64 calls. Each call has its own input and
routing, and takes the next copy of the weights, so that they come from HBM. The replays of the
kernels that are compared alternate.
"""

import statistics
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

REPLAYS = 9

Batch = tuple[Tensor, Tensor, Tensor]  # x, weights, ids
Layer = Callable[[Tensor, Tensor, Tensor], Tensor]


class Model(NamedTuple):
    name: str
    num_local: int  # this rank has the first experts
    num_experts: int
    hidden: int
    inner: int
    topk: int

    def batches(self, tokens: int, correlation: float = 0) -> list[Batch]:
        """`correlation` is that of two tokens' router scores; zero gives uniform routing."""
        count = 64 if tokens <= 4 else 16 if tokens <= 64 else 8
        return [self._batch(tokens, correlation, seed) for seed in range(count)]

    def _batch(self, tokens: int, correlation: float, seed: int) -> Batch:
        torch.manual_seed(seed)
        shared, own = torch.randn(self.num_experts), torch.randn(tokens, self.num_experts)
        scores, ids = (correlation**0.5 * shared + (1 - correlation) ** 0.5 * own).topk(self.topk)
        return torch.randn(tokens, self.hidden, dtype=torch.bfloat16), scores.softmax(1), ids.int()


def checked_error(what: str, got: Tensor, wanted: Tensor, limit: float) -> float:
    """The relative L2 error. A wrong kernel is not timed."""
    error = float((got - wanted).norm() / wanted.norm())
    if not error <= limit:
        sys.exit(f"{what} is off by {error:.3g}")
    return error


def capture(copies: Sequence[Layer], batches: Sequence[Batch]) -> torch.cuda.CUDAGraph:
    calls = [partial(copies[i % len(copies)], *batch) for i, batch in enumerate(batches)]
    calls[0]()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    return graph


def microseconds(kernels: Sequence[Sequence[Layer]], batches: Sequence[Batch]) -> list[float]:
    """Of one call of each kernel, which is given as a layer for each copy of the weights."""
    graphs = [capture(copies, batches) for copies in kernels]
    order = graphs * (2 + REPLAYS)
    marks = [torch.cuda.Event(enable_timing=True) for _ in order]
    for graph, mark in zip(order, marks, strict=True):
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    timed = range(2 * len(graphs), len(order))
    times = [marks[i - 1].elapsed_time(marks[i]) * 1e3 / len(batches) for i in timed]
    return [statistics.median(times[i :: len(graphs)]) for i in range(len(graphs))]


def start_table(tokens: Sequence[int]) -> None:
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU.")
    print(f"\n{torch.cuda.get_device_name()}, torch {torch.__version__}; microseconds by tokens\n")
    print(f"| shape | kernel | {' | '.join(map(str, tokens))} | worst error |")
    print("|---|---|" + "--:|" * (len(tokens) + 1))

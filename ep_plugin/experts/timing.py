"""Times rounds of several calls. GPU events lie outside the graphs, where HIP can time them."""

import time
from collections.abc import Callable, Sequence
from itertools import cycle, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from ep_plugin.ops.library import capture, on_device


class Inputs(NamedTuple):
    x: Tensor
    weights: Tensor
    ids: Tensor
    scales: Tensor | None = None  # of an x that came over the FP8 wire

    def live(self, held: range) -> Tensor:
        """Which of the pairs reach these experts."""
        return (self.ids >= held.start) & (self.ids < held.stop)


Layer = Callable[[Inputs], Tensor]


class Round:
    """A call for each batch, each with the next copy of the weights."""

    def __init__(self, copies: Sequence[Layer], batches: Sequence[Inputs], graph: bool) -> None:
        self.calls = list(zip(cycle(copies), batches))  # a graph does not keep its tensors alive
        self.device = batches[0].x.device
        self._replay: Callable[[], None] | None = None
        if graph:
            with on_device(self.device):
                for layer, batch in self.calls[: len(copies)]:
                    layer(batch)
                _, self._replay = capture(self.run)

    def run(self) -> None:
        if self._replay is not None:
            return self._replay()
        for layer, batch in self.calls:
            layer(batch)


def microseconds(
    kernels: Sequence[Round], warmup: int, rounds: int, alive: Callable[[], None] = lambda: None
) -> list[list[float]]:
    """Of one call, for each kernel and each of its timed rounds. The kernels alternate."""
    order, device = list(kernels) * (warmup + rounds), kernels[0].device
    if device.type == "cuda":
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(len(order) + 1)]
        with on_device(device):
            marks[0].record()
            for kernel, mark in zip(order, marks[1:], strict=True):
                kernel.run()
                mark.record()
                alive()
            marks[-1].synchronize()
        spans = [1e3 * start.elapsed_time(end) for start, end in pairwise(marks)]
    else:
        spans = []
        for kernel in order:
            began = time.perf_counter()
            kernel.run()
            spans.append(1e6 * (time.perf_counter() - began))
            alive()
    timed = spans[warmup * len(kernels) :]
    return [
        [span / len(kernel.calls) for span in timed[index :: len(kernels)]]
        for index, kernel in enumerate(kernels)
    ]

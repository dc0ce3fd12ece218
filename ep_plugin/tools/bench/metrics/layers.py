"""A row of whole layers on the ranks of this process, with metrics on and off, and its time."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import cast

import torch
from torch import Tensor

from ep_plugin.experts.swiglu import Experts
from ep_plugin.layer import RoutedLayer
from ep_plugin.ops.timers import UNTIMED, Span, Timers
from ep_plugin.tools.bench.experts.batches import DTYPE
from ep_plugin.tools.ranks.local_ranks import LocalRanks, RankTransports, capture

LAYERS = 16  # in one graph, each with other routes


@dataclass(frozen=True)
class StampedExperts:
    """Experts that are measured from outside, as kernels that are not ours would be."""

    experts: Experts

    def run(
        self,
        x: Tensor,
        weights: Tensor,
        ids: Tensor,
        out: Tensor,
        span: Span,
        scales: Tensor | None,
    ) -> None:
        experts = self.experts
        with span.around_experts(ids, experts.expert_map, experts.gate.num_experts, out):
            experts.run(x, weights, ids, out, UNTIMED, scales)


class TimedLayers:
    def __init__(
        self,
        local_ranks: LocalRanks,
        built: RankTransports,
        experts: Sequence[Sequence[Experts]],
        tokens: int,
        stamped: bool,
    ) -> None:
        """`experts` has equal copies for each rank, which its layers take in turn."""
        self._local_ranks, self._built, self._tokens = local_ranks, built, tokens
        wrap = StampedExperts if stamped else lambda own: own
        self._experts = [[cast(Experts, wrap(copy)) for copy in copies] for copies in experts]
        device, workload = local_ranks.world.device, local_ranks.setup.workload
        self.timers = [Timers(device) for _ in local_ranks.ranks]
        self._off = Timers(device, enabled=False)
        self._x = torch.randn((tokens, workload.model.hidden), dtype=DTYPE, device=device)
        self._routes = [
            [
                [draw(rank, tokens, layer).to(device) for draw in (workload.weights, workload.ids)]
                for layer in range(LAYERS)
            ]
            for rank in local_ranks.ranks
        ]
        self._runs = local_ranks.each(self._prepare)

    def run(self, on: bool, times: int = 1) -> None:
        for _ in range(times):
            for index, runs in enumerate(self._runs):
                with self._local_ranks.on(index):
                    runs[on]()

    def time_us(self, on: bool) -> float:
        """Of one layer on the first rank. A run before it takes up the ranks' uneven starts."""
        self._local_ranks.meet()
        self.run(False)
        if not self._x.is_cuda:
            began = time.perf_counter()
            self.run(on)
            return (time.perf_counter() - began) * 1e6 / LAYERS
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record(self._local_ranks.streams[0])
        self.run(on)
        end.record(self._local_ranks.streams[0])
        end.synchronize()
        return float(start.elapsed_time(end)) * 1e3 / LAYERS

    def _prepare(self, index: int) -> Sequence[Callable[[], None]]:
        """Off, and on."""
        both = (self._off, self.timers[index])
        launches = [partial(self._launch, index, timers) for timers in both]
        if not self._x.is_cuda:
            return launches
        pool = torch.cuda.graph_pool_handle()  # so that both have their scratch at one address
        return [capture(launch, pool).replay for launch in launches]

    def _launch(self, index: int, timers: Timers) -> None:
        copies = self._experts[index]
        for number, (weights, ids) in enumerate(self._routes[index]):
            layer = RoutedLayer(number, self._built.transports[index], timers)
            layer(copies[number % len(copies)], self._x, weights, ids, self._tokens)

"""A row of whole layers on the ranks of this process, with metrics on and off, and its time."""

import time
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from ep_plugin.experts.swiglu import Experts
from ep_plugin.experts.traits import Scales
from ep_plugin.layer import RoutedLayer
from ep_plugin.ops.timers import UNTIMED, Span, Timers
from ep_plugin.runtime.connect import Connection
from ep_plugin.tools.bench.experts.batches import DTYPE
from ep_plugin.tools.ranks.local_ranks import LocalRanks, capture

LAYERS = 16  # in one graph, each with other routes


class StampedExperts(Experts):
    """Experts that are measured from outside, as kernels that are not ours would be."""

    def run(
        self, x: Tensor, weights: Tensor, ids: Tensor, out: Tensor, span: Span, scales: Scales
    ) -> None:
        with span.around_experts(ids, self.expert_map, self.gate.num_experts, out):
            super().run(x, weights, ids, out, UNTIMED, scales)


class TimedLayers:
    def __init__(
        self,
        local: LocalRanks,
        built: list[Connection],
        experts: Sequence[Sequence[Experts]],
        tokens: int,
        stamped: bool,
    ) -> None:
        """`experts` has equal copies for each rank, which its layers take in turn."""
        self._local, self._built, self._tokens = local, built, tokens
        kind = StampedExperts if stamped else Experts
        self._experts = [[kind(**vars(copy)) for copy in copies] for copies in experts]
        device, workload = local.world.device, local.setup.workload
        self.timers = [Timers(device) for _ in local.ranks]
        self._off = Timers(device, enabled=False)
        self._x = torch.randn((tokens, workload.model.hidden), dtype=DTYPE, device=device)
        self._routes = [
            [
                [draw(rank, tokens, layer).to(device) for draw in (workload.weights, workload.ids)]
                for layer in range(LAYERS)
            ]
            for rank in local.ranks
        ]
        self._runs = local.each(self._prepare)

    def run(self, on: bool, times: int = 1) -> None:
        for _ in range(times):
            for index, runs in enumerate(self._runs):
                with self._local.on(index):
                    runs[on]()

    def time_us(self, on: bool) -> float:
        """Of one layer on the first rank. A run before it takes up the ranks' uneven starts."""
        self._local.meet()
        self.run(False)
        if not self._x.is_cuda:
            began = time.perf_counter()
            self.run(on)
            return (time.perf_counter() - began) * 1e6 / LAYERS
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record(self._local.streams[0])
        self.run(on)
        end.record(self._local.streams[0])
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
            layer = RoutedLayer(number, self._built[index].transport, timers)
            layer(copies[number % len(copies)], self._x, weights, ids, self._tokens)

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
from ep_plugin.tools.bench.experts.weights import Share
from ep_plugin.tools.ranks.local_ranks import LocalRanks, capture

LAYERS = 16  # in one graph, each with other routes


class StampedExperts(Experts):
    """Experts that are measured from outside, as kernels that are not ours would be."""

    def run(
        self, x: Tensor, weights: Tensor, ids: Tensor, out: Tensor, span: Span, scales: Scales
    ) -> None:
        with span.around_experts(ids, self.expert_map, self.gate.num_experts, out):
            super().run(x, weights, ids, out, UNTIMED, scales)


def make_experts(
    local: LocalRanks, built: list[Connection], index: int, format: str
) -> list[Experts]:
    setup, model = local.setup, local.setup.workload.model
    share = Share(model, format, setup.ranks, local.ranks[index])
    copies = [weights.experts for weights in share.make(setup.workload.seed, local.world.device)]
    rows = setup.ranks * setup.capacity
    copies[0].compile(DTYPE, model.topk, rows, built[index].transport.buffers())
    local.world.keep_alive()
    return copies


class TimedLayers:
    """A subclass may turn something else on and off, in _layer()."""

    count = LAYERS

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
                for layer in range(self.count)
            ]
            for rank in local.ranks
        ]
        self.outputs: dict[tuple[int, bool], Tensor] = {}  # of each rank's last layer, off and on
        self._runs = local.each(self._prepare)

    def run(self, on: bool, times: int = 1) -> None:
        for _ in range(times):
            for index, runs in enumerate(self._runs):
                with self._local.on(index):
                    runs[on]()

    def time_us(self, on: bool, on_before: bool = False) -> float:
        """Of one layer on the first rank. A run before it takes up the ranks' uneven starts."""
        self._local.meet()
        self.run(on_before)
        if not self._x.is_cuda:
            began = time.perf_counter()
            self.run(on)
            return (time.perf_counter() - began) * 1e6 / self.count
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record(self._local.streams[0])
        self.run(on)
        end.record(self._local.streams[0])
        end.synchronize()
        return float(start.elapsed_time(end)) * 1e3 / self.count

    def _prepare(self, index: int) -> Sequence[Callable[[], None]]:
        """Off, and on."""
        launches = [partial(self._launch, index, on) for on in (False, True)]
        if not self._x.is_cuda:
            return launches
        pool = torch.cuda.graph_pool_handle()  # so that both have their scratch at one address
        return [capture(launch, pool).replay for launch in launches]

    def _launch(self, index: int, on: bool) -> None:
        copies = self._experts[index]
        for number, (weights, ids) in enumerate(self._routes[index]):
            layer, experts = self._layer(index, number, on), copies[number % len(copies)]
            self.outputs[index, on] = layer(experts, self._x, weights, ids, self._tokens)

    def _layer(self, index: int, number: int, on: bool) -> RoutedLayer:
        timers = self.timers[index] if on else self._off
        return RoutedLayer(number, self._built[index].transport, timers)

"""Times rounds of dispatch and combine.

A phase lasts from the start of its first kernel to the start of the next phase's. So the intervals
leave out no launch and no wait, and add up to the time that the rounds took.
"""

import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import count

import torch
from torch import Tensor

from ep_plugin.ops.timers import UNTIMED, Marks, Span
from ep_plugin.ops.wire import dequantize
from ep_plugin.runtime.connect import Connection
from ep_plugin.tools.bench.stats import Samples
from ep_plugin.tools.bench.traffic import PAYLOADS, BenchTraffic
from ep_plugin.tools.ranks.local_ranks import capture
from ep_plugin.tools.workloads.routings import seed_of
from ep_plugin.transports.base import Delivery, Step

# Timed rounds after one warm-up. The launch of a much longer graph can block the host, which the
# other streams of its process then wait for.
MOST_IN_A_ROW = 100
KEEP_ALIVE_S = 1.0


class Rounds:
    """One point on built transports. It is checked first, and can then be run again and again."""

    def __init__(self, traffic: BenchTraffic, built: list[Connection]) -> None:
        self._traffic, self._built = traffic, built
        self._local = local = traffic.local
        self._method = method = local.setup.method
        self.received = traffic.check(built)

        # Experts that do not take the wire's codes would have them converted first.
        shape, model = built[0].transport.shape, local.setup.workload.model
        converts = shape.encoding is not None and not (shape.wire == "fp8" and model.fp8_experts)
        self._phases = ("dispatch", "convert", "combine") if converts else ("dispatch", "combine")
        self._count = method.warmup + min(method.rounds, MOST_IN_A_ROW)
        self._num_marks = self._count * len(self._phases) + 1
        self._marks = [Marks(local.world.device, self._num_marks) for _ in local.ranks]
        self._results = self._prepare_results()
        self._graphs = []
        if method.mode == "graph":
            self._graphs = local.each(lambda index: capture(lambda: list(self._launches(index))))

    def run(self) -> dict[str, Samples]:
        """The samples of all ranks, by phase. Those of "pair" are dispatch and combine together."""
        local, method, stride = self._local, self._method, len(self._phases)
        intervals: Samples = [[] for _ in local.ranks]
        local.world.started = True
        while len(intervals[0]) < method.rounds * stride:
            local.each(self._traffic.reserve_output)
            local.meet()
            if self._graphs:
                local.each(lambda index: self._graphs[index].replay())
            else:
                self._run_eagerly()
            for own, marks in zip(intervals, self._marks, strict=True):
                own += marks.intervals_us()[method.warmup * stride :]
        ranks = local.gather([own[: method.rounds * stride] for own in intervals])
        times = {phase: [own[i::stride] for own in ranks] for i, phase in enumerate(self._phases)}
        times["pair"] = [
            [round(a + b, 3) for a, b in zip(*phases, strict=True)]
            for phases in zip(times["dispatch"], times["combine"], strict=True)
        ]
        return times

    def _prepare_results(self) -> list[Tensor]:
        """What the experts would have left. Zeros, or what memory happens to hold, may be faster.
        This round also loads the kernels that the check did not."""
        local, step = self._local, Step(0, self._traffic.tokens)
        transports, batches = [own.transport for own in self._built], self._traffic.batches
        deliveries = local.each(lambda i: transports[i].dispatch(*batches[i][0], step))

        def fill(index: int) -> None:
            results, seed = deliveries[index].results, local.setup.workload.seed
            random = torch.Generator(results.device).manual_seed(seed_of("results", seed))
            results.normal_(generator=random)
            self._marks[index].now(0)
            if "convert" in self._phases:
                _convert(deliveries[index], results, UNTIMED)
            self._traffic.reserve_output(index)

        local.each(fill)
        local.each(lambda i: transports[i].combine(deliveries[i]))
        return [delivery.results for delivery in deliveries]

    def _run_eagerly(self) -> None:
        local, heard = self._local, time.monotonic()
        launches = [self._launches(index) for index in range(len(local.ranks))]
        for _ in range(self._num_marks):
            for index, own in enumerate(launches):
                with local.on(index):
                    next(own, None)
            if time.monotonic() > heard + KEEP_ALIVE_S:
                local.world.keep_alive()
                heard = time.monotonic()
        local.meet()

    def _launches(self, index: int) -> Iterator[None]:
        """Pauses after each phase, so that one thread can keep all its ranks in step."""
        transport, results = self._built[index].transport, self._results[index]
        marks, numbers = self._marks[index], count()

        def span() -> Span:
            if "dispatch" in transport.timed_phases:
                return marks.at_next_kernel(next(numbers))
            marks.now(next(numbers))
            return UNTIMED

        for number in range(self._count):
            batch = self._traffic.batches[index][number % PAYLOADS]
            delivery = transport.dispatch(*batch, Step(number, self._traffic.tokens), span())
            yield
            if "convert" in self._phases:
                _convert(delivery, results, span())
                yield
            transport.combine(replace(delivery, results=results), span())
            yield
        marks.now(next(numbers))


def _convert(delivery: Delivery, out: Tensor, span: Span) -> None:
    assert delivery.scales is not None
    dequantize(delivery.x, delivery.scales, delivery.topk_ids, out, span)

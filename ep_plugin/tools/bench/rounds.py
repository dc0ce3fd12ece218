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

from ep_plugin import reference
from ep_plugin.ops.fp8 import dequantize_wire
from ep_plugin.ops.timers import UNTIMED, Marks, Span
from ep_plugin.tools.bench.stats import Samples
from ep_plugin.tools.bench.traffic import PAYLOADS, BenchTraffic
from ep_plugin.tools.ranks.local_ranks import RankTransports, capture
from ep_plugin.tools.workloads.routings import seed_of
from ep_plugin.transports.base import Delivery, Step

# Timed rounds after one warm-up. The launch of a much longer graph can block the host, which the
# other streams of its process then wait for.
MOST_IN_A_ROW = 100
KEEP_ALIVE_S = 1.0


class Rounds:
    """One point on built transports. It is checked first, and can then be run again and again."""

    def __init__(self, traffic: BenchTraffic, built: RankTransports) -> None:
        self._traffic, self._built = traffic, built
        self._local_ranks = local_ranks = traffic.local_ranks
        self._method = method = local_ranks.setup.method
        self.received = traffic.check(built)

        # Experts that take no FP8 would have it converted first.
        shape, model = built.connection.transport.shape, local_ranks.setup.workload.model
        converts = shape.fp8 is not None and not model.fp8_experts
        self._phases = ("dispatch", "convert", "combine") if converts else ("dispatch", "combine")
        self._count = method.warmup + min(method.rounds, MOST_IN_A_ROW)
        self._num_marks = self._count * len(self._phases) + 1
        self._marks = [Marks(local_ranks.world.device, self._num_marks) for _ in local_ranks.ranks]
        self._results = self._prepare_results()
        self._graphs = local_ranks.each(self._capture) if method.mode == "graph" else []

    def run(self) -> dict[str, Samples]:
        """The samples of all ranks, by phase. Those of "pair" are dispatch and combine together."""
        local_ranks, method, stride = self._local_ranks, self._method, len(self._phases)
        intervals: Samples = [[] for _ in local_ranks.ranks]
        local_ranks.world.started = True
        while len(intervals[0]) < method.rounds * stride:
            local_ranks.each(self._traffic.reserve_output)
            local_ranks.meet()
            if self._graphs:
                local_ranks.each(lambda index: self._graphs[index].replay())
            else:
                self._run_eagerly()
            for own, marks in zip(intervals, self._marks, strict=True):
                own += marks.intervals_us()[method.warmup * stride :]
        ranks = local_ranks.gather([own[: method.rounds * stride] for own in intervals])
        times = {phase: [own[i::stride] for own in ranks] for i, phase in enumerate(self._phases)}
        times["pair"] = [
            [round(a + b, 3) for a, b in zip(*phases, strict=True)]
            for phases in zip(times["dispatch"], times["combine"], strict=True)
        ]
        return times

    def _prepare_results(self) -> list[Tensor]:
        """What the experts would have left. Zeros, or what memory happens to hold, may be faster.
        This round also loads the kernels that the check did not."""
        local_ranks, step = self._local_ranks, Step(0, self._traffic.tokens)
        transports, batches = self._built.transports, self._traffic.batches
        deliveries = local_ranks.each(lambda i: transports[i].dispatch(*batches[i][0], step))

        def fill(index: int) -> None:
            results, seed = deliveries[index].results, local_ranks.setup.workload.seed
            random = torch.Generator(results.device).manual_seed(seed_of("results", seed))
            results.normal_(generator=random)
            self._marks[index].now(0)
            if "convert" in self._phases:
                _convert(deliveries[index], results, UNTIMED)
            self._traffic.reserve_output(index)

        local_ranks.each(fill)
        local_ranks.each(lambda i: transports[i].combine(deliveries[i]))
        return [delivery.results for delivery in deliveries]

    def _capture(self, index: int) -> torch.cuda.CUDAGraph:
        return capture(lambda: list(self._launches(index)))

    def _run_eagerly(self) -> None:
        local_ranks, heard = self._local_ranks, time.monotonic()
        launches = [self._launches(index) for index in range(len(local_ranks.ranks))]
        for _ in range(self._num_marks):
            for index, own in enumerate(launches):
                with local_ranks.on(index):
                    next(own, None)
            if time.monotonic() > heard + KEEP_ALIVE_S:
                local_ranks.world.keep_alive()
                heard = time.monotonic()
        local_ranks.meet()

    def _launches(self, index: int) -> Iterator[None]:
        """Pauses after each phase, so that one thread can keep all its ranks in step."""
        transport, results = self._built.transports[index], self._results[index]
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
    if out.is_cuda:
        dequantize_wire(
            delivery.x, delivery.scales, delivery.topk_ids, out, span.counters, span.place
        )
    else:
        out.copy_(reference.dequantize_fp8(delivery.x, delivery.scales))

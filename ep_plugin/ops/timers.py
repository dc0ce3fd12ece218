"""Measures a rank's layers into its counters: on a GPU from kernels and by its own clock, so that a
replayed graph keeps counting, and on the CPU by the host."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from ep_plugin.abi import MAX_LAYERS, PHASES, Phase
from ep_plugin.metrics import on_host
from ep_plugin.metrics.counters import OFFSETS, WORDS, Counters, batch_class, layer_row
from ep_plugin.metrics.on_host import Traffic
from ep_plugin.metrics.routes import ROUTES, Route
from ep_plugin.ops import extension
from ep_plugin.ops.library import on_device
from ep_plugin.ops.stamps import clock_hz, count_layer, stamp

Routing = tuple[Tensor, Tensor | None, int]  # the ids, the expert map and the local experts


@dataclass(frozen=True)
class Span:
    """One phase of one layer. Our kernels take `counters` and `place` and measure themselves. The
    methods are for all other work."""

    counters: Tensor | None = None
    place: tuple[int, ...] = ()  # see native_span()
    host: Counters | None = None  # a view of `counters`, if they are on the CPU

    @contextmanager
    def around_experts(
        self, ids: Tensor, expert_map: Tensor | None, num_local: int, out: Tensor
    ) -> Iterator[None]:
        """For experts that are not our kernels, and that write `out`."""
        alone = bool(self.place and self.place[-1])
        if alone and self.host is not None:
            self.host.phase_starts[0] = time.perf_counter_ns()
        elif alone and self.counters is not None:
            stamp(self.counters, self.place)
        yield
        self.count((ids, expert_map, num_local), True, out if alone else None, Traffic())

    @contextmanager
    def around_exchange_on_host(self) -> Iterator[None]:
        if self.host is not None:
            self.host.phase_starts[self.place[0]] = time.perf_counter_ns()
        yield
        if self.host is not None and PHASES[self.place[0]] == "dispatch":
            self.host.phase_starts[PHASES.index("experts")] = time.perf_counter_ns()

    def end_layer(self, ids: Tensor, num_experts: int, out: Tensor, traffic: Traffic) -> None:
        """After a combine that is not our kernel, with the ids that this rank dispatched."""
        self.count((ids, None, num_experts), False, out, traffic)

    def count_route(self, route: Route) -> None:
        word = OFFSETS["routes"] + ROUTES.index(route)
        if self.host is not None:
            self.host.words[word] += 1
        elif self.counters is not None and self.place:
            self.counters[word].add_(1)

    def count_wait_on_host(self, last_rank: int, ns: int) -> None:
        if self.host is not None:
            self.host.wait_ticks[last_rank] += ns

    def count(self, routing: Routing, is_load: bool, out: Tensor | None, sent: Traffic) -> None:
        if self.counters is None or not self.place:
            return
        if self.host is None:
            count_layer(self.counters, self.place, *routing, is_load, out, sent)
            return
        ids, expert_map, num_local = routing
        now, (_, batch, layer, alone) = time.perf_counter_ns(), self.place
        places = None if expert_map is None else expert_map.numpy()
        if is_load:
            on_host.count_load(self.host, layer, ids.numpy(), places, num_local)
        if out is not None:
            num_global = num_local if places is None else len(places)
            on_host.count_input(self.host, ids.numpy(), num_global, sent)
            self.host.nonfinite += out.numel() - int(out.isfinite().sum())
            on_host.finish_layer(self.host, batch, layer, bool(alone), now)


UNTIMED = Span()


def _zeros_that_stay_mapped(words: int, device: torch.device) -> Tensor:
    """An engine that sleeps unmaps the memory pool that it loads its model into, while our thread
    goes on reading. Such a pool takes the allocations of one thread only."""
    with ThreadPoolExecutor(1) as other_thread:
        made = other_thread.submit(lambda: torch.empty(words, dtype=torch.int64, device=device))
    return made.result().zero_()


class Timers:
    """The counters of one rank, shared by its layers. It counts each of up to `per_expert` local
    experts of a layer apart."""

    def __init__(self, device: torch.device, enabled: bool = True, per_expert: int = 0) -> None:
        words = WORDS + MAX_LAYERS * per_expert
        device = torch.empty(0, device=device).device  # with its index
        self._counters = self._copy = _zeros_that_stay_mapped(words, device)
        self._enabled = enabled
        self._host: Counters | None = None
        if device.type == "cuda":
            self.set_clock(clock_hz(device))
            with on_device(device):
                extension.load().preload_metrics_kernels()
            self._copy = torch.zeros(words, dtype=torch.int64, device="cpu", pin_memory=True)
            # torch hands out streams from a pool for each priority, and serving uses the default.
            self._stream = torch.cuda.Stream(device, priority=-1)
            torch.cuda.current_stream(device).synchronize()
        else:
            self.set_clock(1e9)
            self._host = Counters(self._counters.numpy())

    def set_clock(self, hz: float) -> None:
        self._counters[OFFSETS["ns_per_tick_q16"]] = round(1e9 / hz * 2**16)

    def span(self, phase: Phase, bound: int, layer: int, alone: bool = False) -> Span:
        """`alone` says that nothing is dispatched, so that the experts are the whole layer."""
        if not self._enabled:
            return UNTIMED
        place = (PHASES.index(phase), batch_class(bound), layer_row(layer), int(alone))
        return Span(self._counters, place, self._host)

    def read(self) -> Counters:
        """A copy of the counters so far. For any one thread; it never waits for serving."""
        if self._counters.is_cuda:
            with on_device(self._counters.device):
                extension.load().copy_to_host(
                    host=self._copy.data_ptr(),
                    device=self._counters.data_ptr(),
                    bytes=self._counters.nbytes,
                    stream=self._stream.cuda_stream,
                )
        return Counters(self._copy.numpy().copy())


class Marks:
    """Timestamps of one stream, each read by the kernel that opens its span. That adds no launch,
    and works in a HIP graph. On the CPU they are the host's."""

    def __init__(self, device: torch.device, count: int) -> None:
        self._host_ns = [0] * count
        self._spans: list[Span] = []
        if device.type == "cuda":
            self._hz = clock_hz(device)
            self._words = torch.zeros((count, 1), dtype=torch.int64, device=device)
            self._spans = [Span(word) for word in self._words]

    def at_next_kernel(self, index: int) -> Span:
        if self._spans:
            return self._spans[index]
        self._host_ns[index] = time.perf_counter_ns()
        return UNTIMED

    def now(self, index: int) -> None:
        if (word := self.at_next_kernel(index).counters) is not None:
            stamp(word, ())

    def intervals_us(self) -> list[float]:
        """From each mark to the next. It waits for the device."""
        ticks, hz = self._host_ns, 1e9
        if self._spans:
            ticks, hz = self._words[:, 0].tolist(), self._hz
        return [round((later - earlier) / hz * 1e6, 3) for earlier, later in pairwise(ticks)]

"""Times the phases of a layer into histograms: on a GPU by its own clock, so that a replayed graph
keeps counting, and on the CPU by the host's."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ep_plugin.metrics import histogram
from ep_plugin.metrics.routes import ROUTES, Route
from ep_plugin.ops import extension
from ep_plugin.ops.library import address, kernel_op, on_device, stream_of

_OPENED, _NS_PER_TICK_Q16, _HEADER_WORDS = 0, 1, 3  # ep::Timers, in 64-bit words
_FIRST_ROUTE = _HEADER_WORDS + histogram.NUM_COUNTERS
_WORDS = _FIRST_ROUTE + len(ROUTES)


def native_span(counters: Tensor | None, series: int) -> Any:
    """An ep::Span, which times nothing if `counters` is None."""
    if not 0 <= series < len(histogram.SERIES):
        raise ValueError(f"there is no timer series {series}")
    pointer = 0 if counters is None else address("counters", counters, torch.int64, _WORDS)
    return extension.load().Span(pointer, series)


def route_address(counters: Tensor | None, route: int) -> int:
    if not 0 <= route < len(ROUTES):
        raise ValueError(f"there is no route {route}")
    if counters is None:
        return 0
    return address("counters", counters, torch.int64, _WORDS) + 8 * (_FIRST_ROUTE + route)


@kernel_op("counters")
def stamp(counters: Tensor, series: int, close: bool) -> None:
    extension.load().stamp(native_span(counters, series), close, stream_of(counters))


@kernel_op("count", "counters")
def mark(count: Tensor, position: int, tag: int, counters: Tensor | None, series: int) -> None:
    """Adds one to `count`, and writes that above `tag` to the pinned word at `position`. An odd
    count opens the span, and an even one closes it."""
    extension.load().mark(
        count=address("count", count, torch.int32, 1),
        position=position,
        tag=tag,
        span=native_span(counters, series),
        stream=stream_of(count),
    )


def clock_hz(device: torch.device) -> float:
    """The rate of the clock that kernels read. It is measured where the driver does not know."""
    with on_device(device):
        khz: int = extension.load().clock_khz()
    if khz:
        return khz * 1e3
    counters = torch.zeros(_WORDS, dtype=torch.int64, device=device)

    def read_both() -> tuple[int, float]:
        stamp(counters, 0, False)
        return int(counters[_OPENED]), time.perf_counter()

    read_both()  # loads the kernel
    ticks, seconds = read_both()
    time.sleep(0.2)
    later_ticks, later_seconds = read_both()
    return (later_ticks - ticks) / (later_seconds - seconds)


@dataclass(frozen=True)
class Span:
    """One phase of one step. Our kernels take `counters` and `series` and time themselves; any
    other work goes inside `around()`."""

    counters: Tensor | None = None
    series: int = 0

    @contextmanager
    def around(self) -> Iterator[None]:
        if self.counters is None:
            yield
        elif self.counters.is_cuda:
            stamp(self.counters, self.series, False)
            yield
            stamp(self.counters, self.series, True)
        else:
            start = time.perf_counter_ns()
            yield
            counters = self.counters.numpy()[_HEADER_WORDS:]
            histogram.observe(counters, self.series, time.perf_counter_ns() - start)

    def count_on_host(self, route: Route) -> None:
        if self.counters is not None:
            self.counters[_FIRST_ROUTE + ROUTES.index(route)] += 1


UNTIMED = Span()


class Timers:
    """The histograms and route counts of one rank, shared by its layers."""

    def __init__(self, device: torch.device, enabled: bool = True) -> None:
        self._counters = torch.zeros(_WORDS, dtype=torch.int64, device=device)
        self._enabled = enabled
        self._host = self._counters
        if device.type == "cuda":
            self.set_clock(clock_hz(device))
            self._host = torch.zeros(_WORDS, dtype=torch.int64, device="cpu", pin_memory=True)
            # torch hands out streams from a pool for each priority, and serving uses the default.
            self._stream = torch.cuda.Stream(device, priority=-1)
            torch.cuda.current_stream(device).synchronize()

    def set_clock(self, hz: float) -> None:
        self._counters[_NS_PER_TICK_Q16] = round(1e9 / hz * 2**16)

    def span(self, phase: histogram.Phase, bound: int) -> Span:
        if not self._enabled:
            return UNTIMED
        return Span(self._counters, histogram.series_index(phase, bound))

    def read(self) -> list[int]:
        """The counters so far. Any one thread may call this; it never waits for serving."""
        if self._counters.is_cuda:
            with on_device(self._counters.device):
                extension.load().copy_to_host(
                    host=self._host.data_ptr(),
                    device=self._counters.data_ptr(),
                    bytes=self._counters.nbytes,
                    stream=self._stream.cuda_stream,
                )
        return self._host.tolist()[_HEADER_WORDS:]


class Marks:
    """Moments of one stream, each read by the kernel that opens its span. That adds no launch, and
    works in a HIP graph. On the CPU they are the host's."""

    def __init__(self, device: torch.device, count: int) -> None:
        self._host_ns = [0] * count
        self._spans: list[Span] = []
        if device.type == "cuda":
            self._hz = clock_hz(device)
            self._counters = torch.zeros((count, _WORDS), dtype=torch.int64, device=device)
            self._spans = [Span(row) for row in self._counters]

    def at_next_kernel(self, index: int) -> Span:
        if self._spans:
            return self._spans[index]
        self._host_ns[index] = time.perf_counter_ns()
        return UNTIMED

    def now(self, index: int) -> None:
        if (counters := self.at_next_kernel(index).counters) is not None:
            stamp(counters, 0, False)

    def intervals_us(self) -> list[float]:
        """From each mark to the next. It waits for the device."""
        ticks, hz = self._host_ns, 1e9
        if self._spans:
            ticks, hz = self._counters[:, _OPENED].tolist(), self._hz
        return [round((later - earlier) / hz * 1e6, 3) for earlier, later in pairwise(ticks)]

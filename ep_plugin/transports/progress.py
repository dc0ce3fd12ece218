"""Where a rank is among the phases of a transport whose waits have no deadline of their own."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ep_plugin.abi import EXCHANGES, Exchange
from ep_plugin.ops import extension
from ep_plugin.ops.library import on_device
from ep_plugin.ops.stamps import mark
from ep_plugin.ops.timers import Span


class PhaseTracker:
    """On a GPU, tiny kernels write the position to pinned host memory, also under graph replay.
    Reading it touches only host memory, so any thread may."""

    def __init__(self, device: torch.device) -> None:
        self._count: torch.Tensor | None = None
        self._word = ctypes.c_uint64()
        if device.type == "cuda":
            self._count = torch.zeros(1, dtype=torch.int32, device=device)
            with on_device(device):  # never freed, as a graph or a thread may outlive this object
                self._word = ctypes.c_uint64.from_address(extension.load().allocate_pinned(8))

    @contextmanager
    def inside(self, phase: Exchange, layer: int, span: Span) -> Iterator[None]:
        """Also times the phase. One that raises is never left."""
        tag = layer << 1 | EXCHANGES.index(phase)
        if self._count is None:
            with span.around_exchange_on_host():
                self._mark_on_host(tag)
                yield
                self._mark_on_host(tag)
        else:
            arguments = (self._count, ctypes.addressof(self._word), tag, span.counters, span.place)
            mark(*arguments)
            yield
            mark(*arguments)

    def position(self) -> tuple[int, str | None]:
        count, tag = divmod(self._word.value, 2**32)
        return count, f"{EXCHANGES[tag & 1]} of layer {tag >> 1}" if count % 2 else None

    def _mark_on_host(self, tag: int) -> None:
        self._word.value = ((self._word.value >> 32) + 1) << 32 | tag

"""Times and counts a layer that stays on the engine's own path, in at most four small launches."""

import time
from typing import NamedTuple

import torch
from torch import Tensor

from ep_plugin.abi import PHASES, Phase
from ep_plugin.metrics.on_host import Traffic
from ep_plugin.ops.library import FLOAT_TYPES
from ep_plugin.ops.stamps import count_layer, stamp
from ep_plugin.ops.timers import Timers


class Seen(NamedTuple):
    """What an adapter can see of one call of such a layer."""

    rows: int
    bound: int  # the largest row count of any rank, as far as this one knows
    num_experts: int
    ids: Tensor | None = None  # [rows, k], of any strides; None where a kernel routes for itself
    padding: Tensor | None = None  # bool [rows]
    out: Tensor | None = None  # [rows, hidden], if only padding that is marked may hold NaN


class Meter:
    """A call is begin("dispatch"), then the other two phases if they can be told apart, and end().
    If they cannot, all its time counts as the experts'. Calls that overlap take a lane each.

    With `places`, the local place of each expert or -1, the ids also count as this rank's load.
    """

    def __init__(
        self, timers: Timers, index: int, device: torch.device, places: list[int] | None, lanes: int
    ) -> None:
        self._timers, self._index = timers, index
        self._starts = torch.zeros((lanes, len(PHASES)), dtype=torch.int64, device=device)
        self._latest: list[Phase] = ["dispatch"] * lanes
        self._any_id = torch.zeros((1, 1), dtype=torch.int32, device=device)
        self._map = None if places is None else self._any_id.new_tensor(places)
        self._num_local = 0 if places is None else max(places) + 1

    def begin(self, phase: Phase, lane: int = 0) -> None:
        self._latest[lane], at = phase, PHASES.index(phase)
        if self._starts.is_cuda:
            stamp(self._starts[lane, at : at + 1], ())
        else:
            self._starts[lane, at] = time.perf_counter_ns()

    def end(self, seen: Seen, lane: int = 0) -> None:
        span = self._timers.span(
            "experts", seen.bound, self._index, self._latest[lane] != "combine"
        )
        ids = self._any_id.expand(seen.rows, 1) if seen.ids is None else seen.ids
        out, starts = seen.out, self._starts[lane]
        if out is None or not out.is_contiguous() or out.dtype not in FLOAT_TYPES:
            out = ids.new_empty((seen.rows, 0), dtype=torch.float32)
        is_load = seen.ids is not None and self._map is not None
        places, count = (self._map, self._num_local) if is_load else (None, seen.num_experts)
        if span.host is not None:
            if seen.padding is not None:
                ids, out = ids.masked_fill(seen.padding[:, None], -1), out[~seen.padding]
            span.host.phase_starts[:] = starts.numpy()
            span.count((ids, places, count), is_load, out, Traffic())
        elif span.counters is not None:
            routing = (ids, places, count, is_load)
            count_layer(span.counters, span.place, *routing, out, Traffic(), seen.padding, starts)

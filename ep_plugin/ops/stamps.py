"""Ops over csrc/metrics, and the arguments by which other kernels take part in the metrics."""

import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ep_plugin.abi import BATCH_CLASSES, MAX_LAYERS, PHASES
from ep_plugin.metrics.counters import OFFSETS, WORDS
from ep_plugin.ops import extension
from ep_plugin.ops.library import (
    address,
    dtype_code,
    kernel_op,
    on_device,
    optional_address,
    stream_of,
)

ID_TYPES = (torch.int32, torch.uint32, torch.int64)


def native_span(counters: Tensor | None, place: Sequence[int]) -> Any:
    """An ep::Span, which does nothing if `counters` is None. `place` has the phase, the batch
    class, the layer, and whether the experts are the whole layer. If it is empty, `counters` is one
    word, which only gets the clock at the span's start."""
    span = extension.load().Span
    if counters is None:
        return span()
    if not place:
        return span(start=address("counters", counters, torch.int64, 1))
    phase, batch, layer, alone = place
    if not (0 <= phase < len(PHASES) and 0 <= batch < BATCH_CLASSES and 0 <= layer < MAX_LAYERS):
        raise ValueError(f"there are no counters at {list(place)}")
    width = max(len(counters) - WORDS, 0) // MAX_LAYERS
    first = address("counters", counters, torch.int64, WORDS + MAX_LAYERS * width)
    dispatch, experts, combine = (first + 8 * (OFFSETS["phase_starts"] + i) for i in range(3))
    # Between two exchanges the experts need no stamps: they have the time that is left.
    start, end = (dispatch, 0) if alone else ((dispatch, experts), (0, 0), (combine, 0))[phase]
    return span(start, end, first, first + 8 * (WORDS + layer * width), width, batch, layer, alone)


def native_routing(ids: Tensor | None, expert_map: Tensor | None, num_local: int) -> Any:
    """An ep::Routing, of ids [T, k]."""
    if ids is None:
        return extension.load().Routing()
    address("ids", ids, torch.int32, len(ids), ids.shape[-1])
    return _routing(ids, expert_map, num_local)


def _routing(ids: Tensor, expert_map: Tensor | None, num_local: int) -> Any:
    num_global = num_local if expert_map is None else len(expert_map)
    return extension.load().Routing(
        ids=ids.data_ptr(),
        expert_map=optional_address("expert_map", expert_map, torch.int32, num_global),
        num_pairs=ids.numel(),
        topk=ids.shape[-1],
        num_global=num_global,
        num_local=num_local,
    )


@kernel_op("counters")
def stamp(counters: Tensor, place: Sequence[int]) -> None:
    """Opens the span."""
    extension.load().stamp(native_span(counters, place), stream_of(counters))


@kernel_op("count", "counters")
def mark(
    count: Tensor, position: int, tag: int, counters: Tensor | None, place: Sequence[int]
) -> None:
    """Adds one to `count`, and writes that above `tag` to the pinned word at `position`. An odd
    count opens the span, and an even one closes it."""
    extension.load().mark(
        count=address("count", count, torch.int32, 1),
        position=position,
        tag=tag,
        span=native_span(counters, place),
        stream=stream_of(count),
    )


@kernel_op("counters")
def count_layer(
    counters: Tensor,
    place: Sequence[int],
    ids: Tensor,
    expert_map: Tensor | None,
    num_local: int,
    counts_load: bool,
    out: Tensor | None,
    traffic: Sequence[int],
    padding: Tensor | None = None,
    starts: Tensor | None = None,
) -> None:
    """With `counts_load`, counts ids [T, k] as given to this rank's experts. With the layer's
    output, counts them as this rank's own, and ends the layer. Rows that `padding` marks are left
    out. `starts` has the clock at each phase's start, where the counters do not."""
    if not place:
        raise ValueError("counting a layer needs a place in the counters")
    if ids.dtype not in ID_TYPES or ids.ndim != 2 or not ids.shape[1]:
        raise ValueError(f"ids must be integers [T, k], not {ids.dtype} {list(ids.shape)}")
    words = [stride * ids.itemsize // 4 for stride in ids.stride()]
    marks = optional_address("padding", padding, torch.bool, len(ids))
    extension.load().count_layer(
        span=native_span(counters, place),
        routing=_routing(ids, expert_map, num_local),
        layout=extension.load().IdLayout(*words, marks),
        traffic=extension.load().Traffic(*traffic),
        starts=optional_address("starts", starts, torch.int64, len(PHASES)),
        out=0 if out is None else address("out", out, out.dtype, len(ids), *out.shape[1:]),
        num_values=0 if out is None else out.numel(),
        counts_load=counts_load,
        ends_layer=out is not None,
        dtype=0 if out is None else dtype_code("out", out),
        stream=stream_of(counters),
    )


def clock_hz(device: torch.device) -> float:
    """The rate of the clock that kernels read. It is measured where the driver does not know."""
    with on_device(device):
        khz: int = extension.load().clock_khz()
    if khz:
        return khz * 1e3
    word = torch.zeros(1, dtype=torch.int64, device=device)

    def read_both() -> tuple[int, float]:
        stamp(word, ())
        return int(word), time.perf_counter()

    read_both()  # loads the kernel
    ticks, seconds = read_both()
    time.sleep(0.2)
    later_ticks, later_seconds = read_both()
    return (later_ticks - ticks) / (later_seconds - seconds)

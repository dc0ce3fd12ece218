"""The plugin's side of a trial. It is a process of its own, because a fault of the GPU, an abort of
the compiler or a hang must end nothing else. It leaves its kernels in Triton's cache."""

import os
import resource
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from typing import NoReturn

import torch
from torch import Tensor

from ep_plugin.experts.swiglu import Experts
from ep_plugin.experts.synthetic import random_experts
from ep_plugin.experts.timing import Inputs, Layer
from ep_plugin.health.exits import end_with_parent
from ep_plugin.ops import wire
from ep_plugin.ops.library import on_device, synchronize
from ep_plugin.ops.timers import UNTIMED, Span, Timers
from ep_plugin.runtime.self_check import why_off
from ep_plugin.runtime.trial.case import Case, Stopwatch
from ep_plugin.runtime.trial.contender import Failure, Stage, first_line
from ep_plugin.runtime.trial.fitness import why_spills
from ep_plugin.transports.peer.arena import Arena, arena_layout
from ep_plugin.transports.topology import gpu_id

CHECKED_ROWS = 32  # of each size

_COMPILERS = 8
# Triton's. Any other error may come from the host, such as a lack of memory or of a C compiler.
_OF_THE_KERNELS = {"CompilationError", "OutOfResources"}


def main() -> NoReturn:
    end_with_parent()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    parent = Connection(int(sys.argv[-1]))
    try:
        _serve(parent)
    except Failure as failure:
        parent.send(failure)
    except Exception as error:  # Triton's have no common class
        passes = _OF_THE_KERNELS.isdisjoint(kind.__name__ for kind in type(error).__mro__)
        parent.send(Failure(first_line(error), lasting=not passes))
    finally:
        os._exit(0)  # a driver that has faulted may not let go


def _serve(parent: Connection) -> None:
    case, device, gpu = parent.recv()
    if gpu_id(device) != gpu:
        raise Failure(f"a new process has another GPU as {device}")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    shape, random = case.shape, torch.Generator(device).manual_seed(0)
    sizes = (shape.hidden, case.inner, case.places)
    experts = random_experts((case.format, case.format), *sizes, random, shape.dtype).experts
    experts = replace(experts, swiglu_limit=case.swiglu_limit, tuned=case.tiles)
    batches = _as_delivered(case, case.batches(device))
    synchronize(device)

    parent.send(Stage("compile"))
    run, largest = partial(_run, experts, shape.dtype), batches[max(case.rows)][0]
    kinds = {*experts.warm_up_rows(shape.topk, shape.capacity, 1)}
    kinds |= {span.min_tokens for span in case.tiles}
    if device.type == "cuda":
        _fill_tritons_cache(run, _first_rows(largest, kinds))
    calls = _first_rows(largest, kinds | set(case.rows))
    for call in calls:
        _run_masked(run, call)
    synchronize(device)
    if spills := why_spills():
        raise Failure(spills, lasting=True)

    parent.send(Stage("pass their check"))
    _check(experts, shape.dtype, calls)
    parent.send(Stage("be timed"))
    stopwatch = Stopwatch(run, batches, case.graph_rows)
    synchronize(device)
    parent.send(None)
    while True:
        parent.send(stopwatch.time(parent.recv()))


def _as_delivered(case: Case, batches: dict[int, list[Inputs]]) -> dict[int, list[Inputs]]:
    """Dispatched tokens have the wire's type, and lie in a buffer like `peer`'s. On AMD that is
    uncached, and from 2 GiB on Triton has other kernels for it."""
    shape, x = case.shape, batches[max(batches)][0].x
    x, scales = wire.quantize(x, shape.encoding) if shape.encoding else (x, None)
    if case.dispatches and x.is_cuda:
        layout = arena_layout(shape.capacity, shape)
        arena = Arena(layout.results, x.device)

        def moved(offset: int, tensor: Tensor) -> Tensor:
            place = arena.view(offset, tensor.dtype, len(tensor), tensor.shape[1])
            place.view(torch.uint8).copy_(tensor.view(torch.uint8))
            return place

        x, scales = moved(layout.x, x), None if scales is None else moved(layout.scales, scales)
    return {
        rows: [_first(batch._replace(x=x, scales=scales), rows) for batch in own]
        for rows, own in batches.items()
    }


def _run(experts: Experts, dtype: torch.dtype, batch: Inputs, span: Span = UNTIMED) -> Tensor:
    out = batch.weights.new_empty((len(batch.x), experts.gate.cols), dtype=dtype)
    experts.run(batch.x, batch.weights, batch.ids, out, span, batch.scales)
    return out


def _first(batch: Inputs, rows: int) -> Inputs:
    scales = None if batch.scales is None else batch.scales[:rows]
    return Inputs(batch.x[:rows], batch.weights[:rows], batch.ids[:rows], scales)


def _first_rows(batch: Inputs, counts: set[int]) -> list[Inputs]:
    return [_first(batch, rows) for rows in sorted({min(n, len(batch.x)) for n in counts})]


def _run_masked(run: Layer, call: Inputs) -> None:
    with on_device(call.x.device):
        run(call._replace(ids=torch.full_like(call.ids, -1)))


def _fill_tritons_cache(run: Layer, calls: list[Inputs]) -> None:
    """Side by side, as its compiler lets go of the GIL. Errors are left for the same calls to raise
    one after the other, so that none comes from the threads."""
    import triton

    triton.runtime.driver.active.get_current_target()  # which is set up with no lock
    with ThreadPoolExecutor(min(_COMPILERS, len(os.sched_getaffinity(0)))) as pool:
        for call in calls:
            pool.submit(_run_masked, run, call)


def _check(experts: Experts, dtype: torch.dtype, calls: list[Inputs]) -> None:
    """Each call has the first rows of the last, so one pass of the reference serves them all."""
    x, weights, ids, scales = calls[-1]
    if scales is not None:
        x = wire.dequantize(
            x, scales, ids, weights.new_empty((len(x), experts.gate.cols), dtype=dtype)
        )
    timers = Timers(x.device)  # a server's kernels also count, which takes other branches
    is_live = (ids >= 0 if experts.expert_map is None else experts.expert_map[ids] >= 0).any(1)
    samples = [is_live[: len(call.x)].nonzero().flatten() for call in calls]
    rows = torch.cat([live[:: len(live) // CHECKED_ROWS + 1] for live in samples]).unique()
    wanted = experts.expected(x[rows], weights[rows], ids[rows]).float()
    for call in calls:
        got, own = _run(experts, dtype, call), rows < len(call.x)
        fault = why_off(got[rows[own]], wanted[own], experts.traits.tolerance)
        if not got.isfinite().all() or got[~is_live[: len(got)]].any():
            fault = fault or "a row is not finite, or has a result of no expert"
        if not torch.equal(
            got, _run(experts, dtype, call, timers.span("experts", len(got), 0, True))
        ):
            fault = fault or "two calls give different bits"
        if fault:
            raise Failure(f"with {len(got)} token(s), {fault}", lasting=True)


if __name__ == "__main__":
    main()

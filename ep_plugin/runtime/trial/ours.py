"""The plugin's side of a trial. It is a process of its own, because a fault of the GPU, an abort of
the compiler or a hang must end nothing else. It leaves its kernels in Triton's cache."""

import ctypes
import os
import resource
import signal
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
from ep_plugin.experts.timing import Inputs
from ep_plugin.ops.library import on_device, synchronize
from ep_plugin.ops.timers import UNTIMED
from ep_plugin.runtime.self_check import why_off
from ep_plugin.runtime.trial.case import Stopwatch
from ep_plugin.runtime.trial.contender import Failure, Stage, first_line
from ep_plugin.runtime.trial.fitness import why_spills
from ep_plugin.transports.topology import gpu_id

CHECKED_ROWS = 32  # of each size

_PR_SET_PDEATHSIG = 1
_COMPILERS = 8


def main() -> NoReturn:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    parent = Connection(int(sys.argv[-1]))
    try:
        _serve(parent)
    except Failure as failure:
        parent.send(failure)
    except Exception as error:  # Triton's have no common class
        passes = isinstance(error, torch.OutOfMemoryError | MemoryError | OSError)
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
    batches = case.batches(device)
    synchronize(device)

    parent.send(Stage("compile"))
    largest = batches[max(case.rows)][0]
    kinds = {*experts.warm_up_rows(shape.topk, shape.capacity, 1)}
    kinds |= {span.min_tokens for span in case.tiles}
    if device.type == "cuda":
        _fill_tritons_cache(experts, _first_rows(largest, kinds))
    calls = _first_rows(largest, kinds | set(case.rows))
    for call in calls:
        _run_masked(experts, call)
    synchronize(device)
    if spills := why_spills():
        raise Failure(spills, lasting=True)

    parent.send(Stage("pass their check"))
    _check(experts, calls)
    parent.send(Stage("be timed"))
    stopwatch = Stopwatch(partial(_run, experts), batches, case.graph_rows)
    synchronize(device)
    parent.send(None)
    while True:
        parent.send(stopwatch.time(parent.recv()))


def _run(experts: Experts, batch: Inputs) -> Tensor:
    out = torch.empty_like(batch.x)
    experts.run(batch.x, batch.weights, batch.ids, out, UNTIMED, None)
    return out


def _first_rows(batch: Inputs, counts: set[int]) -> list[Inputs]:
    fitting = sorted({min(count, len(batch.x)) for count in counts})
    return [Inputs(batch.x[:n], batch.weights[:n], batch.ids[:n]) for n in fitting]


def _run_masked(experts: Experts, call: Inputs) -> None:
    with on_device(call.x.device):
        _run(experts, call._replace(ids=torch.full_like(call.ids, -1)))


def _fill_tritons_cache(experts: Experts, calls: list[Inputs]) -> None:
    """Side by side, as its compiler lets go of the GIL. Errors are left for the same calls to raise
    one after the other, so that none comes from the threads."""
    import triton

    triton.runtime.driver.active.get_current_target()  # which is set up with no lock
    with ThreadPoolExecutor(min(_COMPILERS, len(os.sched_getaffinity(0)))) as pool:
        for call in calls:
            pool.submit(_run_masked, experts, call)


def _check(experts: Experts, calls: list[Inputs]) -> None:
    """Each call has the first rows of the last, so one pass of the reference serves them all."""
    x, weights, ids, _ = calls[-1]
    is_live = (ids >= 0 if experts.expert_map is None else experts.expert_map[ids] >= 0).any(1)
    samples = [is_live[: len(call.x)].nonzero().flatten() for call in calls]
    rows = torch.cat([live[:: len(live) // CHECKED_ROWS + 1] for live in samples]).unique()
    wanted = experts.expected(x[rows], weights[rows], ids[rows]).float()
    for call in calls:
        got, own = _run(experts, call), rows < len(call.x)
        fault = why_off(got[rows[own]], wanted[own], experts.traits.tolerance)
        if not got.isfinite().all() or got[~is_live[: len(got)]].any():
            fault = fault or "a row is not finite, or has a result of no expert"
        if not torch.equal(got, _run(experts, call)):
            fault = fault or "two calls give different bits"
        if fault:
            raise Failure(f"with {len(got)} token(s), {fault}", lasting=True)


if __name__ == "__main__":
    main()

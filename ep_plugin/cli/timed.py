"""From the options of a timed command to its set-up."""

import os
import sys
from typing import TYPE_CHECKING, Literal

from ep_plugin.cli.arguments import (
    check_counts,
    check_ranks,
    check_timed_counts,
    default_ranks,
    given_ranks,
    need_torch,
)
from ep_plugin.options import Options
from ep_plugin.tools.errors import InputError
from ep_plugin.tools.ranks.torchrun import is_first, under_torchrun
from ep_plugin.tools.workloads.models import Model

if TYPE_CHECKING:
    from ep_plugin.tools.bench.setup import Setup


def set_up(
    options: Options,
    *,
    model: Model,
    ranks: int | None,
    device: str,
    counts: tuple[int, ...],
    capacity: int,
    routing: str,
    seed: int,
    mode: Literal["auto", "eager", "graph"],
    warmup: int,
    rounds: int,
) -> tuple["Setup", int]:
    """Also returns the number of GPUs, which is zero for the CPU."""
    num_ranks = given_ranks(ranks)
    check_ranks(num_ranks, model, options.transport)
    check_counts(counts, capacity)
    check_timed_counts(counts)

    need_torch()
    from ep_plugin.tools.bench.setup import Method, Setup
    from ep_plugin.tools.ranks import launcher, streams
    from ep_plugin.tools.workloads import payload
    from ep_plugin.tools.workloads.workload import Workload

    payload.check_fit(model.hidden, capacity)
    workload = Workload(model, routing, seed)
    if (note := workload.note()) and is_first():
        print(f"note: {note}", file=sys.stderr)
    num_gpus = launcher.count_gpus(device, options)
    if mode == "graph" and not num_gpus:
        raise InputError("--mode graph needs a GPU. On the CPU, use --mode eager.")
    if mode == "auto":
        mode = "graph" if num_gpus else "eager"
    num_ranks = num_ranks or default_ranks(model, options.transport, num_gpus)

    # Processes on one GPU would take turns, and wait milliseconds for each other.
    on_one_gpu = num_gpus == 1 < num_ranks and not under_torchrun()
    as_streams = on_one_gpu and streams.takes_peer(model, capacity, num_ranks, options)
    if as_streams:
        os.environ.update(streams.QUEUES)
    return Setup(workload, num_ranks, capacity, Method(mode, warmup, rounds), as_streams), num_gpus

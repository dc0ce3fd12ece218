"""Starts ranks on this host, or takes the rank that torchrun gave this process."""

import itertools
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

import torch

from ep_plugin.errors import InputError
from ep_plugin.health.timeouts import Timeouts
from ep_plugin.options import Options
from ep_plugin.tools.ranks.supervisor import ParentPipe, ShowProgress, SilenceLimit, supervise
from ep_plugin.tools.ranks.torchrun import RankIdentity, torchrun_rank, under_torchrun
from ep_plugin.tools.ranks.world import CommWorld, join

T = TypeVar("T")

_launches = itertools.count()


def count_gpus(device: str, options: Options) -> int:
    """The GPUs that `--device` asks for; zero means the CPU."""
    if device == "cpu":
        return 0
    # Asked in a child, because a process that has started the driver cannot fork.
    job = {"the search for GPUs": _count_gpus}
    (count,) = supervise(job, at_startup(options), lambda _: None)
    if device == "cuda" and not count:
        raise InputError(
            f"--device cuda, but torch {torch.__version__} sees no GPU. Check the driver, the "
            "build of torch and CUDA_VISIBLE_DEVICES or HIP_VISIBLE_DEVICES, or use --device cpu."
        )
    return count


def default_ranks(num_experts: int, options: Options, num_gpus: int) -> int:
    return 1 if options.transport == "local" else min(max(2, num_gpus), num_experts)


def launch(
    job: Callable[[CommWorld], T],
    num_ranks: int,
    num_gpus: int,
    options: Options,
    show: ShowProgress,
) -> T:
    """Runs `job` in a fresh process for each rank. Returns the result of this host's first."""
    number = next(_launches)

    def run(identity: RankIdentity, parent: ParentPipe) -> T:
        device = torch.device(f"cuda:{identity.local_rank % num_gpus}" if num_gpus else "cpu")
        if not under_torchrun():
            os.environ.update({f"{name}_SOCKET_IFNAME": "lo" for name in ("GLOO", "NCCL", "MORI")})
            if "OMP_NUM_THREADS" not in os.environ:
                torch.set_num_threads(max(1, torch.get_num_threads() // num_ranks))
        return job(join(identity, device, options, parent.send, number))

    with TemporaryDirectory(prefix="ep-plugin-") as folder:
        store = f"file://{Path(folder, 'store')}"
        local = [RankIdentity(rank, num_ranks, rank, store) for rank in range(num_ranks)]
        identities = [torchrun_rank()] if under_torchrun() else local
        jobs = {f"rank {one.rank}": partial(run, one) for one in identities}
        return supervise(jobs, at_startup(options), show)[0]


def _count_gpus(_: ParentPipe) -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def at_startup(options: Options) -> SilenceLimit:
    return SilenceLimit(Timeouts.for_command(options).startup_s, "--startup-timeout")

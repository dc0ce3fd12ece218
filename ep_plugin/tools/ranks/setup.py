"""What a timed run is asked to build, and how it is to be timed."""

import os
from collections.abc import Callable
from typing import Literal, TypeVar

import msgspec
import torch

from ep_plugin.errors import InputError
from ep_plugin.options import Options
from ep_plugin.tools.ranks import launcher, streams
from ep_plugin.tools.ranks.supervisor import ShowProgress
from ep_plugin.tools.ranks.torchrun import under_torchrun
from ep_plugin.tools.ranks.world import CommWorld
from ep_plugin.tools.workloads.payload import check_fit
from ep_plugin.tools.workloads.sharding import Sharding
from ep_plugin.tools.workloads.workload import Workload

T = TypeVar("T")


class TimingMethod(msgspec.Struct, frozen=True):
    mode: Literal["auto", "eager", "graph"]  # set_up() settles auto
    warmup: int
    rounds: int


class BenchSetup(msgspec.Struct, frozen=True):
    workload: Workload
    ranks: int
    capacity: int
    method: TimingMethod
    options: Options
    num_gpus: int  # zero for the CPU
    streams: bool  # the ranks are streams of one process, and not processes
    sharding: Sharding | None = None  # of a TP server, for which one rank stands

    @property
    def shares(self) -> int:
        """Into which the experts are divided."""
        return self.sharding.shares if self.sharding else self.ranks

    @property
    def first_device(self) -> torch.device:
        return torch.device("cuda:0" if self.num_gpus else "cpu")

    def launch(self, job: Callable[[CommWorld], T], show: ShowProgress) -> T:
        processes = 1 if self.streams else self.ranks
        return launcher.launch(job, processes, self.num_gpus, self.options, show)

    def facts(self) -> dict[str, object]:
        """By the names of their options. All hosts must have the same."""
        workload = self.workload
        shape = msgspec.structs.asdict(workload.model)
        del shape["name"]  # a path, which may differ between hosts
        for name in ("dtype", "other_format", "variant", "unsupported"):
            del shape[name]  # the wire stands for them
        return {
            "--model": shape,
            "--routing": workload.identity(),
            "--seed": workload.seed,
            "--ranks": self.ranks,
            "--capacity": self.capacity,
        } | {f"--{name}": value for name, value in msgspec.structs.asdict(self.method).items()}


def set_up(
    options: Options,
    workload: Workload,
    ranks: int | None,
    capacity: int,
    device: str,
    method: TimingMethod,
) -> BenchSetup:
    """Fits what was asked to the GPUs of this host."""
    model = workload.model
    check_fit(model.hidden, capacity)
    num_gpus = launcher.count_gpus(device, options)
    if method.mode == "graph" and not num_gpus:
        raise InputError("--mode graph needs a GPU. On the CPU, use --mode eager.")
    if method.mode == "auto":
        method = msgspec.structs.replace(method, mode="graph" if num_gpus else "eager")
    ranks = ranks or launcher.default_ranks(model.num_experts, options, num_gpus)
    # Processes on one GPU would take turns, and wait milliseconds for each other.
    on_one_gpu = num_gpus == 1 < ranks and not under_torchrun()
    as_streams = on_one_gpu and streams.takes_peer(model, capacity, ranks, options)
    if as_streams:
        os.environ.update(streams.QUEUES)
    return BenchSetup(workload, ranks, capacity, method, options, num_gpus, as_streams)

"""One rank's view of a command's ranks: its device, its groups, and its pipe to the supervisor."""

import os
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import TypeVar, cast

import torch
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from ep_plugin.engines.vllm.wording import VLLM
from ep_plugin.errors import InputError, LoadError, RankLostError
from ep_plugin.health.timeouts import Timeouts
from ep_plugin.ops.device import describe
from ep_plugin.options import Options
from ep_plugin.ranks import Ranks
from ep_plugin.runtime.connect import Connection, Replan, connect
from ep_plugin.runtime.planning import Kernels
from ep_plugin.tools.preview import kernels_of
from ep_plugin.tools.ranks.supervisor import SilenceLimit, StatusUpdate
from ep_plugin.tools.ranks.torchrun import RankIdentity
from ep_plugin.tools.workloads.models import Model
from ep_plugin.transports.base import Deadline, Shape
from ep_plugin.transports.facts import Topology
from ep_plugin.transports.topology import find_topology

T = TypeVar("T")


@dataclass
class CommWorld:
    ranks: Ranks
    topology: Topology
    device: torch.device
    shares_gpus: bool
    options: Options
    send: Callable[[StatusUpdate | SilenceLimit], None]
    started: bool = False  # from then on the shorter deadline applies, as it does when serving

    @property
    def deadline(self) -> Deadline:
        return Deadline(self.options.timeout_s, self.ranks.startup_timeout_s, lambda: self.started)

    def kernels(self, model: Model, options: Options) -> Kernels:
        return kernels_of(model, options, describe(self.device))

    def connect(
        self, options: Options, model: Model, capacity: int, owners: Sequence[int], replan: Replan
    ) -> Connection:
        """A transport, set up as a server's load sets it up."""
        ranks, shape = self.ranks if self.ranks.size > 1 else None, shape_of(model, capacity)
        held = [expert for expert, owner in enumerate(owners) if owner == self.ranks.rank]
        fp8 = self.kernels(model, options).takes_fp8
        return connect(
            options, shape, self.device, ranks, held, self.deadline, fp8, replan, wording=VLLM
        )

    def show(self, text: str, done: int = 0, total: int | None = None) -> None:
        if self.ranks.rank == 0:
            self.send(StatusUpdate(text, done, total))

    def keep_alive(self) -> None:
        option = "--timeout" if self.started else "--startup-timeout"
        self.send(SilenceLimit(self.deadline.seconds, option))

    def share(self, value: T) -> list[T]:
        """Every rank's value, under the deadline that applies now."""
        self.keep_alive()
        if not self.started:
            return self.ranks.share(value)
        try:
            return replace(self.ranks, startup_timeout_s=self.options.timeout_s).share(value)
        except LoadError:
            raise RankLostError(
                f"rank {self.ranks.rank} lost another rank between two steps (--timeout "
                f"{self.options.timeout_s:g}). If the machine is only slow, raise that option."
            ) from None

    def from_rank_0(self, action: Callable[[], T]) -> T:
        """Rank 0 alone runs `action`. All get its result, or its complaint about the input."""
        outcome: T | InputError | None = None
        if self.ranks.rank == 0:
            try:
                outcome = action()
            except InputError as error:
                outcome = error
        outcome = self.share(outcome)[0]
        if isinstance(outcome, InputError):
            raise outcome
        return cast(T, outcome)


def shape_of(model: Model, capacity: int) -> Shape:
    return Shape(model.hidden, model.topk, model.num_experts, capacity, getattr(torch, model.dtype))


def join(
    identity: RankIdentity,
    device: torch.device,
    options: Options,
    send: Callable[[StatusUpdate | SilenceLimit], None],
    launch: int,
) -> CommWorld:
    startup_s = Timeouts.for_command(options).startup_s
    timeout = timedelta(seconds=max(startup_s, options.timeout_s))
    try:
        store, *_ = next(
            rendezvous(identity.rendezvous, identity.rank, identity.size, timeout=timeout)
        )
        store.set_timeout(timeout)
        # torchrun's store outlives a launch, and still has the addresses of its ranks.
        store = dist.PrefixStore(f"launch-{launch}", store)  # type: ignore[attr-defined]
        dist.init_process_group(
            "gloo", timeout=timeout, world_size=identity.size, rank=identity.rank, store=store
        )
    except RuntimeError as error:
        raise LoadError(
            f"rank {identity.rank} did not meet the others ({str(error).splitlines()[0]}). Between "
            "hosts, set GLOO_SOCKET_IFNAME to an interface on which they reach each other."
        ) from error
    group = dist.group.WORLD
    assert group is not None
    ranks = Ranks(group, group, startup_s)
    ranks.agree({"--device": device.type})
    if device.type != "cuda":
        return CommWorld(ranks, find_topology(ranks, device), device, False, options, send)
    torch.cuda.set_device(device)
    topology = find_topology(ranks, device)
    machines = ranks.share(socket.gethostname())  # two agents of torchrun may be on one
    shares_gpus = len(set(zip(machines, topology.gpus, strict=True))) < ranks.size
    if shares_gpus:
        _let_nccl_share(ranks.rank, len(set(machines)))
    # Without a device_id, NCCL sets nothing up before its first collective.
    ranks = replace(ranks, device_group=dist.new_group(backend="nccl", timeout=timeout))
    return CommWorld(ranks, topology, device, shares_gpus, options, send)


def _let_nccl_share(rank: int, num_machines: int) -> None:
    """NCCL refuses two ranks on one GPU, unless they seem to be on different hosts."""
    os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_NET="Socket")
    os.environ.update(NCCL_IB_DISABLE="1", NCCL_RAS_ENABLE="0")
    if num_machines == 1:
        os.environ["NCCL_SOCKET_IFNAME"] = "lo"

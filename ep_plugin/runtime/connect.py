"""Sets up a transport at load, on all ranks together."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace

import msgspec
import torch

from ep_plugin.errors import LoadError
from ep_plugin.ops.device import Device, describe
from ep_plugin.options import Options
from ep_plugin.ranks import Ranks
from ep_plugin.runtime.planning import Layer, LoadPlan, Site, plan
from ep_plugin.runtime.planning.mori import ARCHITECTURES
from ep_plugin.runtime.profiles.selection import (
    naming_profile,
    select_profile,
    warn_of_other_environment,
)
from ep_plugin.transports.base import Deadline, Shape, Transport
from ep_plugin.transports.collective import CollectiveTransport
from ep_plugin.transports.local import LocalTransport
from ep_plugin.transports.mori import connect_mori, why_no_mori
from ep_plugin.transports.peer.mapping import MappingError, connect_peers
from ep_plugin.transports.topology import Topology
from ep_plugin.tuning import FAMILIES, Plan, Profile, Tier
from ep_plugin.version import installed_version

logger = logging.getLogger(__name__)

Replan = Callable[[tuple[Plan, ...]], tuple[Plan, ...]]


@dataclass(frozen=True)
class Connection:
    transport: Transport
    reason: str
    tiers: tuple[Tier, ...]
    profile: Profile | None = None  # the selected one, matched or not

    def __str__(self) -> str:
        transport = self.transport
        words = [f"transport={transport.name} ({self.reason})"]
        if not isinstance(transport, LocalTransport):
            words.append(f"wire={transport.shape.wire}")
        return " ".join([*words, *map(str, transport.plans)])


def connect(
    options: Options,
    shape: Shape,
    device: torch.device,
    ranks: Ranks | None,
    local_experts: list[int],
    deadline: Deadline,
    fp8_experts: bool = False,
    replan: Replan = tuple,
    invariant: bool = False,
) -> Connection:
    """`ranks` is None where nothing is dispatched. `local_experts` are this rank's global ids, and
    `fp8_experts` says that they quantize their input to FP8. The tuner's `replan` may change the
    plans that the load resolved. With `invariant`, a token's sum may not depend on its rank."""
    gpu = describe(device)
    if ranks is None:
        profile = select_profile(options, None)
        layer = layer_of(shape, fp8_experts, [0] * len(local_experts))
        planned = plan(layer, options, Site([gpu]), profile)
        warn_of_other_environment(profile, None)
        return Connection(LocalTransport(shape), planned.reason, planned.tiers, profile)

    ranks.agree({"ep-plugin's version": installed_version(), "torch's version": torch.__version__})
    ranks.agree(asdict(shape) | {"FP8 experts": fp8_experts} | _shared_options(options))
    profile = select_profile(options, ranks)
    warn_of_other_environment(profile, ranks)
    topology = Topology.of(ranks, device)
    owners = _owners(ranks.share(local_experts), shape.num_experts)
    layer = layer_of(shape, fp8_experts, owners)
    site = _survey(options, ranks, gpu, topology, invariant)
    planned = plan(layer, options, site, profile)
    shape = on_the_wire(shape, planned, gpu)
    ranks.agree({"FP8 encoding": shape.fp8})

    if planned.transport != "collective":
        plans = replan(planned.launches)
        _agree_on_plans(ranks, plans)
        if planned.transport == "mori":
            with naming_profile(options, plans):
                transport = connect_mori(shape, ranks, topology, owners, plans, device)
            _agree_on_plans(ranks, transport.plans)  # MORI has a lookup and variables of its own
            return Connection(transport, planned.reason, planned.tiers, profile)
        try:
            sharing = topology.ranks_per_gpu
            with naming_profile(options, plans):
                transport = connect_peers(shape, ranks, owners, plans, deadline, device, sharing)
            return Connection(transport, planned.reason, planned.tiers, profile)
        except MappingError as error:
            if options.transport == "peer":
                raise LoadError(f'{error.args[0]} Or set "transport": "collective".') from None
            logger.warning("%s All ranks fall back to collective, which is slower.", error)
            site = replace(site, no_peer="the ranks could not map each other's memory")
            planned = plan(layer, msgspec.structs.replace(options, geometry=None), site, profile)
    transport = CollectiveTransport(shape, ranks.device_group, deadline, device)
    return Connection(transport, planned.reason, planned.tiers, profile)


def layer_of(shape: Shape, fp8_experts: bool, owners: Sequence[int]) -> Layer:
    dtype = str(shape.dtype).removeprefix("torch.")
    sizes = (shape.hidden, shape.topk, shape.num_experts, shape.capacity)
    return Layer(*sizes, dtype, fp8_experts, owners)


def on_the_wire(shape: Shape, planned: LoadPlan, gpu: Device) -> Shape:
    return replace(shape, fp8=gpu.fp8 if planned.wire == "fp8" else None)


def _survey(
    options: Options, ranks: Ranks, gpu: Device, topology: Topology, invariant: bool
) -> Site:
    """It is the same on all ranks, and so is the plan."""
    may_take_mori = options.transport in ("auto", "mori") and topology.num_hosts > 1
    asks = may_take_mori and gpu.arch in ARCHITECTURES and not invariant
    lack = why_no_mori(options.allow_untested) if asks else None
    gpus, lacks = zip(*ranks.share((gpu, lack)), strict=True)
    no_mori = next(filter(None, lacks), None)
    return Site(gpus, topology, no_mori=no_mori, batch_invariant=invariant, hip=torch.version.hip)


def _shared_options(options: Options) -> dict[str, object]:
    fields = msgspec.structs.asdict(options)
    del fields["metrics"], fields["profile"]  # hosts may keep one profile in different places
    return {f'option "{name}"': value for name, value in fields.items()}


def _agree_on_plans(ranks: Ranks, plans: Sequence[Plan]) -> None:
    by_family = {f: [p.resolved.settings for p in plans if p.family == f] for f in FAMILIES}
    ranks.agree({f"the launch settings of {family}": s for family, s in by_family.items()})


def _owners(placement: list[list[int]], num_experts: int) -> list[int]:
    held = sorted((expert, rank) for rank, experts in enumerate(placement) for expert in experts)
    if [expert for expert, _ in held] != list(range(num_experts)):
        raise LoadError(f"each of the {num_experts} experts must be on one rank, not {placement}.")
    return [rank for _, rank in held]

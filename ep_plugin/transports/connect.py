"""Sets up a transport at load, on all ranks together."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace

import msgspec
import torch

from ep_plugin.errors import LoadError
from ep_plugin.ops.device import Device, describe
from ep_plugin.options import Options
from ep_plugin.transports.base import Deadline, Shape, Transport
from ep_plugin.transports.choice import check_geometry_is_used, choose_transport, choose_wire
from ep_plugin.transports.collective import CollectiveTransport
from ep_plugin.transports.local import LocalTransport
from ep_plugin.transports.mapping import MappingError, connect_peers
from ep_plugin.transports.mori import connect_mori, why_no_mori
from ep_plugin.transports.ranks import Ranks
from ep_plugin.transports.selection import (
    naming_profile,
    select_profile,
    warn_of_other_environment,
)
from ep_plugin.transports.topology import Topology
from ep_plugin.tuning import Key, Plan, Profile, family_capacities, resolve_plans
from ep_plugin.tuning.gpus import canonical_gpu
from ep_plugin.tuning.matching import require_matches
from ep_plugin.version import installed_version

logger = logging.getLogger(__name__)

_NOT_INVARIANT = "MORI's order of summing is not batch-invariant"

Replan = Callable[[tuple[Plan, ...]], tuple[Plan, ...]]


@dataclass(frozen=True)
class Connection:
    transport: Transport
    reason: str
    keys: tuple[Key, ...]  # what a profile must match, for each family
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
        name, reason = choose_transport(options.transport, shape, None, None)
        check_geometry_is_used(options.geometry, name, reason)
        alone = Topology(("here",), (None,))
        keys = make_keys(options, name, shape, gpu, alone, [0] * len(local_experts))
        profile = select_profile(options, None)
        require_matches(options, keys, profile)
        warn_of_other_environment(profile, None)
        return Connection(LocalTransport(shape), reason, keys, profile)

    ranks.agree({"ep-plugin's version": installed_version(), "torch's version": torch.__version__})
    ranks.agree(asdict(shape) | {"FP8 experts": fp8_experts} | _shared_options(options))
    profile = select_profile(options, ranks)
    warn_of_other_environment(profile, ranks)
    shape = choose_wire(options.wire, shape, gpu, fp8_experts)
    ranks.agree({"FP8 encoding": shape.fp8})
    # Ranks on unlike GPUs must all miss a profile, or some would check tiles that others lack.
    names = {canonical_gpu(name): name for name in ranks.share(gpu.name)}
    gpu = replace(gpu, name=" and ".join(names.values()))
    topology = Topology.of(ranks, device)
    owners = _owners(ranks.share(local_experts), shape.num_experts)

    no_mori = None
    if options.transport == "mori" or (options.transport == "auto" and topology.num_hosts > 1):
        obstacle = _NOT_INVARIANT if invariant else None
        obstacle = obstacle or why_no_mori(shape, topology, owners, device, options.allow_untested)
        no_mori = next(filter(None, ranks.share(obstacle)), None)
    name, reason = choose_transport(options.transport, shape, topology, no_mori)
    check_geometry_is_used(options.geometry, name, reason)

    if name != "collective":
        keys = make_keys(options, name, shape, gpu, topology, owners)
        require_matches(options, keys, profile)
        plans = replan(resolve_plans(options, keys, profile, gpu.compute_units))
        _agree_on_plans(ranks, plans)
        if name == "mori":
            with naming_profile(options, plans):
                transport = connect_mori(shape, ranks, topology, owners, plans, device)
            _agree_on_plans(ranks, transport.plans)  # MORI has a lookup and variables of its own
            return Connection(transport, reason, keys, profile)
        try:
            sharing = topology.ranks_per_gpu
            with naming_profile(options, plans):
                transport = connect_peers(shape, ranks, owners, plans, deadline, device, sharing)
            return Connection(transport, reason, keys, profile)
        except MappingError as error:
            if options.transport == "peer":
                raise LoadError(f'{error.args[0]} Or set "transport": "collective".') from None
            logger.warning("%s All ranks fall back to collective, which is slower.", error)
            reason = "the ranks could not map each other's memory"
    keys = make_keys(options, "collective", shape, gpu, topology, owners)
    require_matches(options, keys, profile)
    return Connection(
        CollectiveTransport(shape, ranks.device_group, deadline, device), reason, keys, profile
    )


def make_keys(
    options: Options,
    transport: str,
    shape: Shape,
    gpu: Device,
    topology: Topology,
    owners: Sequence[int],
) -> tuple[Key, ...]:
    """Each family has its own capacity."""
    return tuple(
        Key(
            gpu=gpu.name,
            transport=transport,
            ranks=topology.size,
            gpus_per_node=topology.gpus_per_node,
            hidden=shape.hidden,
            topk=shape.topk,
            experts_per_rank=max(map(owners.count, range(topology.size))),
            wire=shape.wire,
            family=family,
            capacity=capacity,
            ranks_per_gpu=topology.ranks_per_gpu,
        )
        for family, capacity in family_capacities(options, shape.capacity).items()
    )


def make_plans(options: Options, keys: Sequence[Key], gpu: Device) -> tuple[Plan, ...]:
    """What connect() resolves, for ranks that are in one process."""
    profile = select_profile(options, None)
    require_matches(options, keys, profile)
    return resolve_plans(options, keys, profile, gpu.compute_units)


def _shared_options(options: Options) -> dict[str, object]:
    fields = msgspec.structs.asdict(options)
    del fields["metrics"], fields["profile"]  # hosts may keep one profile in different places
    return {f'option "{name}"': value for name, value in fields.items()}


def _agree_on_plans(ranks: Ranks, plans: Sequence[Plan]) -> None:
    ranks.agree({f"the launch settings of {p.family}": p.resolved.settings for p in plans})


def _owners(placement: list[list[int]], num_experts: int) -> list[int]:
    held = sorted((expert, rank) for rank, experts in enumerate(placement) for expert in experts)
    if [expert for expert, _ in held] != list(range(num_experts)):
        raise LoadError(f"each of the {num_experts} experts must be on one rank, not {placement}.")
    return [rank for _, rank in held]

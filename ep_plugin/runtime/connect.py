"""Sets up a transport at load, on all ranks together."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pkgutil import resolve_name

import msgspec
import torch

from ep_plugin.abi import FAMILIES
from ep_plugin.errors import LoadError
from ep_plugin.ops.device import Device, describe
from ep_plugin.ops.wire import encoding_of
from ep_plugin.options import Options
from ep_plugin.ranks import Ranks
from ep_plugin.runtime.planning import LoadPlan, choose_transport, plan
from ep_plugin.runtime.profiles.files import profile_path
from ep_plugin.runtime.profiles.selection import select_profile, warn_of_other_environment
from ep_plugin.transports.base import ConnectArgs, Deadline, Shape, Transport
from ep_plugin.transports.facts import Layer, Site
from ep_plugin.transports.local import LocalTransport
from ep_plugin.transports.registry import COLLECTIVE, candidates, find_transport
from ep_plugin.transports.spec import MappingError
from ep_plugin.transports.topology import find_topology
from ep_plugin.tuning import LaunchPlan, Profile, Tier
from ep_plugin.version import installed_version
from ep_plugin.wording import NEUTRAL, Wording

logger = logging.getLogger(__name__)

Replan = Callable[[tuple[LaunchPlan, ...]], tuple[LaunchPlan, ...]]


@dataclass(frozen=True)
class Connection:
    transport: Transport
    reason: str
    tiers: tuple[Tier, ...]
    profile: Profile | None = None  # the selected one, matched or not

    @property
    def profile_name(self) -> str:
        return self.profile.name if self.profile else ""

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
    wording: Wording = NEUTRAL,
) -> Connection:
    """`ranks` is None where nothing is dispatched. `local_experts` are this rank's global ids, and
    `fp8_experts` says that they quantize their input to FP8. The tuner's `replan` may change the
    plans that the load resolved. With `invariant`, a token's sum may not depend on its rank."""
    gpu = describe(device)
    if ranks is None:
        profile = select_profile(options, None)
        layer = layer_of(shape, fp8_experts, [0] * len(local_experts))
        planned = plan(layer, options, Site([gpu], wording=wording), profile)
        warn_of_other_environment(profile, None)
        return Connection(LocalTransport(shape), planned.reason, planned.tiers, profile)

    agree_on_options(ranks, options, asdict(shape) | {"FP8 experts": fp8_experts})
    profile = select_profile(options, ranks)
    warn_of_other_environment(profile, ranks)
    topology = find_topology(ranks, device)
    owners = _owners(ranks.share(local_experts), shape.num_experts)
    layer = layer_of(shape, fp8_experts, owners)
    site = _survey(options, ranks, Site([gpu], topology, {}, invariant, torch.version.hip, wording))
    planned = plan(layer, options, site, profile)

    while True:
        shape = on_the_wire(shape, planned, gpu)  # the profile may give each transport another
        ranks.agree({"FP8 encoding": shape.encoding})
        plans = planned.launches and replan(planned.launches)
        args = ConnectArgs(shape, ranks, site, owners, plans, deadline, device)
        try:
            transport = _build(planned.transport, options, args)
            return Connection(transport, planned.reason, planned.tiers, profile)
        except MappingError as error:
            if options.transport != "auto":
                fix = f'Or set "transport": "{COLLECTIVE.name}".'
                raise LoadError(f"{error.args[0]} {fix}") from None
            failed = {planned.transport: "the ranks could not map each other's memory"}
            site = replace(site, obstacles={**site.obstacles, **failed})
            other, _ = choose_transport("auto", layer, planned.wire, site)
            logger.warning("%s All ranks fall back to %s, which is slower.", error, other.name)
            planned = plan(layer, msgspec.structs.replace(options, geometry=None), site, profile)


def _build(name: str, options: Options, args: ConnectArgs) -> Transport:
    build = resolve_name(str(find_transport(name).connect))
    _agree_on_plans(args.ranks, args.plans)
    try:
        transport: Transport = build(args)
    except LoadError as error:
        # A transport knows the device's limits, but not the file that went past them.
        fields = [f"`{plan.resolved.field}`" for plan in args.plans if plan.resolved.field]
        if isinstance(error, MappingError) or options.profile is None or not fields:
            raise
        raise LoadError(
            f"{error.args[0]} This load has launch settings from profile "
            f"{profile_path(options.profile)}: {' and '.join(fields)}."
        ) from None
    _agree_on_plans(args.ranks, transport.plans)  # it may have a lookup and variables of its own
    transport.wording = args.site.wording
    return transport


def layer_of(shape: Shape, fp8_experts: bool, owners: Sequence[int]) -> Layer:
    dtype = str(shape.dtype).removeprefix("torch.")
    sizes = (shape.hidden, shape.topk, shape.num_experts, shape.capacity)
    return Layer(*sizes, dtype, fp8_experts, owners)


def on_the_wire(shape: Shape, planned: LoadPlan, gpu: Device) -> Shape:
    return replace(shape, encoding=encoding_of(planned.wire, gpu.fp8))


def _survey(options: Options, ranks: Ranks, own: Site) -> Site:
    """From what each rank finds on its host. It is the same on all ranks, and so is the plan."""
    lacks = {s.name: s.probe(options, own) for s in candidates(options.transport, own.topology)}
    gpus, found = zip(*ranks.share((own.gpus[0], lacks)), strict=True)
    obstacles = {name: lack for theirs in reversed(found) for name, lack in theirs.items() if lack}
    return replace(own, gpus=gpus, obstacles=obstacles)


def agree_on_options(ranks: Ranks, options: Options, facts: Mapping[str, object]) -> None:
    ranks.agree({"ep-plugin's version": installed_version(), "torch's version": torch.__version__})
    fields = msgspec.structs.asdict(options)
    del fields["metrics"], fields["profile"]  # hosts may keep one profile in different places
    ranks.agree({**facts, **{f'option "{name}"': value for name, value in fields.items()}})


def _agree_on_plans(ranks: Ranks, plans: Sequence[LaunchPlan]) -> None:
    by_family = {f: [p.resolved.settings for p in plans if p.family == f] for f in FAMILIES}
    ranks.agree({f"the launch settings of {family}": s for family, s in by_family.items()})


def _owners(placement: list[list[int]], num_experts: int) -> list[int]:
    held = sorted((expert, rank) for rank, experts in enumerate(placement) for expert in experts)
    if [expert for expert, _ in held] != list(range(num_experts)):
        raise LoadError(f"each of the {num_experts} experts must be on one rank, not {placement}.")
    return [rank for _, rank in held]

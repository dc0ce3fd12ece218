"""The plan of one load."""

from dataclasses import dataclass

from msgspec.structs import replace

from ep_plugin.options import Options
from ep_plugin.runtime.planning.facts import Layer, Site, Topology
from ep_plugin.runtime.planning.transport import (
    check_geometry_is_used,
    choose_transport,
    choose_wire,
)
from ep_plugin.tuning import Key, Plan, Profile, Tier, make_tiers, resolve_plans
from ep_plugin.tuning.gpus import canonical_gpu
from ep_plugin.tuning.matching import match, require_matches

_ALONE = Topology(("here",), (None,))


@dataclass(frozen=True)
class LoadPlan:
    transport: str
    reason: str
    wire: str
    tiers: tuple[Tier, ...]
    launches: tuple[Plan, ...]  # for each tier, where the transport has launch settings


def plan(layer: Layer, options: Options, site: Site, profile: Profile | None = None) -> LoadPlan:
    """A pure function. It raises LoadError for what a load refuses before it builds anything."""
    wire = choose_wire(options.wire, layer, site)
    transport, reason = choose_transport(options.transport, layer, wire, site)
    check_geometry_is_used(options.geometry, transport, reason)

    topology = site.topology or _ALONE
    key = Key(
        gpu="",
        transport=transport,
        ranks=topology.size,
        gpus_per_node=topology.gpus_per_node,
        hidden=layer.hidden,
        topk=layer.topk,
        experts_per_rank=layer.experts_per_rank(topology.size),
        wire=wire,
        family="ll",
        capacity=layer.capacity,
        ranks_per_gpu=topology.ranks_per_gpu,
    )
    keys = [replace(key, gpu=name) for name in _gpu_names(site)]
    tiers = make_tiers(options, min(keys, key=lambda key: _remoteness(key, profile)), profile)
    require_matches(options, [tier.key for tier in tiers], profile)
    launches: tuple[Plan, ...] = ()
    if transport in ("peer", "mori"):
        launches = resolve_plans(options, tiers, profile, site.compute_units)
    return LoadPlan(transport, reason, wire, tiers, launches)


def _gpu_names(site: Site) -> list[str]:
    """Those that all ranks' GPUs answer to. On unlike GPUs there is only one that no profile has:
    a rank that checked tiles alone would wait for ever."""
    each = [set(map(canonical_gpu, gpu.names)) for gpu in site.gpus]
    shared = [n for n in site.gpus[0].names if all(canonical_gpu(n) in names for names in each)]
    return shared or [" and ".join(dict.fromkeys(gpu.names[0] for gpu in site.gpus))]


def _remoteness(key: Key, profile: Profile | None) -> int:
    return len(set(match(key, profile).differing) - {"family", "capacity"})

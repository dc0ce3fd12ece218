"""What a load gets, and why. The load and the tools decide here, with no torch and no device."""

from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from ep_plugin.abi import FP8_UNIT, MXFP4_BLOCK
from ep_plugin.errors import LoadError
from ep_plugin.experts.backends import Batch, Problem, why_no_tiles
from ep_plugin.experts.backends.wgmma import WGMMA
from ep_plugin.formats import WeightFormat, find
from ep_plugin.options import Geometry, Options, plain_wire
from ep_plugin.transports.facts import ALONE, Layer, Site
from ep_plugin.transports.peer.spec import PEER, why_no_overlap
from ep_plugin.transports.registry import LOCAL, candidates, find_transport, only_for
from ep_plugin.transports.spec import TransportSpec
from ep_plugin.tuning import Key, LaunchPlan, Profile, Tier, make_tiers, resolve_plans
from ep_plugin.tuning.gpus import Gpu, canonical_gpu
from ep_plugin.tuning.matching import match, required
from ep_plugin.wording import Wording

# Formats of which `auto` trusts only some variants, as --format names them: those that were faster
# than vLLM's kernels, and at no batch size 3% slower, on Hopper and with BF16 activations.
_FASTER_VARIANTS = {"fp8_channel": ("fp8_channel",), "int4": ("int4",), "nvfp4": ("nvfp4",)}
GPTQ = "gptq"  # a variant of its own, whatever its groups


class ExpertSpec(NamedTuple):
    format: str  # as a profile names it
    hidden: int
    intermediate: int
    dtype: str  # of the activations
    lacking: str | None = None  # what they need, and the plugin's kernels lack
    variant: str | None = None  # of the format, as --format names it, or GPTQ

    @property
    def formats(self) -> list[WeightFormat]:
        return [find(name) for name in self.format.split("+")]

    @property
    def multiplies_fp8(self) -> bool:
        return all(format.activations == "fp8" for format in self.formats)

    def problem(self, gpu: Gpu) -> Problem:
        formats = tuple(self.format.split("+"))
        return Problem(gpu, formats, self.hidden, self.intermediate, self.dtype)


class Kernels(NamedTuple):
    owner: str  # "plugin" or "engine"
    reason: str
    takes_fp8: bool  # the FP8 wire's tokens, as they are
    no_tiles: str | None  # why a profile's tiles change nothing
    measured: bool = False  # a trial at load decides, and `owner` has them if that cannot run

    @property
    def chosen(self) -> str:
        """As the tools show the owner."""
        return "measured" if self.measured else self.owner


def why_gpu_is_unmeasured(on_rocm: bool, sm: int) -> str | None:
    """On such a GPU the plugin has only its portable kernels."""
    if on_rocm or sm not in (0, 90):
        name = "ROCm" if on_rocm else "Blackwell" if sm >= 100 else f"sm_{sm}"
        return f"the plugin's are not measured on {name}"
    return None


def why_passed_over(spec: ExpertSpec, gpu: Gpu) -> str | None:
    """Why `auto` leaves a layer to the engine without a trial, although our kernels could run."""
    if spec.variant == GPTQ:  # only the load shows them, and that is too late to change kernels
        return "a GPTQ file may have expert biases, which the plugin's lack"
    return why_unmeasured(spec, gpu) if gpu.arch == "cpu" else None


def why_unmeasured(spec: ExpertSpec, gpu: Gpu) -> str | None:
    """Why our own measurements do not speak for this layer, so that `auto` needs a trial."""
    if reason := why_gpu_is_unmeasured(gpu.is_amd, gpu.sm):
        return reason
    if gpu.sm == 90 and not gpu.runs_hopper:
        return "the plugin's are not measured without the Hopper kernels"
    if (faster := _FASTER_VARIANTS.get(spec.format)) is not None:
        variant = spec.variant or spec.format
        if not (gpu.sm == 90 and spec.dtype == "bfloat16" and variant in faster):
            where = f"with {spec.dtype} on {gpu.arch}"
            return f"the plugin's {variant} has not been measured to be faster {where}"
    if gpu.sm != 90:
        return None
    problem = spec.problem(gpu)
    reason = "it has no code for this format"
    if WGMMA.formats.issuperset(problem.formats):
        reason = WGMMA.why_not(problem, Batch(1, 1, 1))
    return f"the Hopper kernel does not take this layer, as {reason}" if reason else None


def plugin_kernels(spec: ExpertSpec, gpu: Gpu, reason: str) -> Kernels:
    """What the plugin's back ends make of these experts."""
    try:
        return Kernels("plugin", reason, spec.multiplies_fp8, why_no_tiles(spec.problem(gpu)))
    except ValueError as error:
        raise LoadError(str(error)) from None


@dataclass(frozen=True)
class LoadPlan:
    transport: str
    reason: str
    wire: str
    tiers: tuple[Tier, ...]
    launches: tuple[LaunchPlan, ...]  # for each tier, where the transport has launch settings


def plan(layer: Layer, options: Options, site: Site, profile: Profile | None = None) -> LoadPlan:
    """A pure function. It raises LoadError for what a load refuses before it builds anything."""
    wire, plain = _choose_wire(options.wire, layer, site), plain_wire(layer.dtype)
    planned = _plan_tiers(layer, wire, options, site, profile)
    if profile and options.wire == "auto" and wire != plain:
        # FP8 experts take either wire, and the profile may be from kernels that took only this.
        with suppress(LoadError):
            other = _plan_tiers(layer, plain, options, site, profile)
            planned = max(planned, other, key=lambda each: _coverage(each.tiers, profile))
    for tier in planned.tiers:
        found = match(tier.key, profile)
        if options.require_profile and found.entry is None:
            raise required(options, tier.key, found.reason)
    units = min(gpu.compute_units for gpu in site.gpus)
    rules, tiers = find_transport(planned.transport).launches, planned.tiers
    launches = resolve_plans(options, tiers, profile, units, rules.default) if rules else ()
    return LoadPlan(planned.transport, planned.reason, planned.wire, tiers, launches)


def _plan_tiers(
    layer: Layer, wire: str, options: Options, site: Site, profile: Profile | None
) -> LoadPlan:
    """All but the launches."""
    spec, reason = choose_transport(options.transport, layer, wire, site)
    _check_geometry_is_used(options.geometry or Geometry(), spec, reason)
    if options.overlap:
        _check_overlap(layer, spec, reason, site)

    topology = site.topology
    key = Key(
        gpu="",
        transport=spec.name,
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
    nearest = min(keys, key=lambda key: _remoteness(key, profile))
    tiers = make_tiers(options, nearest, profile, spec.buffers_per_tier)
    return LoadPlan(spec.name, reason, wire, tiers, ())


def _coverage(tiers: tuple[Tier, ...], profile: Profile | None) -> tuple[bool, bool]:
    hits = [match(tier.key, profile).entry is not None for tier in tiers]
    return all(hits), any(hits)


def check_kept(options: Options, reason: str, dispatches: bool, wording: Wording) -> None:
    """For a layer that stays on the engine's path. What an option insists on is never dropped."""
    insisted = {
        '"experts": "plugin"': options.experts == "plugin",
        f'"transport": "{options.transport}"': dispatches and options.transport != "auto",
        f'"wire": "{options.wire}"': dispatches and options.wire != "auto",
        '"overlap"': options.overlap,
        '"geometry"': dispatches and options.geometry not in (None, Geometry()),
        '"require_profile"': dispatches and options.require_profile,
    }
    if names := [name for name, is_set in insisted.items() if is_set]:
        raise LoadError(
            f"{' and '.join(names)} cannot take effect, as the MoE layers stay on "
            f"{wording.engine}'s own path ({reason}). Leave that out of the plugin's options."
        )


def _check_overlap(layer: Layer, spec: TransportSpec, reason: str, site: Site) -> None:
    problem = why_no_overlap(site.topology.size, layer.topk, layer.dtype)
    if spec is not PEER:
        problem = f"overlap needs the transport peer, and this load has {spec.name} ({reason})"
    elif site.batch_invariant:
        problem = "overlap sums large steps in another order, which is not batch-invariant"
    if problem:
        raise LoadError(f'{problem}. Leave "overlap" out.')


def _choose_wire(wanted: str, layer: Layer, site: Site) -> str:
    """`auto` takes FP8 only where the experts would quantize to it anyway, and never FP4."""
    if site.topology == ALONE:
        return plain_wire(layer.dtype)
    if wanted == "bf16" and layer.dtype != "bfloat16":
        raise LoadError(
            f'"wire": "bf16" would round this model\'s {layer.dtype} activations. '
            f'Use "auto", or {site.wording.bfloat16}.'
        )
    unit = {"fp8": FP8_UNIT, "fp4": MXFP4_BLOCK}.get(wanted)
    if unit and layer.hidden % unit:
        raise LoadError(
            f'"wire": "{wanted}" needs a hidden size that is a multiple of {unit}, not '
            f'{layer.hidden}. Use "auto".'
        )
    lossless = wanted == "auto" and layer.takes_fp8 and layer.hidden % FP8_UNIT == 0
    return wanted if unit else "fp8" if lossless else plain_wire(layer.dtype)


def choose_transport(wanted: str, layer: Layer, wire: str, site: Site) -> tuple[TransportSpec, str]:
    """With the reason, which for `auto` is what stands in the way of those that it prefers."""
    if site.topology == ALONE:
        if wanted != "auto" and find_transport(wanted).connect:
            raise LoadError(
                f'"transport": "{wanted}" has nothing to carry: tokens are dispatched only with '
                f"{site.wording.dispatching}. Leave the option out."
            )
        return LOCAL, "nothing is dispatched"
    if wanted != "auto" and not find_transport(wanted).connect:
        raise LoadError(
            f'"transport": "{wanted}" cannot reach the experts of the other '
            f"{site.topology.size - 1} rank(s). Leave the option out."
        )

    obstacles: list[str] = []
    for spec in candidates(wanted, site.topology):
        if obstacle := spec.why_not(layer, wire, site) or site.obstacles.get(spec.name):
            obstacles.append(obstacle)
        elif wanted == "auto":
            return spec, ", and ".join(obstacles) or spec.why_first(site.topology)
        else:
            return spec, "requested"
    raise LoadError(f'"transport": "{wanted}" cannot be used: {obstacles[-1]}. Use "auto".')


def _check_geometry_is_used(geometry: Geometry, spec: TransportSpec, reason: str) -> None:
    if geometry != Geometry() and not spec.launches:
        unused = f'"geometry" is {only_for(lambda other: other.launches)}'
    elif geometry.needs_rdma and not spec.has_rdma:
        unused = f'"num_qp" and "rdma_blocks" are {only_for(lambda other: other.has_rdma)}'
    else:
        return
    raise LoadError(f"{unused}, and this load uses {spec.name} ({reason}). Leave that out.")


def _gpu_names(site: Site) -> list[str]:
    """Those that all ranks' GPUs answer to. On unlike GPUs there is only one that no profile has:
    a rank that checked tiles alone would wait for ever."""
    each = [set(map(canonical_gpu, gpu.names)) for gpu in site.gpus]
    shared = [n for n in site.gpus[0].names if all(canonical_gpu(n) in names for names in each)]
    return shared or [" and ".join(dict.fromkeys(gpu.names[0] for gpu in site.gpus))]


def _remoteness(key: Key, profile: Profile | None) -> int:
    return len(set(match(key, profile).differing) - {"family", "capacity"})

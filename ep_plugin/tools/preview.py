"""The plan of a load that has not happened, from a model and from what is known of its hosts."""

import os
import re
from dataclasses import replace
from typing import NamedTuple

from msgspec.structs import astuple

from ep_plugin.engines.vllm.prediction import (
    LayerParts,
    is_batch_invariant,
    predict_kernels,
    predict_parts,
)
from ep_plugin.engines.vllm.wording import VLLM
from ep_plugin.errors import InputError
from ep_plugin.options import Options
from ep_plugin.runtime.planning import Kernels, LoadPlan, check_kept, plan
from ep_plugin.text import printable
from ep_plugin.tools.workloads.models import Model
from ep_plugin.transports.facts import ALONE, Layer, Site, Topology
from ep_plugin.transports.registry import find_transport
from ep_plugin.transports.spec import LaunchRules
from ep_plugin.tuning import Bucket, LaunchPlan, Profile, plan_for
from ep_plugin.tuning.gpus import INSTINCT, Gpu, is_nameless, known_card
from ep_plugin.tuning.plans import show_launch
from ep_plugin.tuning.profile_use import ExpertKey, ProfileUse, choose

ASSUMED_COMPUTE_UNITS = 80
USUAL_GPUS_PER_NODE = 8

_ARCH = re.compile(r"gfx[0-9a-f]+|sm_\d{2,3}")


class Preview(NamedTuple):
    parts: LayerParts
    plan: LoadPlan  # which names the engine's transport, if that carries the tokens
    uses: tuple[ProfileUse, ...]  # of the profile, in each tier

    @property
    def path(self) -> str:
        return "engine" if self.parts.is_kept else "plugin"

    def __str__(self) -> str:
        planned, kernels = self.plan, self.parts.kernels
        path = " path=vLLM" + " if vLLM's win" * kernels.measured if self.parts.is_kept else ""
        return (
            f"transport={planned.transport} ({planned.reason}) wire={planned.wire} "
            f"experts={kernels.chosen} ({kernels.reason}){path}"
        )


def kernels_of(model: Model, options: Options, gpu: Gpu) -> Kernels:
    """For a server with this process's environment."""
    return predict_kernels(model.weights, options, gpu, os.environ)


def preview(
    model: Model,
    capacity: int,
    options: Options,
    site: Site,
    profile: Profile | None = None,
    shares: int = 1,
) -> Preview:
    """TP with EP divides the experts into `shares`, though nothing is dispatched."""
    is_old = 0 < site.gpus[0].sm < 80
    dtype = "float16" if is_old and model.dtype == "bfloat16" else model.dtype  # as vLLM
    layer = Layer(model.hidden, model.topk, model.num_experts, capacity, dtype)
    if shares > 1:
        layer = replace(layer, owners=(0,) * layer.experts_per_rank(shares))
    return preview_parts(predict_parts(layer, model.weights, options, site), options, site, profile)


def preview_parts(
    parts: LayerParts, options: Options, site: Site, profile: Profile | None
) -> Preview:
    """It raises what a load would."""
    site = replace(site, batch_invariant=is_batch_invariant(os.environ), wording=VLLM)
    site = site if parts.dispatches else replace(site, topology=ALONE)
    layer, weights, theirs = parts.layer, parts.weights, parts.engine_transport
    if parts.is_kept:
        check_kept(options, parts.kernels.reason, theirs is not None, VLLM)
    planned = plan(layer, options, site, profile)
    key = ExpertKey(layer.num_experts, weights.intermediate, weights.format)
    uses = choose(options, planned.tiers, planned.launches, profile, key, parts.kernels.no_tiles)
    if theirs:
        planned = replace(planned, transport=theirs[0], reason=f"vLLM's; {theirs[1]}")
    return Preview(parts, planned, uses)


def topology_of(gpu: Gpu, ranks: int, ranks_per_host: int, gpus_per_host: int) -> Topology:
    """The ranks fill one host after the other, and take its GPUs in turn."""
    if ranks == 1:
        return ALONE
    hosts = tuple(str(rank // ranks_per_host) for rank in range(ranks))
    gpus = (str(rank % ranks_per_host % gpus_per_host) for rank in range(ranks))
    return Topology(hosts, (None,) * ranks if gpu.arch == "cpu" else tuple(gpus))


def resolve_step(
    found: Preview, tokens: int, options: Options, gpu: Gpu
) -> tuple[Bucket, list[str]]:
    """The settings for a step of `tokens`, and notes. It refuses launches that a load would."""
    bucket, notes = Bucket(), []
    if not found.parts.dispatches:
        return bucket, []
    plans, spec = found.plan.launches, find_transport(found.plan.transport)
    if rules := spec.launches:
        _check_launches(plans, rules, gpu.compute_units)
        bucket = plan_for(plans, tokens).resolved.settings.bucket(tokens)
        values = (*astuple(bucket.dispatch), *astuple(bucket.combine), bucket.num_qp)
        if rules.library and None in values:
            notes = [f"what is not set is left to {rules.library}'s own table or default, at load"]
    if spec.needs and options.transport == "auto":
        notes.append(f"auto takes {spec.name} only if each host has {spec.needs}")
    return bucket, notes


def read_gpu(name: str, arch: str | None, units: int | None) -> tuple[Gpu, list[str]]:
    """As a load would describe it, and what had to be assumed for that."""
    if arch is not None and not _ARCH.fullmatch(arch):
        raise InputError(f"--arch {arch!r} is no architecture. Examples: gfx942, sm_90.")
    card, notes, shown = known_card(name), [], printable(name)
    if counted := re.search(r"\b([1-9]\d{0,3}) CUs$", name):
        units = units or int(counted[1])
    if units is None and is_nameless(name):
        raise InputError(
            f"--gpu {name!r} names no GPU. Name the card, as in --gpu MI308X, or give "
            "--compute-units and --arch."
        )
    if units is None and card is None:
        notes.append(f"assumed {ASSUMED_COMPUTE_UNITS} compute units for {shown} (--compute-units)")
    units = units or (card.compute_units if card else ASSUMED_COMPUTE_UNITS)

    named = _ARCH.search(name)
    arch = arch or (named[0] if named else card.arch if card else None)
    if arch is None:
        alike = [c.arch for c in INSTINCT if c.compute_units == units and is_nameless(name)]
        on_rocm = re.match(r"amd|radeon|instinct|mi\d", name.strip(), re.IGNORECASE)
        arch = alike[0] if alike else "gfx" if on_rocm else "unknown"
        notes.append(f"assumed {arch if alike else 'no known architecture'} (--arch)")
    return Gpu(name, arch, units), notes


def read_topology(
    gpu: Gpu, ranks: int, gpus_per_node: int | None, ranks_per_gpu: int | None, transport: str
) -> Topology:
    one_host = transport != "auto" and find_transport(transport).one_host
    if ranks_per_gpu and ranks_per_gpu > ranks:
        raise InputError(f"--ranks-per-gpu {ranks_per_gpu} is over --ranks {ranks}. Lower it.")
    gpus = -(-ranks // (ranks_per_gpu or 1))
    gpus_per_node = min(gpus, gpus_per_node or (gpus if one_host else USUAL_GPUS_PER_NODE))
    shares = one_host and ranks_per_gpu is None  # as far as the host's GPUs are too few
    per_host = ranks if shares else gpus_per_node * (ranks_per_gpu or 1)
    return topology_of(gpu, ranks, per_host, gpus_per_node)


def _check_launches(plans: tuple[LaunchPlan, ...], rules: LaunchRules, compute_units: int) -> None:
    """What is not set is checked only at load."""
    for tier in plans:
        for bucket in tier.resolved.settings.buckets:
            for launch in (bucket.dispatch, bucket.combine):
                if problem := rules.why_not(launch, compute_units):
                    raise InputError(
                        f"a load would refuse {show_launch(launch)} for family {tier.family} "
                        f"(source: {tier.resolved.source}): {problem}. Change that."
                    )

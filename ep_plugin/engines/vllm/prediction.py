"""Whose parts a vLLM server runs. This module imports neither torch nor vLLM."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from ep_plugin.errors import LoadError
from ep_plugin.formats import fp8_block, is_gguf
from ep_plugin.options import Options
from ep_plugin.runtime.planning import (
    ExpertSpec,
    Kernels,
    plugin_kernels,
    why_passed_over,
    why_unmeasured,
)
from ep_plugin.transports.facts import ALONE, Layer, Site
from ep_plugin.tuning.gpus import Gpu

GATHER = "allgather_reducescatter"


class LayerParts(NamedTuple):
    layer: Layer
    weights: ExpertSpec
    kernels: Kernels
    dispatches: bool  # over one of the plugin's transports
    engine_transport: tuple[str, str] | None  # its name and the reason, if that carries the tokens
    is_kept: bool  # on vLLM's own path


def asks_for_our_transport(options: Options) -> bool:
    named = options.transport != "auto" or options.wire != "auto"
    return named or options.profile is not None or options.geometry is not None


def why_hosts_gather(options: Options, nvidia_hosts: int, batch_invariant: bool) -> str | None:
    """Why vLLM's all-gather carries the tokens of a layer that has DP and EP."""
    if nvidia_hosts > 1 and not (asks_for_our_transport(options) or batch_invariant):
        return "the plugin has no faster transport between NVIDIA hosts"
    return None


def count_nvidia_hosts(site: Site) -> int:
    gpu = site.gpus[0]
    return 0 if gpu.is_amd or gpu.arch == "cpu" else site.topology.num_hosts


def predict_parts(layer: Layer, weights: ExpertSpec, options: Options, site: Site) -> LayerParts:
    """For a server with this process's environment, one rank or else DP with EP, and no other flag
    that bears on its layers. With a command, a dry run has the load's own code decide."""
    kernels = predict_kernels(weights, options, site.gpus[0], os.environ)
    layer = replace(layer, takes_fp8=kernels.takes_fp8)
    gathers = why_hosts_gather(options, count_nvidia_hosts(site), is_batch_invariant(os.environ))
    if gathers:
        layer = replace(layer, capacity=layer.capacity * site.topology.size)
    dispatches = site.topology != ALONE and not gathers
    if not dispatches:
        layer = replace(layer, owners=(0,) * layer.experts_per_rank(site.topology.size))
    is_kept = kernels.owner == "engine" and not dispatches
    theirs = (GATHER, gathers) if gathers else None
    return LayerParts(layer, weights, kernels, dispatches, theirs, is_kept)


def why_engine(
    options: Options,
    lacking: str | None,
    batch_invariant: bool = False,
    moe_backend: str = "auto",
) -> str | None:
    """Why a checkpoint other than a GGUF gets the engine's experts on any GPU."""
    if options.experts != "auto":
        return "requested" if options.experts == "engine" else None
    if moe_backend != "auto":
        return f"--moe-backend {moe_backend}"
    if batch_invariant:
        return "VLLM_BATCH_INVARIANT"
    return lacking and f"the plugin's lack {lacking}"


def is_batch_invariant(variables: Mapping[str, str]) -> bool:
    return variables.get("VLLM_BATCH_INVARIANT", "0").strip() != "0"


def predict_kernels(
    spec: ExpertSpec, options: Options, gpu: Gpu, variables: Mapping[str, str]
) -> Kernels:
    """What vLLM would build in an environment with those `variables`. A load has no need to
    predict: it asks why_engine(), and then looks at the kernels that were built."""
    gguf, invariant, lacking = is_gguf(spec.format), is_batch_invariant(variables), spec.lacking
    for format in spec.formats:
        if format.why_not(gpu):
            lacking = f"{format.word.upper()} on {gpu.arch}"
    if gguf and options.experts == "engine":
        raise LoadError('"experts": "engine" with a GGUF is not supported. Use "auto".')
    if options.experts == "plugin" and (lacking or invariant):
        raise LoadError(
            f'the plugin\'s experts lack {lacking or "batch invariance"}. Leave "experts" at '
            '"auto".'
        )
    reason = why_engine(options, lacking, invariant)
    if not (reason or gguf) and options.experts == "auto":
        reason = why_passed_over(spec, gpu)
        if not reason and (unmeasured := why_unmeasured(spec, gpu)):
            return measured_kernels(spec, gpu, unmeasured, variables)
    if reason and not gguf:
        return engine_kernels(spec, gpu, reason, variables)
    return plugin_kernels(spec, gpu, "requested" if options.experts == "plugin" else "the default")


def engine_kernels(
    spec: ExpertSpec, gpu: Gpu, reason: str, variables: Mapping[str, str]
) -> Kernels:
    """`spec` has no format where the plugin does not know that of the weights."""
    takes_fp8 = spec.format == fp8_block.FORMAT.name and _vllm_takes_fp8(gpu, variables)
    return Kernels("engine", reason, takes_fp8, f"vLLM's experts run ({reason})")


def measured_kernels(spec: ExpertSpec, gpu: Gpu, why: str, variables: Mapping[str, str]) -> Kernels:
    """The plan is that for vLLM's, with the tiles that the trial gives ours."""
    theirs = engine_kernels(spec, gpu, f"the load times both, as {why}", variables)
    return theirs._replace(no_tiles=plugin_kernels(spec, gpu, why).no_tiles, measured=True)


def _vllm_takes_fp8(gpu: Gpu, variables: Mapping[str, str]) -> bool:
    """Its Triton kernels do. AITER quantizes for itself, and DeepGEMM rounds its scales."""

    def is_on(name: str, default: str) -> bool:
        return variables.get(f"VLLM_{name}", default).lower() in ("1", "true")

    if gpu.arch == "cpu" or gpu.why_no_fp8():
        return False
    if gpu.arch.startswith("gfx9"):
        return not (is_on("ROCM_USE_AITER", "0") and is_on("ROCM_USE_AITER_MOE", "1"))
    return not (gpu.sm >= 90 and is_on("USE_DEEP_GEMM", "1") and is_on("USE_DEEP_GEMM_E8M0", "1"))

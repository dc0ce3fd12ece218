"""Whose expert kernels run, and what follows from that for the wire and for a profile's tiles."""

from collections.abc import Mapping
from typing import NamedTuple

from ep_plugin.errors import LoadError
from ep_plugin.options import Options
from ep_plugin.runtime.profiles.tile_flaws import GGUF
from ep_plugin.tuning.gpus import Gpu
from ep_plugin.tuning.limits import fits_hopper_kernels


class Weights(NamedTuple):
    format: str  # as a profile names it
    hidden: int
    intermediate: int
    dtype: str  # of the activations
    lacking: str | None = None  # what they need, and the plugin's kernels lack


class Kernels(NamedTuple):
    owner: str  # "plugin" or "engine"
    reason: str
    takes_fp8: bool  # the FP8 wire's tokens, as they are
    no_tiles: str | None  # why a profile's tiles change nothing


def why_engine(
    options: Options,
    on_rocm: bool,
    lacking: str | None,
    batch_invariant: bool = False,
    moe_backend: str = "auto",
) -> str | None:
    """Why a checkpoint other than a GGUF gets the engine's experts, or None if it gets ours."""
    if options.experts != "auto":
        return "requested" if options.experts == "engine" else None
    if moe_backend != "auto":
        return f"--moe-backend {moe_backend}"
    if batch_invariant:
        return "VLLM_BATCH_INVARIANT"
    if on_rocm:
        return "the plugin's are not measured on ROCm"
    return lacking and f"the plugin's lack {lacking}"


def why_no_tiles(format: str, gpu: Gpu, on_hopper_kernels: bool) -> str | None:
    """Of the plugin's experts. Tiles are Triton's, and never replace a faster kernel."""
    if on_hopper_kernels:
        return "these experts run the Hopper kernels, which have no tiles"
    if _is_gguf(format) and gpu.has_int8_mma:
        return "GGUF experts run in C++ on this GPU, which has no tiles"
    return None


def is_batch_invariant(variables: Mapping[str, str]) -> bool:
    return variables.get("VLLM_BATCH_INVARIANT", "0").strip() != "0"


def predict_kernels(
    weights: Weights, options: Options, gpu: Gpu, variables: Mapping[str, str]
) -> Kernels:
    """What vLLM would build in an environment with those `variables`. A load has no need to
    predict: it asks why_engine(), and then looks at the kernels that were built."""
    format, invariant = weights.format, is_batch_invariant(variables)
    lacking = weights.lacking
    if format == "fp8_block" and gpu.why_no_fp8():
        lacking = f"FP8 on {gpu.arch}"
    if _is_gguf(format) and options.experts == "engine":
        raise LoadError('"experts": "engine" with a GGUF is not supported. Use "auto".')
    if options.experts == "plugin" and (lacking or invariant):
        raise LoadError(
            f'the plugin\'s experts lack {lacking or "batch invariance"}. Leave "experts" at '
            '"auto".'
        )
    if not _is_gguf(format) and (reason := why_engine(options, gpu.is_amd, lacking, invariant)):
        takes_fp8 = format == "fp8_block" and _vllm_takes_fp8(gpu, variables)
        return Kernels("engine", reason, takes_fp8, f"vLLM's experts run ({reason})")
    fits = fits_hopper_kernels(format, weights.hidden, weights.intermediate)
    hopper = gpu.sm == 90 and weights.dtype == "bfloat16" and fits
    reason = "requested" if options.experts == "plugin" else "the default"
    return Kernels("plugin", reason, format == "fp8_block", why_no_tiles(format, gpu, hopper))


def _is_gguf(format: str) -> bool:
    return set(format.split("+")) <= set(GGUF)


def _vllm_takes_fp8(gpu: Gpu, variables: Mapping[str, str]) -> bool:
    """Its Triton kernels do. AITER quantizes for itself, and DeepGEMM rounds its scales."""

    def is_on(name: str, default: str) -> bool:
        return variables.get(f"VLLM_{name}", default).lower() in ("1", "true")

    if gpu.arch == "cpu" or gpu.why_no_fp8():
        return False
    if gpu.arch.startswith("gfx9"):
        return not (is_on("ROCM_USE_AITER", "0") and is_on("ROCM_USE_AITER_MOE", "1"))
    return not (gpu.sm >= 90 and is_on("USE_DEEP_GEMM", "1") and is_on("USE_DEEP_GEMM_E8M0", "1"))

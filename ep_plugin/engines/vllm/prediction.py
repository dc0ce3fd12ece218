"""Whose expert kernels a vLLM server runs. This module imports neither torch nor vLLM."""

from collections.abc import Mapping

from ep_plugin.errors import LoadError
from ep_plugin.formats import is_gguf
from ep_plugin.options import Options
from ep_plugin.runtime.planning import ExpertSpec, Kernels, plugin_kernels
from ep_plugin.tuning.gpus import Gpu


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
    if not gguf and (reason := why_engine(options, gpu.is_amd, lacking, invariant)):
        takes_fp8 = spec.multiplies_fp8 and _vllm_takes_fp8(gpu, variables)
        return Kernels("engine", reason, takes_fp8, f"vLLM's experts run ({reason})")
    return plugin_kernels(spec, gpu, "requested" if options.experts == "plugin" else "the default")


def _vllm_takes_fp8(gpu: Gpu, variables: Mapping[str, str]) -> bool:
    """Its Triton kernels do. AITER quantizes for itself, and DeepGEMM rounds its scales."""

    def is_on(name: str, default: str) -> bool:
        return variables.get(f"VLLM_{name}", default).lower() in ("1", "true")

    if gpu.arch == "cpu" or gpu.why_no_fp8():
        return False
    if gpu.arch.startswith("gfx9"):
        return not (is_on("ROCM_USE_AITER", "0") and is_on("ROCM_USE_AITER_MOE", "1"))
    return not (gpu.sm >= 90 and is_on("USE_DEEP_GEMM", "1") and is_on("USE_DEEP_GEMM_E8M0", "1"))

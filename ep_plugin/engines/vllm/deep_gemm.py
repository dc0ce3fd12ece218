"""Keeps vLLM's warm-up of DeepGEMM from undoing the bound on its workspace."""

from pkgutil import resolve_name
from typing import Any

from ep_plugin.engines.vllm import patches


def runs_in(kernels: Any) -> bool:
    return type(kernels).__name__ in ("DeepGemmExperts", "TritonOrDeepGemmExperts")


def mark_as_warm(layer: Any) -> None:
    """vLLM would warm these weights' kernels for all ranks' tokens in one call, and keep that
    workspace: 17 GB for R1 on 16 ranks. The load has run every call that a step can make."""
    warm = resolve_name(patches.DEEP_GEMM_WARM.target)
    warm.update((layer.w13_weight.size(), layer.w2_weight.size()))

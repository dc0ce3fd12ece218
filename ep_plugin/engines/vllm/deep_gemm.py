"""Keeps vLLM's warm-up of DeepGEMM from undoing the bound on its workspace."""

from typing import Any


def runs_in(kernels: Any) -> bool:
    return type(kernels).__name__ in ("DeepGemmExperts", "TritonOrDeepGemmExperts")


def mark_as_warm(layer: Any) -> None:
    """vLLM would warm these weights' kernels for all ranks' tokens in one call, and keep that
    workspace: 17 GB for R1 on 16 ranks. The load has run every call that a step can make."""
    from vllm.model_executor.warmup import deep_gemm_warmup

    warm = deep_gemm_warmup.GROUPED_FP8_GEMM_NT_CONTIGUOUS_WARMUP_CACHE
    warm.update((layer.w13_weight.size(), layer.w2_weight.size()))

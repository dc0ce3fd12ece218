"""Reads what the runtime needs to know off one of vLLM's layers."""

import re
from typing import Any

from ep_plugin.transports.base import Shape

_CPU_EXPERTS = "vllm.model_executor.layers.fused_moe.experts.cpu_"


def layer_index(layer: Any) -> int:
    number = re.search(r"\d+", layer.layer_name)
    return int(number[0]) if number else 0


def shape_of(moe: Any, capacity: int) -> Shape:
    return Shape(moe.hidden_dim, moe.experts_per_token, moe.num_experts, capacity, moe.in_dtype)


def capacity_of(moe: Any, dispatches: bool, gathers: bool) -> int:
    """The most tokens that a rank dispatches, or else that it has."""
    shares = moe.ep_size // moe.dp_size if dispatches else moe.sp_size  # of an engine's batch
    return int(-(-moe.max_num_tokens // shares) * (shares * moe.dp_size if gathers else 1))


def kernels_of(method: Any) -> Any:
    """None for a method that calls its kernels by itself."""
    return method.moe_kernel and method.moe_kernel.fused_experts


def kernel_names(kernels: Any, method: Any) -> str:
    return " of ".join(type(part).__name__ for part in (kernels, method) if part is not None)


def ignores_expert_map(kernels: Any) -> bool:
    return type(kernels).__module__.startswith(_CPU_EXPERTS)

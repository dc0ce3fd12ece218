"""Baselines that vLLM's quantization methods choose, convert the weights for, and call."""

from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)
from vllm.model_executor.layers.quantization.fp8 import Fp8MoEMethod
from vllm.model_executor.layers.quantization.mxfp4 import Mxfp4MoEMethod
from vllm.model_executor.layers.quantization.utils.quant_utils import kMxfp8Dynamic

from ep_plugin.engines.vllm.baselines.case import SILU, Case, Kernel, block_fp8, unsliced

# Without these, vLLM blames the device.
_PACKAGES = {"flashinfer": "flashinfer-python", "humming": "humming-kernels"}


class _Layer(torch.nn.Module):
    """What the methods read of vLLM's RoutedExperts, which would need its process groups."""

    layer_name, activation, apply_router_weight_on_input = "experts", SILU, False

    def __init__(self, case: Case, backend: str) -> None:
        super().__init__()
        self.moe_config = case.config(backend)
        self.global_num_experts, self.expert_map = case.experts.num_global, case.experts.expert_map

    def _expert_routing_tables(self) -> None:
        return None


def default_kernels(case: Case) -> str | None:
    """The class that the server would take, among those that are installed, if any fits."""
    try:
        kind = _method(case, _Layer(case, "auto"), fp8_activations=True).experts_cls
    except NotImplementedError:
        return None
    return None if kind is None else str(kind.__name__)


def by_method(case: Case, backend: str, fp8_activations: bool = True) -> Kernel | str:
    """The experts of --moe-backend `backend`. V4's MXFP4 checkpoints ask for `fp8_activations`."""
    module = backend.partition("_")[0]
    if module in _PACKAGES and find_spec(module) is None:
        return f"it needs {_PACKAGES[module]}, which vLLM's CUDA wheel installs"
    layer, (num_local, inner, hidden) = _Layer(case, backend), case.experts.gate.shape
    try:
        method = _method(case, layer, fp8_activations)
    except ValueError as error:
        return f"vLLM says: {str(error).rstrip('.')}"
    if method.is_monolithic:
        return "it routes for itself"
    parallel = layer.moe_config.moe_parallel_config
    padded = method.maybe_roundup_sizes(hidden, inner, torch.bfloat16, parallel)
    if problem := case.why_not_padded(padded):
        return problem

    suffix = "_scale" if case.is_mxfp4 else "_scale_inv"
    with case.device, unsliced():
        method.create_weights(layer, num_local, hidden, inner, torch.bfloat16, weight_loader=None)
        for tensors, end in ((case.stored, ""), (case.scales, suffix)):
            for name, tensor in zip(("w13_weight", "w2_weight"), tensors, strict=False):
                parameter = layer.get_parameter(name + end).data
                parameter.copy_(tensor.view(parameter.dtype))
        method.process_weights_after_loading(layer)
    config = get_current_vllm_config()

    def kernel(x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        with set_forward_context(None, config, num_tokens=len(x)):  # Humming's tiles go by it
            result: Tensor = method.apply(layer, x, weights, ids, None, None)
        return result

    return kernel


def _method(case: Case, layer: _Layer, fp8_activations: bool) -> Any:
    if case.is_mxfp4:
        return Mxfp4MoEMethod(layer.moe_config, kMxfp8Dynamic if fp8_activations else None)
    if case.scales:
        return Fp8MoEMethod(block_fp8(), layer)
    return UnquantizedFusedMoEMethod(layer.moe_config)

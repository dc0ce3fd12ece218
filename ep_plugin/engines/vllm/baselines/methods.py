"""Baselines that vLLM's quantization methods choose, convert the weights for, and call."""

from importlib.util import find_spec

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from ep_plugin.engines.vllm.baselines.case import SILU, Case, Kernel, unsliced
from ep_plugin.engines.vllm.baselines.checkpoints import method_for, parameters_of

# Without these, vLLM blames the device.
_PACKAGES = {"flashinfer": "flashinfer-python", "humming": "humming-kernels"}


class _Layer(RoutedExperts):
    """What the methods read of that class, whose own constructor would need its process groups."""

    layer_name, activation, apply_router_weight_on_input = "experts", SILU, False
    quant_method, params_dtype = None, torch.bfloat16

    def __init__(self, case: Case, backend: str) -> None:
        torch.nn.Module.__init__(self)
        self.moe_config = case.config(backend)
        self.global_num_experts, self._expert_map = case.experts.num_global, case.experts.expert_map
        sizes = case.experts.gate.shape
        self.local_num_experts, self.intermediate_size_per_partition, self.hidden_size = sizes


def default_kernels(case: Case) -> str | None:
    """The class that the server would take, among those that are installed, if any fits."""
    try:
        kind = method_for(case, _Layer(case, "auto"), fp8_activations=True).experts_cls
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
        method = method_for(case, layer, fp8_activations)
    except ValueError as error:
        return f"vLLM says: {str(error).rstrip('.')}"
    if method.is_monolithic:
        return "it routes for itself"
    parallel = layer.moe_config.moe_parallel_config
    padded = method.maybe_roundup_sizes(hidden, inner, torch.bfloat16, parallel)
    if problem := case.why_not_padded(padded):
        return problem

    with case.device, unsliced():
        method.create_weights(layer, num_local, hidden, inner, torch.bfloat16, weight_loader=None)
        for name, tensor in parameters_of(case):
            parameter = layer.get_parameter(name).data
            parameter.copy_(tensor.view(parameter.dtype))
        method.process_weights_after_loading(layer)
    config = get_current_vllm_config()

    def kernel(x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        with set_forward_context(None, config, num_tokens=len(x)):  # Humming's tiles go by it
            result: Tensor = method.apply(layer, x, weights, ids, None, None)
        return result

    return kernel

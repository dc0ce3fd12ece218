"""SGLang's own expert kernels behind the plugin's transport.

They are built, prepared and called as if there were no all-to-all, which is how the user's command
runs them without the plugin. Their rows are then those that a dispatch delivers.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import msgspec
import torch
from sglang.srt.layers.moe.token_dispatcher.standard import StandardDispatchOutput
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.moe.utils import MoeA2ABackend, current_moe_backends
from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod
from sglang.srt.runtime_context import get_model
from torch import Tensor

from ep_plugin.engines.sglang import patches
from ep_plugin.experts.engine import EngineExperts, Needs, rows_within_scratch


def without_all_to_all() -> AbstractContextManager[object]:
    backends = msgspec.structs.replace(current_moe_backends(), a2a_backend=MoeA2ABackend.NONE)
    scope: AbstractContextManager[object] = get_model().override(moe_backends=backends)
    return scope


def prepare(layer: Any) -> None:
    """Before its weights are loaded. Under an all-to-all, DeepSeek's block applies the factor."""
    layer.moe_runner_config.routed_scaling_factor = 1.0
    layer.moe_runner_config.inplace = False  # the rows are the transport's

    def process_weights(stock: Callable[[Any], None], layer: Any) -> None:
        with without_all_to_all():
            stock(layer)

    patches.PROCESS_WEIGHTS.wrap(process_weights, layer.quant_method)


def kernel_name(layer: Any, device: torch.device) -> str:
    """On the CPU a method has a runner, and does not use it."""
    runner, method = layer.runner_backend, type(layer.quant_method).__name__
    return method if runner is None or device.type == "cpu" else f"{runner.value} of {method}"


def describe(layer: Any, expert_map: Tensor) -> EngineExperts:
    method, dispatcher, device = layer.quant_method, layer.dispatcher, expert_map.device
    hidden, inner, topk = layer.hidden_size, layer.intermediate_size_per_partition, layer.top_k

    def call(x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        rows = StandardDispatchOutput(x, None, StandardTopKOutput(weights, ids, None))
        with without_all_to_all():
            result: Tensor = layer.run_moe_core(rows).hidden_states
        return result[:, :hidden]

    def on_gpu(x: Tensor, weights: Tensor, ids: Tensor, scales: object) -> Tensor:
        """SGLang's dispatcher would map the ids too, but may mask rows as if they were gathered."""
        return call(x, weights, ids if takes_global_ids else expert_map[ids])

    def on_cpu(x: Tensor, weights: Tensor, ids: Tensor, scales: object) -> Tensor:
        """It miscounts an id that a row repeats, so each slot becomes a row."""
        slots = call(x.repeat_interleave(topk, 0), weights.reshape(-1, 1), ids.reshape(-1, 1))
        return slots.view(len(x), topk, hidden).sum(1)

    takes_global_ids = dispatcher.use_aiter_moe_runner or dispatcher.skip_local_expert_mapping
    if dispatcher.use_aiter_moe_runner:  # which reads this, as a first dispatch would leave it
        dispatcher.expert_mask_gpu = (expert_map >= 0).to(torch.int32)
    quantized, is_cpu = not isinstance(method, UnquantizedFusedMoEMethod), device.type == "cpu"
    needs = Needs(
        mixes_rows=quantized and not getattr(method, "block_quant", False), local_ids=is_cpu
    )
    return EngineExperts(
        on_cpu if is_cpu else on_gpu, needs, kernel_name(layer, device), quantized, device,
        layer.num_experts, expert_map, hidden, inner, topk,
        rows_within_scratch(hidden, inner, topk, layer.params_dtype.itemsize),
        layout=tuple((name, tuple(p.shape), p.dtype) for name, p in layer.named_parameters()),
    )  # fmt: skip

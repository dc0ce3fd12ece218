"""The layer that vLLM builds in place of its own."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import routed_experts as stock

from ep_plugin.engines.vllm import support
from ep_plugin.engines.vllm.attachment import Attachment
from ep_plugin.engines.vllm.choice import Ours, choose_experts
from ep_plugin.engines.vllm.engine_experts import EngineLayer
from ep_plugin.engines.vllm.method import PluginMethod
from ep_plugin.engines.vllm.seam import GGUF_FORMAT
from ep_plugin.engines.vllm.tensors import TensorMethod
from ep_plugin.options import read_options


class RoutedExperts(stock.RoutedExperts):
    """It keeps the name of vLLM's class, because some quantization configurations match on it."""

    _attachment: Attachment | None = None  # while the flag is on
    _engine: EngineLayer | None = None  # if the kernels are vLLM's

    def _get_quant_method(self, prefix: str, quant_config: Any, moe_config: Any) -> Any:
        config = get_current_vllm_config()
        options = read_options(config.additional_config)
        stock_method = partial(super()._get_quant_method, prefix, quant_config, moe_config)
        if options is None:  # a later engine in the same process
            return stock_method()
        support.check_layer(self, moe_config)
        support.check_placement(config, self, moe_config)
        if quant_config is not None and quant_config.get_name() == GGUF_FORMAT:
            support.check_gguf(config, options, self, moe_config)
            method = quant_config.experts_method(config, options, moe_config, prefix)
        else:
            choice = choose_experts(config, options, self, prefix, quant_config, moe_config)
            if not isinstance(choice, Ours):
                self._engine = EngineLayer(config, options, moe_config, choice.reason, stock_method)
                self._attachment = self._engine.attachment
                return self._engine.method
            method = TensorMethod(config, options, moe_config, choice.weight_format)
        self._attachment = method.attachment
        return method

    def forward_modular(
        self,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any = None,
        shared_experts_input: Tensor | None = None,
    ) -> Any:
        if self._engine is not None:
            return self._engine(x, topk_weights, topk_ids)
        shared = (shared_experts, shared_experts_input)
        return super().forward_modular(x, topk_weights, topk_ids, *shared)

    def weight_loader(
        self,
        param: Any,
        loaded_weight: Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
        return_success: bool = False,
    ) -> bool | None:
        """Fills an expert's redundant copies with it. vLLM would leave some uninitialized: its
        DeepSeek loader stops at a rank's first copy, and its MTP loader knows of none."""
        targets = [expert_id]
        if self._attachment is not None:
            first = self.moe_config.num_logical_experts
            copies = enumerate(self._attachment.initial_experts[first:], first)
            targets += [physical for physical, logical in copies if logical == expert_id]
        load = super().weight_loader
        loaded = [load(param, loaded_weight, weight_name, shard_id, e, True) for e in targets]
        return any(loaded) if return_success else None

    weight_loader.supports_moe_loading = True  # type: ignore[attr-defined]

    def get_expert_weights(self) -> Iterable[Tensor]:
        weights, method = list(super().get_expert_weights()), self.quant_method
        return method.pad_for_eplb(weights) if isinstance(method, PluginMethod) else weights

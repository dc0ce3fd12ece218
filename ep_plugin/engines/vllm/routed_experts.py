"""The layer that vLLM builds in place of its own."""

from typing import Any

from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import routed_experts as stock

from ep_plugin.engines.vllm import support
from ep_plugin.engines.vllm.method import TensorMethod
from ep_plugin.engines.vllm.seam import GGUF_FORMAT
from ep_plugin.options import read_options


class RoutedExperts(stock.RoutedExperts):
    """It keeps the name of vLLM's class, because some quantization configurations match on it."""

    def _get_quant_method(self, prefix: str, quant_config: Any, moe_config: Any) -> Any:
        config = get_current_vllm_config()
        options = read_options(config.additional_config)
        if options is None:  # a later engine in the same process
            return super()._get_quant_method(prefix, quant_config, moe_config)
        support.check_layer(self, moe_config)
        if quant_config is not None and quant_config.get_name() == GGUF_FORMAT:
            return quant_config.experts_method(config, options, moe_config, prefix)
        weight_format = support.weight_format(prefix, quant_config, moe_config)
        return TensorMethod(config, options, moe_config, weight_format)

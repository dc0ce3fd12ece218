"""The plugin's experts on the weights of a safetensors checkpoint."""

from typing import Any

import torch
from vllm.model_executor.layers.quantization.mxfp4 import Mxfp4MoEMethod
from vllm.model_executor.utils import set_weight_attrs

from ep_plugin.engines.stacked import Stacked
from ep_plugin.engines.vllm.method import PluginMethod
from ep_plugin.experts.swiglu import Experts
from ep_plugin.formats import WeightFormat, mxfp4
from ep_plugin.options import Options


class TensorMethod(PluginMethod):
    _stacked: Stacked

    def __init__(self, config: Any, options: Options, moe: Any, format: WeightFormat) -> None:
        super().__init__(config, options, moe, format.name)
        self._stacked = Stacked(format, format.scales_suffix)

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        """In the checkpoint's own layout, under the names that vLLM's loader fills."""
        scales = {"quant_method": "block", "weight_loader": extra_weight_attrs["weight_loader"]}
        if isinstance(self._stacked.format, mxfp4.Mxfp4):
            scales["weight_loader"] = Mxfp4MoEMethod.get_scale_weight_loader(
                scales["weight_loader"]
            )
        sizes = (num_experts, hidden_size, intermediate_size_per_partition)
        for name, data, is_scales in self._stacked.allocate(*sizes, params_dtype):
            parameter = torch.nn.Parameter(data, requires_grad=False)
            layer.register_parameter(name, parameter)
            set_weight_attrs(parameter, extra_weight_attrs | (scales if is_scales else {}))

    def process_weights_after_loading(self, layer: Any) -> None:
        """A reload gives the parameters their checkpoint's type back, and then calls this."""
        self._stacked.adapt_in_place(layer)
        super().process_weights_after_loading(layer)

    def _experts(self, layer: Any) -> Experts:
        return self._stacked.experts(layer, layer.expert_map, self.moe.swiglu_limit, self._tuned)

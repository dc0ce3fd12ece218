"""The plugin's experts on the weights of a safetensors checkpoint."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.quantization.mxfp4 import Mxfp4MoEMethod
from vllm.model_executor.utils import set_weight_attrs

from ep_plugin.engines.vllm.method import PluginMethod
from ep_plugin.experts.matrix import ExpertMatrix
from ep_plugin.experts.swiglu import Experts
from ep_plugin.formats import WeightFormat, mxfp4
from ep_plugin.ops.device import describe
from ep_plugin.options import Options


class TensorMethod(PluginMethod):
    def __init__(self, config: Any, options: Options, moe: Any, format: WeightFormat) -> None:
        super().__init__(config, options, moe, format.name)
        self._weight_format = format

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

        def add(name: str, data: Tensor, **attributes: object) -> None:
            parameter = torch.nn.Parameter(data, requires_grad=False)
            layer.register_parameter(name, parameter)
            set_weight_attrs(parameter, extra_weight_attrs | attributes)

        format, inner = self._weight_format, intermediate_size_per_partition
        loader = extra_weight_attrs["weight_loader"]
        if format is mxfp4.FORMAT:
            loader = Mxfp4MoEMethod.get_scale_weight_loader(loader)
        for name, rows, cols in (("w13", 2 * inner, hidden_size), ("w2", hidden_size, inner)):
            data, scales = format.allocate(num_experts, rows, cols, params_dtype)
            add(f"{name}_weight", data)
            if scales is not None:
                name += f"_weight{format.scales_suffix}"
                add(name, scales, quant_method="block", weight_loader=loader)

    def process_weights_after_loading(self, layer: Any) -> None:
        """A reload gives the parameters their checkpoint's type back, and then calls this."""
        for data, scales in self._parameters(layer):
            if scales is not None:
                gpu = describe(data.device)
                data.data = self._weight_format.adapt_in_place(data.data, scales.data, gpu)
        super().process_weights_after_loading(layer)

    def _parameters(self, layer: Any) -> list[tuple[Tensor, Tensor | None]]:
        """w13 and w2, each with its scales."""
        suffix = self._weight_format.scales_dtype and self._weight_format.scales_suffix
        return [
            (getattr(layer, name), getattr(layer, name + suffix) if suffix else None)
            for name in ("w13_weight", "w2_weight")
        ]

    def _experts(self, layer: Any) -> Experts:
        (both, scales), (down, down_scales) = self._parameters(layer)
        gate, up = both.chunk(2, dim=1)
        gate_scales, up_scales = (None, None) if scales is None else scales.chunk(2, dim=1)
        return Experts(
            ExpertMatrix(gate, self._weight_format.name, gate_scales),
            ExpertMatrix(up, self._weight_format.name, up_scales),
            ExpertMatrix(down, self._weight_format.name, down_scales),
            layer.expert_map,
            self.moe.swiglu_limit,
            tuned=self._tuned,
        )

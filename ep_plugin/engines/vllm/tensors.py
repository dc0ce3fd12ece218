"""The plugin's experts on the weights of a safetensors checkpoint."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.utils import set_weight_attrs

from ep_plugin.engines.vllm.method import PluginMethod
from ep_plugin.experts import ExpertMatrix, Experts
from ep_plugin.ops.matmul import num_blocks


class TensorMethod(PluginMethod):
    """For safetensors checkpoints: "dense" or "fp8_block"."""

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

        def add(name: str, data: Tensor, **attributes: str) -> None:
            parameter = torch.nn.Parameter(data, requires_grad=False)
            layer.register_parameter(name, parameter)
            set_weight_attrs(parameter, extra_weight_attrs | attributes)

        fp8, inner = self._format == "fp8_block", intermediate_size_per_partition
        dtype = torch.float8_e4m3fn if fp8 else params_dtype
        for name, rows, cols in (("w13", 2 * inner, hidden_size), ("w2", hidden_size, inner)):
            add(f"{name}_weight", torch.empty((num_experts, rows, cols), dtype=dtype))
            if fp8:
                shape = (num_experts, num_blocks(rows), num_blocks(cols))
                scales = torch.ones(shape, dtype=torch.float32)
                add(f"{name}_weight_scale_inv", scales, quant_method="block")

    def _experts(self, layer: Any) -> Experts:
        fp8 = self._format == "fp8_block"
        gate, up = layer.w13_weight.chunk(2, dim=1)
        gate_scales, up_scales = layer.w13_weight_scale_inv.chunk(2, dim=1) if fp8 else (None, None)
        return Experts(
            ExpertMatrix(gate, self._format, gate_scales),
            ExpertMatrix(up, self._format, up_scales),
            ExpertMatrix(layer.w2_weight, self._format, layer.w2_weight_scale_inv if fp8 else None),
            layer.expert_map,
            self.moe.swiglu_limit,
            tuned=self._tuned,
        )

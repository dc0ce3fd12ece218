"""The plugin's experts on the weights of a safetensors checkpoint."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.quantization.mxfp4 import Mxfp4MoEMethod
from vllm.model_executor.utils import set_weight_attrs

from ep_plugin.engines.vllm.method import PluginMethod
from ep_plugin.experts import ExpertMatrix, Experts, fnuz
from ep_plugin.ops.device import describe
from ep_plugin.ops.matmul import num_blocks
from ep_plugin.reference import MXFP4_BLOCK

_SCALE_SUFFIXES = {"fp8_block": "_scale_inv", "mxfp4": "_scale"}


class TensorMethod(PluginMethod):
    """For safetensors checkpoints: "dense", "fp8_block" or "mxfp4"."""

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

        inner = intermediate_size_per_partition
        for name, rows, cols in (("w13", 2 * inner, hidden_size), ("w2", hidden_size, inner)):
            leading = (num_experts, rows)
            if self._format == "dense":
                add(f"{name}_weight", torch.empty((*leading, cols), dtype=params_dtype))
            elif self._format == "fp8_block":
                add(f"{name}_weight", torch.empty((*leading, cols), dtype=fnuz.OCP))
                shape = (num_experts, num_blocks(rows), num_blocks(cols))
                scales = torch.ones(shape, dtype=torch.float32)
                add(f"{name}_weight_scale_inv", scales, quant_method="block")
            else:
                # Zeros, because `--load-format dummy` fills no integers and byte 255 is NaN.
                add(f"{name}_weight", torch.zeros((*leading, cols // 2), dtype=torch.uint8))
                scales = torch.zeros((*leading, cols // MXFP4_BLOCK), dtype=torch.uint8)
                load = Mxfp4MoEMethod.get_scale_weight_loader(extra_weight_attrs["weight_loader"])
                add(f"{name}_weight_scale", scales, quant_method="block", weight_loader=load)

    def process_weights_after_loading(self, layer: Any) -> None:
        """A reload gives the parameters their checkpoint's type back, and then calls this."""
        for data, scales in self._parameters(layer):
            if scales is not None and fnuz.is_needed(data, describe(data.device)):
                data.data = fnuz.convert_in_place(data.data, scales.data)
        super().process_weights_after_loading(layer)

    def _parameters(self, layer: Any) -> list[tuple[Tensor, Tensor | None]]:
        """w13 and w2, each with its scales."""
        suffix = _SCALE_SUFFIXES.get(self._format)
        return [
            (getattr(layer, name), getattr(layer, name + suffix) if suffix else None)
            for name in ("w13_weight", "w2_weight")
        ]

    def _experts(self, layer: Any) -> Experts:
        (both, scales), (down, down_scales) = self._parameters(layer)
        gate, up = both.chunk(2, dim=1)
        gate_scales, up_scales = (None, None) if scales is None else scales.chunk(2, dim=1)
        return Experts(
            ExpertMatrix(gate, self._format, gate_scales),
            ExpertMatrix(up, self._format, up_scales),
            ExpertMatrix(down, self._format, down_scales),
            layer.expert_map,
            self.moe.swiglu_limit,
            tuned=self._tuned,
        )

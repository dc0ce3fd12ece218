"""The plugin's experts on parameters that vLLM's own method makes, and that a load converts."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.utils import replace_parameter, retire_parameter

from ep_plugin.engines.stacked import Weights, matrices_of
from ep_plugin.engines.vllm.method import PluginMethod
from ep_plugin.engines.vllm.schemes import Scheme
from ep_plugin.errors import LoadError
from ep_plugin.experts.swiglu import Experts
from ep_plugin.ops.device import describe
from ep_plugin.options import Options

_PARTS = ("w13", "w2")


class ConvertedMethod(PluginMethod):
    """The converted tensors stay in the checkpoint's parameters. A reload gives those their first
    layout back, fills them, and has them converted again."""

    has_changed_layout = False

    def __init__(self, config: Any, options: Options, moe: Any, scheme: Scheme) -> None:
        super().__init__(config, options, moe, scheme.format.name)
        self.scheme = scheme

    def create_weights(self, layer: Any, *sizes: Any, **more: Any) -> None:
        self.scheme.method.create_weights(layer, *sizes, **more)

    def process_weights_after_loading(self, layer: Any) -> None:
        for name in layer._loaded_expert_biases:  # AutoGPTQ writes zeros for a model that has none
            if layer.get_parameter(name).any():
                raise LoadError(
                    f"{layer.layer_name} has expert biases, which the model's code does not "
                    """declare and the plugin's experts lack. Set "experts": "engine"."""
                )
        before = _layout(layer)
        rows = (2 * self.moe.intermediate_size_per_partition, self.moe.hidden_dim)
        for part, count in zip(_PARTS, rows, strict=True):
            self._convert(layer, part, count)
        self.has_changed_layout = _layout(layer) != before
        super().process_weights_after_loading(layer)

    def _convert(self, layer: Any, part: str, rows: int) -> None:
        scheme, format = self.scheme, self.scheme.format
        weights, names = f"{part}_{scheme.weights}", f"{part}_{scheme.scales}"
        parameter = layer.get_parameter(weights)
        data = scheme.take_weights(parameter.data)
        scales, extras = scheme.take_scales(partial(_stored, layer, part), rows)
        scales = format.pack_scales(scales, format.cols(data.shape[2]), **extras)
        parameter.data = format.adapt_in_place(data, scales, describe(data.device))
        _replace(layer, names, _in_other_order(scales).contiguous())
        for name, _ in layer.named_parameters():
            if name.startswith(f"{part}_") and name not in (weights, names):
                retire_parameter(layer, name)  # so that EPLB does not move it

    def _experts(self, layer: Any) -> Experts:
        def weights(part: str) -> Weights:
            stored = partial(_stored, layer, part)
            return stored(self.scheme.weights), _in_other_order(stored(self.scheme.scales))

        matrices = matrices_of(self.scheme.format, *map(weights, _PARTS))
        return Experts(*matrices, layer.expert_map, self.moe.swiglu_limit, tuned=self._tuned)


def _stored(layer: Any, part: str, name: str) -> Tensor:
    data: Tensor = layer.get_parameter(f"{part}_{name}").data
    return data


def _replace(layer: Any, name: str, data: Tensor) -> None:
    """What outgrows its offloaded memory lands on the GPU. vLLM offloads it again if unmarked."""
    address = layer.get_parameter(name).data_ptr()
    replace_parameter(layer, name, data)
    if (parameter := layer.get_parameter(name)).data_ptr() != address:
        vars(parameter).pop("_vllm_is_uva_offloaded", None)


def _in_other_order(scales: Tensor) -> Tensor:
    """EPLB moves only contiguous parameters, so records are kept in their order in memory."""
    return scales.transpose(1, 2) if scales.ndim == 4 else scales


def _layout(layer: Any) -> list[tuple[torch.Size, torch.dtype]]:
    return [(parameter.shape, parameter.dtype) for parameter in layer.parameters()]

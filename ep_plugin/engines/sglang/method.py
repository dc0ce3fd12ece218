"""The plugin's weights as one of SGLang's MoE methods, and which formats they can have."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NoReturn

import torch
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase
from sglang.srt.layers.quantization.fp8 import Fp8Config
from sglang.srt.layers.quantization.utils import is_layer_skipped
from sglang.srt.layers.utils.common import set_weight_attrs
from sglang.srt.runtime_context import get_exec, get_parallel
from torch import Tensor

from ep_plugin.abi import MAX_LOCAL_EXPERTS
from ep_plugin.engines.stacked import Stacked
from ep_plugin.errors import LoadError
from ep_plugin.experts.swiglu import Experts
from ep_plugin.formats import WeightFormat, dense, fp8_block, mxfp4
from ep_plugin.ops.device import describe

# SGLang's loader converts values as it copies, so MXFP4 needs the types of V4's checkpoint.
_MXFP4_TYPES = {False: torch.int8, True: torch.float8_e8m0fnu}
_CONVERTED = (
    "FP8 experts cannot be updated once they have been converted for gfx942. Restart the server "
    "with the new weights."
)


def choose_format(layer: Mapping[str, Any]) -> WeightFormat | str:
    """Of FusedMoE's arguments: the format in which the plugin's kernels run, or why they do not."""
    config, parallel = layer["quant_config"], get_parallel()
    if layer["num_experts"] > MAX_LOCAL_EXPERTS * parallel.moe_ep_size:
        return f"a rank has over {MAX_LOCAL_EXPERTS} experts"
    if config is None:
        return dense.FORMAT
    if type(config) is not Fp8Config or config.use_mxfp8:
        return f"quantization {config.get_name()}"
    if is_layer_skipped(
        layer["prefix"], config.ignored_layers, fused_mapping=config.packed_modules_mapping
    ):
        return dense.FORMAT
    if not config.is_checkpoint_fp8_serialized:
        return "online quantization"
    if tuple(config.weight_block_size or ()) != fp8_block.FORMAT.block:
        return f"FP8 with weight_block_size {config.weight_block_size}"
    if config.is_fp4_experts and config.dequant_fp4_to_fp8:
        return "SGLANG_DSV4_FP4_DEQUANT"
    if config.is_fp4_experts and layer["num_fused_shared_experts"]:
        return "an FP8 shared expert fused into MXFP4 ones"

    format = mxfp4.FORMAT if config.is_fp4_experts else fp8_block.FORMAT
    shard, block = layer["intermediate_size"] // parallel.moe_tp_size, max(format.block)
    if shard % block or layer["hidden_size"] % block:
        return f"a rank's share of {shard} cuts {format.word.upper()} blocks of {block}"
    if config.is_fp4_experts and get_exec().moe.flashinfer_mxfp4_moe_precision == "fp8":
        return mxfp4.WITH_FP8  # by default, SGLang's own have BF16 activations on Hopper
    return format.why_not(describe(torch.empty(0).device)) or format


class PluginMethod(FusedMoEMethodBase):
    def __init__(self, format: WeightFormat) -> None:
        self.format, self._stacked = format, Stacked(format, "_scale_inv")

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        sizes = (num_experts, hidden_size, intermediate_size_per_partition)
        load = partial(_load_unless_converted, layer, extra_weight_attrs["weight_loader"])
        for name, data, is_scales in self._stacked.allocate(*sizes, params_dtype):
            if isinstance(self.format, mxfp4.Mxfp4):
                data = data.view(_MXFP4_TYPES[is_scales])
            parameter = torch.nn.Parameter(data, requires_grad=False)
            layer.register_parameter(name, parameter)
            set_weight_attrs(parameter, extra_weight_attrs | {"weight_loader": load})
            if is_scales:
                set_weight_attrs(parameter, {"quant_method": "block"})

    def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
        """None of SGLang's runs."""

    def process_weights_after_loading(self, layer: Any) -> None:
        self._stacked.adapt_in_place(layer)
        if layer.w13_weight.dtype == torch.float8_e4m3fnuz:
            layer._derived_weight_cache_error = _CONVERTED  # SGLang then refuses before it writes

    def experts(self, layer: Any, expert_map: Tensor | None) -> Experts:
        """They stay true: updates, EPLB and the memory saver all keep a weight's address."""
        return self._stacked.experts(
            layer, expert_map, layer.moe_runner_config.swiglu_limit or None
        )

    def apply(self, layer: Any, dispatch_output: Any) -> NoReturn:
        raise LoadError(
            "SGLang has called the experts past their layer, which the plugin cannot serve. Set "
            '"experts": "engine", and please report this.'
        )


def _load_unless_converted(layer: Any, load: Callable[..., None], *args: Any, **more: Any) -> None:
    if layer.w13_weight.dtype == torch.float8_e4m3fnuz:
        raise LoadError(_CONVERTED)
    load(*args, **more)

"""Each format as its most common checkpoints have it: vLLM's method, and the parameters for it."""

from collections.abc import Iterator
from typing import Any

import torch
from compressed_tensors.quantization import QuantizationArgs, preset_name_to_scheme
from torch import Tensor
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)
from vllm.model_executor.layers.quantization import auto_awq, fp8, modelopt
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w8a8_fp8 as compressed_fp8,
)
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_wna16 as compressed_int,
)
from vllm.model_executor.layers.quantization.mxfp4 import Mxfp4MoEMethod
from vllm.model_executor.layers.quantization.utils.quant_utils import kMxfp8Dynamic

from ep_plugin.engines.vllm.baselines.case import Case, block_fp8
from ep_plugin.formats import fp8_channel, nvfp4
from ep_plugin.formats.bits import fields
from ep_plugin.formats.int4 import Int4

_INPUT_SCALE = 1 / 8  # FP8 then reaches 56, which the benchmark's activations do not


def method_for(case: Case, layer: Any, fp8_activations: bool) -> Any:
    format, moe = case.format, layer.moe_config
    if case.is_mxfp4:
        return Mxfp4MoEMethod(moe, kMxfp8Dynamic if fp8_activations else None)
    if isinstance(format, Int4) and format.has_zero_points:  # which Humming takes only from AWQ
        config = auto_awq.AutoAWQConfig(4, format.block[1], True, False)
        return auto_awq.AutoAWQMoEMethod(config, moe)
    if isinstance(format, Int4):
        weights = QuantizationArgs(num_bits=4, group_size=format.block[1])
        return compressed_int.CompressedTensorsWNA16MoEMethod(weights, None, moe)
    if format is nvfp4.FORMAT:
        return modelopt.ModelOptNvFp4FusedMoE(modelopt.ModelOptNvFp4Config("NVFP4", True), moe)
    if format is fp8_channel.PER_TENSOR:
        static = fp8.Fp8Config(is_checkpoint_fp8_serialized=True, activation_scheme="static")
        return fp8.Fp8MoEMethod(static, layer)
    if format is fp8_channel.FORMAT:
        scheme = preset_name_to_scheme("FP8_DYNAMIC", [])
        kinds = (scheme.weights, scheme.input_activations)
        return compressed_fp8.CompressedTensorsW8A8Fp8MoEMethod(*kinds, moe)
    return fp8.Fp8MoEMethod(block_fp8(), layer) if case.scales else UnquantizedFusedMoEMethod(moe)


def parameters_of(case: Case) -> Iterator[tuple[str, Tensor]]:
    """Each has the parameter's bytes, and a shape that broadcasts to it."""
    for index, part in enumerate(("w13", "w2")):
        for name, tensor in _parameters(case, index).items():
            yield f"{part}_{name}", tensor


def _awq_words(codes: Tensor) -> Tensor:
    """[..., rows, n] to [..., n, rows / 8]. A word has its even rows and then its odd ones."""
    nibbles: Tensor = codes.mT.unflatten(-1, (-1, 4, 2)).mT.flatten(-3)
    return (nibbles[..., 0::2] | nibbles[..., 1::2] << 4).contiguous().view(torch.int32)


def _parameters(case: Case, index: int) -> dict[str, Tensor]:
    format, stored = case.format, case.stored[index]
    if not case.scales:
        return {"weight": stored}
    scales, extras = case.scales[index], case.extras[index] if case.extras else {}
    if isinstance(format, Int4) and format.has_zero_points:
        words = torch.stack([_awq_words(fields(expert, 4)) for expert in stored])
        return {"qweight": words, "scales": scales.mT, "qzeros": _awq_words(extras["zero_points"])}
    if isinstance(format, Int4):
        return {"weight_packed": stored, "weight_scale": scales}

    def by_expert(values: Tensor) -> Tensor:
        return values if index else values[:, None]

    found = {"weight": stored, f"weight{format.scales_suffix}": scales}
    inputs = {"input_scale": torch.tensor(_INPUT_SCALE, dtype=torch.float32)}
    if format is nvfp4.FORMAT:
        return found | inputs | {"weight_scale_2": by_expert(extras["global_scales"])}
    if format is fp8_channel.PER_TENSOR:
        return found | inputs | {"weight_scale": by_expert(scales[:, 0, 0])}
    return found

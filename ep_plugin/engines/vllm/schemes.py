"""How quantized checkpoints store the weights that the plugin's formats can hold.

vLLM's own method knows which layers a checkpoint has quantized, what their tensors are called, and
how to cut them for a rank. So it makes the parameters, and a scheme says what is then in them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.quantization.online.requantization import (
    skip_checkpoint_backend_selection,
)
from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8StaticChannelSym

from ep_plugin.abi import GROUP_COLS, NVFP4_BLOCK
from ep_plugin.formats import WeightFormat, dense, fp8_block, fp8_channel, int4, mxfp4, nvfp4
from ep_plugin.formats.bits import fields

# The configurations whose methods can be built twice, and with no kernel.
CONFIGS = (
    *("fp8", "compressed-tensors", "auto_awq", "auto_gptq", "moe_wna16", "quark"),
    *("modelopt", "modelopt_fp4", "modelopt_mixed"),
)

Stored = Callable[[str], Tensor]  # a parameter of w13 or of w2, by the rest of its name

_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # of a word, that hold its eight rows


@dataclass(frozen=True)
class Scheme:
    """By itself, it is for parameters that are as the format has them."""

    method: Any  # vLLM's
    format: WeightFormat
    # Whether the checkpoint is meant for activations that are rounded more than ours are.
    coarser_activations: bool = False
    weights: str = "weight"
    scales: str = "weight_scale"

    def take_weights(self, stored: Tensor) -> Tensor:
        """As the format's data, in the same memory."""
        return stored.view(self.format.torch_dtypes[0])

    def take_scales(self, stored: Stored, rows: int) -> tuple[Tensor, dict[str, Tensor]]:
        """With the extras, as the format's pack_scales() takes them."""
        return stored(self.scales), {}


class _Fp8ByRow(Scheme):
    def take_scales(self, stored: Stored, rows: int) -> tuple[Tensor, dict[str, Tensor]]:
        """Gate and up keep their own scales, where vLLM would round both to the larger."""
        scales = stored(self.scales)
        scales = scales.reshape(len(scales), -1, 1)
        return scales.repeat_interleave(rows // scales.shape[1], 1), {}


class _Int4WithZeros(Scheme):
    def take_scales(self, stored: Stored, rows: int) -> tuple[Tensor, dict[str, Tensor]]:
        """A word has the zero points of eight rows. Like the codes, they have 8 added."""
        zeros = fields(stored("weight_zero_point").mT.flatten().view(torch.uint8), 4)
        return stored(self.scales), {
            "zero_points": zeros.view(len(stored(self.scales)), -1, rows).mT
        }


class Gptq(Scheme):
    """[columns / 8, rows]. vLLM takes only symmetric ones, whose zero points are all 8."""

    def take_weights(self, stored: Tensor) -> Tensor:
        return _rewritten(stored, stored.shape[2], lambda words: words.T)

    def take_scales(self, stored: Stored, rows: int) -> tuple[Tensor, dict[str, Tensor]]:
        return stored(self.scales).mT, {}


class _Awq(Scheme):
    """[columns, rows / 8]"""

    def take_weights(self, stored: Tensor) -> Tensor:
        def as_rows(words: Tensor) -> Tensor:
            codes = _awq_codes(words)
            return codes[:, 0::2] | codes[:, 1::2] << 4

        return _rewritten(stored, 8 * stored.shape[2], as_rows)

    def take_scales(self, stored: Stored, rows: int) -> tuple[Tensor, dict[str, Tensor]]:
        return stored(self.scales).mT, {"zero_points": _awq_codes(stored("qzeros"))}


class _Nvfp4(Scheme):
    def take_scales(self, stored: Stored, rows: int) -> tuple[Tensor, dict[str, Tensor]]:
        """Gate and up keep their own global scales, where vLLM's Marlin would use gate's."""
        return stored(self.scales), {"global_scales": stored("weight_scale_2")}


class _DividedNvfp4(Scheme):
    def take_scales(self, stored: Stored, rows: int) -> tuple[Tensor, dict[str, Tensor]]:
        return stored(self.scales), {"global_scales": 1 / stored("weight_global_scale")}


def _rewritten(stored: Tensor, rows: int, as_rows: Callable[[Tensor], Tensor]) -> Tensor:
    """An expert at a time, so that a load needs no room for a second copy."""
    data = stored.view(torch.uint8).view(len(stored), rows, -1)
    for words, own in zip(stored, data, strict=True):
        copy = as_rows(words).clone(memory_format=torch.contiguous_format)
        own.copy_(copy.view(torch.uint8))
    return data


def _awq_codes(words: Tensor) -> Tensor:
    """[..., n, rows / 8] to a byte for each code, [..., rows, n]."""
    nibbles = fields(words.view(torch.uint8), 4).unflatten(-1, (-1, 8))
    codes: Tensor = nibbles[..., _AWQ_NIBBLES]
    return codes.flatten(-2).mT


def find_scheme(layer: Any, prefix: str, quant_config: Any) -> Scheme | WeightFormat | str:
    """Or the format of a layer that is not quantized, or what the plugin's kernels lack."""
    name = quant_config.get_name()
    try:
        with skip_checkpoint_backend_selection():
            method = _without_moe_wna16(quant_config.get_quant_method(layer, prefix))
    except (
        AssertionError,
        RuntimeError,
        ValueError,
    ):  # vLLM says why, if it cannot serve it either
        return f"this kind of quantization {name}"
    kind = type(method).__name__
    if method is None or kind == "UnquantizedFusedMoEMethod":
        return dense.FORMAT
    return _READERS[kind](method) if kind in _READERS else f"quantization {name} through {kind}"


def _without_moe_wna16(method: Any) -> Any:
    """That method reads the same files, and its loader puts zero points in the wrong place under
    expert parallelism. vLLM takes it for AWQ and GPTQ wherever Marlin cannot run."""
    if type(method).__name__ != "MoeWNA16Method":
        return method
    from vllm.model_executor.layers.quantization import auto_awq, auto_gptq

    given = method.quant_config.full_config
    if method.quant_config.linear_quant_method == "gptq":
        return auto_gptq.AutoGPTQMoEMethod(auto_gptq.AutoGPTQConfig.from_config(given), method.moe)
    return auto_awq.AutoAWQMoEMethod(auto_awq.AutoAWQConfig.from_config(given), method.moe)


def _fp8(method: Any) -> Scheme | str:
    block = getattr(method, "weight_block_size", None)
    if block is None:
        by_row = getattr(method, "weight_quant_key", None) == kFp8StaticChannelSym
        format = fp8_channel.FORMAT if by_row else fp8_channel.PER_TENSOR
        return _Fp8ByRow(method, format, coarser_activations=True)
    if tuple(block) != fp8_block.FORMAT.block:
        return f"FP8 with weight_block_size {block}"
    return Scheme(
        method, fp8_block.FORMAT, scales=getattr(method, "weight_scale_name", Scheme.scales)
    )


def _int4(
    kind: type[Scheme], method: Any, bits: int, group: int, has_zeros: bool, *names: str
) -> Scheme | str:
    if bits != 4:
        return f"INT{bits}"
    if group % GROUP_COLS:
        return f"INT4 with a group_size of {group}"
    if method.moe.in_dtype == torch.float32:  # which vLLM gives the scales too
        return "INT4 with FP32 activations"
    return kind(method, int4.Int4(group, has_zeros), False, *names)


def _compressed_int(method: Any) -> Scheme | str:
    """compressed-tensors itself refuses the actorder that would reorder the groups."""
    has_zeros = not method.symmetric
    kind = _Int4WithZeros if has_zeros else Scheme
    return _int4(kind, method, method.num_bits, method.group_size, has_zeros, "weight_packed")


def _gptq(method: Any) -> Scheme | str:
    """vLLM refuses desc_act itself."""
    config = method.quant_config
    return _int4(Gptq, method, config.weight_bits, config.group_size, False, "qweight", "scales")


def _awq(method: Any) -> Scheme | str:
    config = method.quant_config
    if not config.zero_point:
        return "AWQ without zero points"
    return _int4(_Awq, method, config.weight_bits, config.group_size, True, "qweight", "scales")


def _modelopt_nvfp4(method: Any) -> Scheme | str:
    if (group := method.quant_config.group_size) != NVFP4_BLOCK:
        return f"NVFP4 with a group_size of {group}"
    return _Nvfp4(method, nvfp4.FORMAT, not method.use_a16)


def _compressed_nvfp4(method: Any) -> Scheme:
    return _DividedNvfp4(method, nvfp4.FORMAT, not method.use_a16, "weight_packed")


def _quark_mx(method: Any) -> Scheme | str:
    if method.weight_dtype != mxfp4.FORMAT.name:  # Quark has the same name for it
        return str(method.weight_dtype).upper()
    return Scheme(method, mxfp4.FORMAT, method.input_dtype is not None)


# By the exact class, because a subclass may store its weights in another way.
_READERS: dict[str, Callable[[Any], Scheme | str]] = {
    "Fp8MoEMethod": _fp8,
    "CompressedTensorsW8A8Fp8MoEMethod": _fp8,
    "ModelOptFp8MoEMethod": _fp8,
    "QuarkW8A8Fp8MoEMethod": _fp8,
    "CompressedTensorsWNA16MoEMethod": _compressed_int,
    "AutoGPTQMoEMethod": _gptq,
    "AutoAWQMoEMethod": _awq,
    "ModelOptNvFp4FusedMoE": _modelopt_nvfp4,
    "CompressedTensorsW4A4Nvfp4MoEMethod": _compressed_nvfp4,
    "QuarkOCP_MX_MoEMethod": _quark_mx,
}

"""The experts' format, as far as a config.json's `quantization_config` tells it without vLLM.

A load asks vLLM layer by layer, so it also sees layers that are left out or quantized otherwise.
"""

from typing import Any, cast

import msgspec

from ep_plugin.abi import FP8_BLOCK, GROUP_COLS, MXFP4_BLOCK, NVFP4_BLOCK
from ep_plugin.formats import WeightFormat, fp8_block, fp8_channel, int4, mxfp4, nvfp4
from ep_plugin.text import printable

_BLOCK = [FP8_BLOCK, FP8_BLOCK]
_MODELOPT: dict[str, WeightFormat] = {
    "FP8": fp8_channel.PER_TENSOR,
    "NVFP4": nvfp4.FORMAT,
    "W4A16_NVFP4": nvfp4.FORMAT,
}


class _Weights(msgspec.Struct):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: list[int] | str | None = None


class _Group(msgspec.Struct):
    weights: _Weights | None = None
    input_activations: object = None

    def format(self) -> WeightFormat | None:
        if (own := self.weights) is None:
            return None
        kind, has_inputs = (own.type, own.num_bits), self.input_activations is not None
        if kind == ("int", 4) and not has_inputs:
            return _int4(own.group_size, not own.symmetric)
        if kind == ("float", 4) and own.group_size == NVFP4_BLOCK:
            return nvfp4.FORMAT
        is_fp8 = kind == ("float", 8) and has_inputs and own.group_size is None
        return _fp8(own.block_structure, own.strategy == "channel") if is_fp8 else None


class Quantization(msgspec.Struct):
    quant_method: str = "of no named method"
    activation_scheme: str | None = None
    weight_block_size: list[int] | None = None
    bits: object = None  # these two are AWQ's and GPTQ's
    group_size: object = None
    quant_algo: str | None = None  # ModelOpt's
    config_groups: dict[str, _Group | list[str]] | None = None  # compressed-tensors'
    global_quant_config: dict[str, Any] | None = None  # Quark's

    def format(self) -> WeightFormat | None:
        """Or None if the plugin's kernels lack it."""
        match self.quant_method.lower():
            case "fp8" | "deepseek_v4_fp8":
                # A real checkpoint names its scheme, and has one scale for a tensor if it names no
                # block.
                return _fp8(self.weight_block_size or (None if self.activation_scheme else _BLOCK))
            case "awq" | "gptq" as method:
                return _int4(self.group_size, method == "awq") if self.bits == 4 else None
            case "modelopt":
                return _MODELOPT.get((self.quant_algo or "").upper())
            case "compressed-tensors":
                groups = (self.config_groups or {}).values()
                found = [own.format() if isinstance(own, _Group) else None for own in groups]
                return found[0] if len({own and own.word for own in found}) == 1 else None
            case "quark":
                return _quark((self.global_quant_config or {}).get("weight"))
        return None

    def described(self) -> str:
        if self.weight_block_size:
            return f"FP8 with weight_block_size {self.weight_block_size}"
        return printable(f"this kind of quantization {self.quant_method}")


def _fp8(block: object, by_row: bool = False) -> WeightFormat | None:
    if block is None:
        return fp8_channel.FORMAT if by_row else fp8_channel.PER_TENSOR
    return fp8_block.FORMAT if block == _BLOCK else None


def _int4(group: object, has_zero_points: bool) -> WeightFormat | None:
    fits = isinstance(group, int) and group > 0 and group % GROUP_COLS == 0
    return int4.Int4(cast(int, group), has_zero_points) if fits else None


def _quark(weight: object) -> WeightFormat | None:
    match weight:
        case {"dtype": "fp4", "group_size": group} if group == MXFP4_BLOCK:
            return mxfp4.FORMAT
        case {"dtype": "fp8_e4m3", "qscheme": "per_tensor" | "per_channel" as scheme}:
            return _fp8(None, scheme == "per_channel")
        case {"dtype": "fp8_e4m3", "qscheme": "per_block", "block_size": block}:
            return _fp8(block)
    return None

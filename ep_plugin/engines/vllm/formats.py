"""Which of the plugin's weight formats a checkpoint's experts have."""

import re
from typing import Any

import torch
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.utils.quant_utils import is_layer_skipped

from ep_plugin.engines.vllm.support import refuse_any
from ep_plugin.errors import LoadError
from ep_plugin.formats import WeightFormat, dense, fp8_block, mxfp4
from ep_plugin.ops.device import describe


class ForeignFormat(LoadError):
    """The plugin's kernels cannot run these weights, on this device or shard. vLLM's may."""


def _foreign_if(*cases: tuple[object, str, str]) -> None:
    for applies, what, fix in cases:
        if applies:
            raise ForeignFormat(
                f"{what} is not supported by the plugin's experts. {fix}, "
                """or set "experts": "engine" to run vLLM's."""
            )


def weight_format(prefix: str, quant_config: Any, moe: Any) -> WeightFormat:
    if quant_config is None:
        return dense.FORMAT
    name = quant_config.get_name()
    v4 = name == "deepseek_v4_fp8"  # a subclass of Fp8Config, and another one on GPUs
    fix = "Use BF16, FP8 with 128x128 blocks, DeepSeek V4's MXFP4, or the path of a .gguf file"
    _foreign_if(
        (type(quant_config) is not Fp8Config and not v4, f"quantization {name}", fix),
        (quant_config.online_quantization_config is not None, "online quantization", fix),
    )
    if is_layer_skipped(
        prefix=prefix,
        ignored_layers=quant_config.ignored_layers,
        fused_mapping=quant_config.packed_modules_mapping,
        match_mode=quant_config.ignored_layers_match_mode,
    ):
        return dense.FORMAT

    block, stored = quant_config.weight_block_size, quant_config.store_dtype
    _foreign_if(
        (stored not in (None, "fp8"), f"storing experts as {stored}", fix),
        (tuple(block or ()) != fp8_block.FORMAT.block, f"FP8 with weight_block_size {block}", fix),
    )
    if v4 and quant_config.expert_dtype == "fp4":
        algorithm, hidden = quant_config.moe_quant_algo, moe.hidden_dim
        _foreign_if(
            (algorithm not in ("", "MXFP4"), f"storing experts as {algorithm}", fix),
            (hidden % mxfp4.GROUP, f"MXFP4 with a hidden size of {hidden}", fix),
        )
        _check_shard(mxfp4.FORMAT, moe)
        return mxfp4.FORMAT
    _check_shard(fp8_block.FORMAT, moe)
    if problem := fp8_block.FORMAT.why_not(describe(torch.device(moe.device))):
        raise ForeignFormat(f'{problem}. Use a BF16 checkpoint, or set "experts": "engine".')
    return fp8_block.FORMAT


def _check_shard(format: WeightFormat, moe: Any) -> None:
    whole, shard = moe.intermediate_size, moe.intermediate_size_per_partition
    name, block, sizes = format.word.upper(), max(format.block), format.tp_sizes(whole)
    _foreign_if(
        (not sizes, f"{name} with an intermediate size of {whole}", "Use a BF16 checkpoint"),
        (
            shard % block,
            f"cutting {name} blocks of {block} into shards of {shard} with -tp {moe.tp_size}",
            f"Add --enable-expert-parallel, or choose -tp from {sizes}",
        ),
    )


def check_one_format(config: Any, prefix: str, quant_config: Any, moe: Any) -> None:
    """EPLB moves all layers of a model through one buffer, shaped as the first. Draft layers
    are a model of their own."""
    number = re.search(r"\d+", prefix)
    if number is None or not moe.moe_parallel_config.enable_eplb:
        return
    model = config.model_config.hf_text_config
    in_draft = int(number[0]) >= model.num_hidden_layers  # as DeepSeek numbers them
    index = model.num_hidden_layers if in_draft else getattr(model, "first_k_dense_replace", 0)
    first = prefix.replace(number[0], str(index), 1)
    refuse_any(
        (
            weight_format(first, quant_config, moe) != weight_format(prefix, quant_config, moe),
            f"EPLB with only one of {first} and {prefix} quantized",
            "Remove --enable-eplb",
        )
    )

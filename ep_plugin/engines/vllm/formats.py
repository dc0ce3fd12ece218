"""Which of the plugin's weight formats a layer's experts have, or why vLLM's kernels run them."""

import re
from contextlib import suppress
from typing import Any

import torch
from vllm import envs
from vllm.config.quantization import QuantizationConfigArgs, QuantSpec
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.utils.quant_utils import is_layer_skipped

from ep_plugin.engines.vllm import measuring, schemes, support, versions
from ep_plugin.engines.vllm.prediction import why_engine
from ep_plugin.engines.vllm.schemes import Scheme
from ep_plugin.engines.vllm.worker import state_of
from ep_plugin.errors import LoadError
from ep_plugin.formats import WeightFormat, dense, fp8_block, mxfp4
from ep_plugin.ops.device import describe
from ep_plugin.options import Options
from ep_plugin.runtime.planning import GPTQ, ExpertSpec, why_passed_over, why_unmeasured

_USE_ANOTHER = "Use a checkpoint in BF16, FP8, INT4, NVFP4 or MXFP4, or the path of a .gguf file"


class ForeignFormat(LoadError):
    """The plugin's kernels cannot run these weights, on this device or shard. vLLM's may."""


def _foreign(what: str, fix: str) -> ForeignFormat:
    return ForeignFormat(
        f"{what} is not supported by the plugin's experts. {fix}, "
        """or set "experts": "engine" to run vLLM's."""
    )


def choose_experts(
    config: Any, options: Options, layer: Any, prefix: str, quant_config: Any, moe: Any
) -> WeightFormat | Scheme | str:
    """The format in which the plugin's kernels run, or why vLLM's do. Not for a GGUF."""
    insists = options.experts == "plugin"
    if insists:
        support.require_our_experts(config, layer, moe, 'Set "experts": "auto"')
    lacking, backend = support.what_our_experts_lack(layer, moe), config.kernel_config.moe_backend
    reason = why_engine(options, lacking, envs.VLLM_BATCH_INVARIANT, backend)
    if reason := reason or (None if insists else _why_shared_as_processed(config)):
        with suppress(ForeignFormat):
            check_one_format(config, layer, prefix, quant_config, moe)
        return reason
    try:
        choice = weight_format(layer, prefix, quant_config, moe)
        check_one_format(config, layer, prefix, quant_config, moe)
    except ForeignFormat as error:
        if insists:
            raise
        return str(error.args[0]).partition(". ")[0]  # without the fix
    return choice if insists else _why_not_by_default(config, options, layer, choice) or choice


def _why_not_by_default(
    config: Any, options: Options, layer: Any, ours: WeightFormat | Scheme
) -> str | None:
    """A trial decides wherever any rank of the layer needs one."""
    moe, format = layer.moe_config, format_of(ours)
    sizes = (moe.hidden_dim, moe.intermediate_size_per_partition)
    variant = GPTQ if isinstance(ours, schemes.Gptq) else format.word
    spec = ExpertSpec(format.name, *sizes, str(moe.in_dtype).removeprefix("torch."), None, variant)
    gpu = describe(torch.device(moe.device))
    if reason := why_passed_over(spec, gpu):
        return reason
    gpus = (gpu, *state_of(config).other_gpus(options))
    reasons = (why_unmeasured(spec, each) for each in gpus)
    if unmeasured := next(filter(None, reasons), None):
        layer.trial = measuring.measure(config, options, layer, ours, unmeasured)
        return None if layer.trial.verdict.ours else str(layer.trial.verdict.reason)
    return None


def _why_shared_as_processed(config: Any) -> str | None:
    """These pass weights from one process to another in the layout of vLLM's kernels."""
    if (load_format := config.load_config.load_format) in ("ipc_cache", "model_share"):
        return f"--load-format {load_format}"
    return "--model-share-config" if versions.exports_its_weights(config) else None


def format_of(choice: WeightFormat | Scheme) -> WeightFormat:
    return choice.format if isinstance(choice, Scheme) else choice


def weight_format(layer: Any, prefix: str, quant_config: Any, moe: Any) -> WeightFormat | Scheme:
    """A format by itself is of a checkpoint that has the plugin's own layout and names."""
    if quant_config is None:
        return dense.FORMAT
    name = quant_config.get_name()
    v4 = name == "deepseek_v4_fp8"  # a subclass of Fp8Config, and another one on GPUs
    if v4 or (type(quant_config) is Fp8Config and quant_config.weight_block_size):
        choice: WeightFormat | Scheme = _as_deepseek_has_it(prefix, quant_config, v4)
    elif name in schemes.CONFIGS:
        choice = _as_vllm_loads_it(layer, prefix, quant_config)
    else:
        raise _foreign(f"quantization {name}", _USE_ANOTHER)
    format = format_of(choice)
    if format.unit != (1, 1) and moe.hidden_dim % format.block[1]:
        raise _foreign(f"{_name(format)} with a hidden size of {moe.hidden_dim}", _USE_ANOTHER)
    _check_shard(format, moe)
    if problem := format.why_not(describe(torch.device(moe.device))):
        raise ForeignFormat(f'{problem}. Use a BF16 checkpoint, or set "experts": "engine".')
    return choice


def _as_vllm_loads_it(layer: Any, prefix: str, quant_config: Any) -> WeightFormat | Scheme:
    if quant_config.online_quantization_config is not None:
        raise _foreign("online quantization", "Remove --quantization-config")
    found = schemes.find_scheme(layer, prefix, quant_config)
    if isinstance(found, str):
        raise _foreign(found, _USE_ANOTHER)
    if isinstance(found, Scheme) and found.coarser_activations and envs.VLLM_STRICT_QUANT_SCHEME:
        raise _foreign("VLLM_STRICT_QUANT_SCHEME with this checkpoint's activations", "Unset it")
    return found


def _as_deepseek_has_it(prefix: str, quant_config: Any, v4: bool) -> WeightFormat:
    fp4, online = v4 and quant_config.expert_dtype == "fp4", quant_config.online_quantization_config
    if online is not None and not (fp4 and _only_asks_for_bf16(online.args)):
        raise _foreign("online quantization", _USE_ANOTHER)
    if is_layer_skipped(
        prefix=prefix,
        ignored_layers=quant_config.ignored_layers,
        fused_mapping=quant_config.packed_modules_mapping,
        match_mode=quant_config.ignored_layers_match_mode,
    ):
        return dense.FORMAT

    block, stored = quant_config.weight_block_size, quant_config.store_dtype
    if stored not in (None, "fp8"):
        raise _foreign(f"storing experts as {stored}", _USE_ANOTHER)
    if tuple(block or ()) != fp8_block.FORMAT.block:
        raise _foreign(f"FP8 with weight_block_size {block}", _USE_ANOTHER)
    if not fp4:
        return fp8_block.FORMAT
    if quant_config.moe_quant_algo not in ("", "MXFP4"):
        raise _foreign(f"storing experts as {quant_config.moe_quant_algo}", _USE_ANOTHER)
    return mxfp4.WITH_FP8 if online is None else mxfp4.FORMAT


def _only_asks_for_bf16(args: QuantizationConfigArgs) -> bool:
    """vLLM gives V4's MXFP4 experts FP8 activations, unless `moe.activation` is set to null."""
    bf16 = QuantizationConfigArgs(moe=QuantSpec(activation=None))
    return bool(args == bf16 and "activation" in args.moe.fields_set)


def _name(format: WeightFormat) -> str:
    return format.word.partition("_")[0].upper()


def _check_shard(format: WeightFormat, moe: Any) -> None:
    whole, shard = moe.intermediate_size, moe.intermediate_size_per_partition
    name, block, sizes = _name(format), max(format.block), format.tp_sizes(whole)
    if not sizes:
        raise _foreign(f"{name} with an intermediate size of {whole}", "Use a BF16 checkpoint")
    if shard % block:
        raise _foreign(
            f"cutting {name} blocks of {block} into shards of {shard} with -tp {moe.tp_size}",
            f"Add --enable-expert-parallel, or choose -tp from {sizes}",
        )


def check_one_format(config: Any, layer: Any, prefix: str, quant_config: Any, moe: Any) -> None:
    """EPLB moves all layers of a model through one buffer, shaped as the first. Draft layers
    are a model of their own."""
    number = re.search(r"\d+", prefix)
    if number is None or not moe.moe_parallel_config.enable_eplb:
        return
    if not versions.eplb_moves_experts(config.parallel_config):
        return
    model = config.model_config.hf_text_config
    in_draft = int(number[0]) >= model.num_hidden_layers  # as DeepSeek numbers them
    index = model.num_hidden_layers if in_draft else getattr(model, "first_k_dense_replace", 0)
    first = prefix.replace(number[0], str(index), 1)
    is_built = first in config.compilation_config.static_forward_context
    if not (is_built or isinstance(quant_config, Fp8Config)):
        return  # it may have no experts, and a list of quantized layers would then lack it
    choices = (weight_format(layer, name, quant_config, moe) for name in (first, prefix))
    if len({format_of(choice).word for choice in choices}) > 1:
        raise support.unsupported(
            f"EPLB with only one of {first} and {prefix} quantized", "Remove --enable-eplb"
        )

"""What the plugin cannot serve correctly, each refused by name before any weight is loaded."""

import re
from typing import Any

import torch
from vllm import envs
from vllm.config import CompilationMode
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.utils.quant_utils import is_layer_skipped

from ep_plugin.errors import LoadError
from ep_plugin.experts import routes
from ep_plugin.ops import extension
from ep_plugin.ops.device import describe
from ep_plugin.ops.pairs import MAX_LOCAL_EXPERTS
from ep_plugin.options import Options
from ep_plugin.reference import FP8_BLOCK

# What vLLM picks by itself. Its buffers go unused, and it changes nothing about the layer.
_DEFAULT_ALL2ALL = ("allgather_reducescatter", "flashinfer_nvlink_one_sided")


def refuse_any(*cases: tuple[object, str, str]) -> None:
    for applies, what, mend in cases:
        if applies:
            raise LoadError(f"{what} is not supported. {mend}, or leave the ep_plugin flag out.")


def check_engine(config: Any) -> None:
    parallel, device = config.parallel_config, config.device_config.device_type
    offload = config.offload_config
    refuse_any(
        (device not in ("cuda", "cpu"), f"device {device}", "Use a CUDA or ROCm GPU"),
        (
            parallel.data_parallel_size > 1 and not parallel.enable_expert_parallel,
            "data parallelism without expert parallelism",
            "Add --enable-expert-parallel",
        ),
        (config.lora_config is not None, "LoRA", "Remove --enable-lora"),
        (
            # EPLB would write to a copy of the weights that the next step replaces.
            parallel.enable_eplb
            and (offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size),
            "EPLB with offloaded weights",
            "Remove --enable-eplb, or --cpu-offload-gb and --offload-group-size",
        ),
        (parallel.use_ubatching, "dual-batch overlap", "Remove --enable-dbo and --ubatch-size"),
        (parallel.enable_elastic_ep, "elastic EP", "Remove --enable-elastic-ep"),
        (parallel.enable_fault_tolerance, "fault tolerance", "Remove --enable-fault-tolerance"),
        (parallel.pipeline_parallel_size > 1, "pipeline parallelism", "Use -tp or -dp instead"),
        (
            parallel.prefill_context_parallel_size > 1,
            "prefill context parallelism",
            "Remove --prefill-context-parallel-size",
        ),
        (
            parallel.all2all_backend not in _DEFAULT_ALL2ALL,
            f"--all2all-backend {parallel.all2all_backend} beside the plugin's own transport",
            "Remove it",
        ),
        (
            config.kernel_config.moe_backend != "auto",
            f"--moe-backend {config.kernel_config.moe_backend} beside the plugin's own experts",
            "Remove it",
        ),
        (config.kernel_config.monokernel, "--monokernel", "Remove it"),
        (config.model_config.enable_sleep_mode, "sleep mode", "Remove --enable-sleep-mode"),
        (envs.VLLM_BATCH_INVARIANT, "VLLM_BATCH_INVARIANT", "Unset it"),
        (
            device == "cpu" and config.compilation_config.mode != CompilationMode.NONE,
            "torch.compile on the CPU",
            "Add --enforce-eager",
        ),
    )
    check_sequence_parallelism(config)
    if device == "cuda":
        extension.load()


def check_sequence_parallelism(config: Any) -> None:
    """vLLM's DeepSeek tells by the row count whether a batch is split over the TP ranks, and so
    gives wrong tokens for a batch of one. Compiled, it keeps the branch of a larger batch."""
    refuse_any(
        (
            config.parallel_config.use_sequence_parallel_moe
            and config.compilation_config.mode != CompilationMode.VLLM_COMPILE,
            "DP with TP without torch.compile, where vLLM gets a step of one token wrong,",
            "Use only one of -dp and -tp, or on a GPU remove --enforce-eager and -cc.mode",
        )
    )


def check_layer(layer: Any, moe: Any) -> None:
    other_model = "Serve a DeepSeek V2, V3 or R1 model"
    refuse_any(
        (moe.activation.value != "silu", f"activation {moe.activation.value}", other_model),
        (
            moe.swiglu_alpha not in (None, 1) or moe.swiglu_beta not in (None, 0),
            "SwiGLU with alpha or beta",
            other_model,
        ),
        (moe.has_bias, "an expert bias", other_model),
        (layer.apply_router_weight_on_input, "a router weight on the input", other_model),
        (
            layer.expert_map_manager.num_fused_shared_experts,
            "fusing the shared experts into the routed ones",
            "Set VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS=0",
        ),
        (
            not moe.ep_size <= moe.num_experts <= moe.ep_size * MAX_LOCAL_EXPERTS,
            f"spreading {moe.num_experts} experts over {moe.ep_size} rank(s)",
            f"Give each rank 1 to {MAX_LOCAL_EXPERTS}",
        ),
    )


def check_placement(config: Any, layer: Any, moe: Any) -> None:
    """vLLM's weight filter skips experts by the placement asked for, also where the layer has
    fallen back to another. Those that it skips wrongly stay uninitialized, with no error."""
    parallel = config.parallel_config
    filters = parallel.enable_ep_weight_filter and moe.ep_size > 1 and not parallel.enable_eplb
    asked, used = parallel.expert_placement_strategy, layer.expert_placement_strategy
    refuse_any(
        (
            filters and asked != used,
            f"--enable-ep-weight-filter with {asked} placement, where vLLM falls back to {used},",
            "Remove --expert-placement-strategy",
        )
    )


def check_one_format(config: Any, prefix: str, quant_config: Any, moe: Any) -> None:
    """EPLB moves all layers of a model through one buffer, shaped as the first. Draft layers
    follow the target's in number, and are a model of their own."""
    number = re.search(r"\d+", prefix)
    if number is None or not moe.moe_parallel_config.enable_eplb:
        return
    model = config.model_config.hf_text_config
    is_draft = int(number[0]) >= model.num_hidden_layers
    index = model.num_hidden_layers if is_draft else getattr(model, "first_k_dense_replace", 0)
    first = prefix.replace(number[0], str(index), 1)
    refuse_any(
        (
            weight_format(first, quant_config, moe) != weight_format(prefix, quant_config, moe),
            f"EPLB with only one of {first} and {prefix} in FP8",
            "Remove --enable-eplb",
        )
    )


def resolve_grouped_mmid(options: Options, device: torch.device) -> routes.Setting:
    try:
        setting = routes.resolve_setting(options.grouped_mmid)
    except ValueError as error:
        raise LoadError(str(error)) from None
    insisted = setting == "on" and device.type == "cuda"
    if insisted and (problem := routes.why_not_grouped(describe(device))):
        raise LoadError(f'{problem}. Leave grouped_mmid at "auto", and {routes.VARIABLE} unset.')
    return setting


def weight_format(prefix: str, quant_config: Any, moe: Any) -> str:
    """The ExpertMatrix format of this layer's weights."""
    if quant_config is None:
        return "dense"
    mend = "Use a BF16 checkpoint, one in FP8 with 128x128 blocks, or the path of a .gguf file"
    refuse_any(
        (type(quant_config) is not Fp8Config, f"quantization {quant_config.get_name()}", mend),
        (quant_config.online_quantization_config is not None, "online quantization", mend),
    )
    if is_layer_skipped(
        prefix=prefix,
        ignored_layers=quant_config.ignored_layers,
        fused_mapping=quant_config.packed_modules_mapping,
        match_mode=quant_config.ignored_layers_match_mode,
    ):
        return "dense"

    block, stored = quant_config.weight_block_size, quant_config.store_dtype
    whole, shard = moe.intermediate_size, moe.intermediate_size_per_partition
    sizes = [tp for tp in range(1, whole + 1) if whole % (tp * FP8_BLOCK) == 0]
    refuse_any(
        (stored not in (None, "fp8"), f"storing experts as {stored}", mend),
        (list(block or ()) != [FP8_BLOCK] * 2, f"FP8 with weight_block_size {block}", mend),
        (not sizes, f"FP8 with an intermediate size of {whole}", "Use a BF16 checkpoint"),
        (
            shard % FP8_BLOCK,
            f"cutting FP8 blocks of {FP8_BLOCK} into shards of {shard} with -tp {moe.tp_size}",
            f"Add --enable-expert-parallel, or choose -tp from {sizes}",
        ),
    )
    if problem := describe(torch.device(moe.device)).why_no_fp8():
        raise LoadError(f"{problem}. Use a BF16 checkpoint, or leave the ep_plugin flag out.")
    return "fp8_block"

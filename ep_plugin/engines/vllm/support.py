"""What the plugin cannot serve correctly, each refused by name before any weight is loaded."""

from typing import Any

import torch
from vllm import envs
from vllm.config import CompilationMode, VllmConfig
from vllm.config.kernel import MEGA_MOE_BACKENDS
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig

from ep_plugin.abi import MAX_LOCAL_EXPERTS
from ep_plugin.errors import LoadError
from ep_plugin.experts import routes
from ep_plugin.ops import extension
from ep_plugin.ops.device import describe
from ep_plugin.options import Options

# What vLLM picks by itself. Its buffers go unused, and it changes nothing about the layer.
_DEFAULT_ALL2ALL = ("allgather_reducescatter", "flashinfer_nvlink_one_sided")


def unsupported(what: str, fix: str) -> LoadError:
    return LoadError(f"{what} is not supported. {fix}, or leave the ep_plugin flag out.")


def check_engine(config: VllmConfig) -> None:
    parallel, device = config.parallel_config, config.device_config.device_type
    offload, backend = config.offload_config, config.kernel_config.moe_backend
    if device not in ("cuda", "cpu"):
        raise unsupported(f"device {device}", "Use a CUDA or ROCm GPU")
    if parallel.data_parallel_size > 1 and not parallel.enable_expert_parallel:
        raise unsupported(
            "data parallelism without expert parallelism", "Add --enable-expert-parallel"
        )
    if config.lora_config is not None:
        raise unsupported("LoRA", "Remove --enable-lora")
    # EPLB would write to a copy of the weights that the next step replaces.
    if parallel.enable_eplb and (offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size):
        raise unsupported(
            "EPLB with offloaded weights",
            "Remove --enable-eplb, or --cpu-offload-gb and --offload-group-size",
        )
    if parallel.use_ubatching:
        raise unsupported("dual-batch overlap", "Remove --enable-dbo and --ubatch-size")
    if parallel.enable_elastic_ep:
        raise unsupported("elastic EP", "Remove --enable-elastic-ep")
    if parallel.enable_fault_tolerance:
        raise unsupported("fault tolerance", "Remove --enable-fault-tolerance")
    if parallel.pipeline_parallel_size > 1:
        raise unsupported("pipeline parallelism", "Use -tp or -dp instead")
    if parallel.prefill_context_parallel_size > 1:
        raise unsupported("prefill context parallelism", "Remove --prefill-context-parallel-size")
    # These have a layout or a transport of their own.
    if backend in (*MEGA_MOE_BACKENDS, "aiter_mega_moe") or backend.startswith("batched_"):
        raise unsupported(
            f"--moe-backend {backend} behind the plugin's transport", "Choose another"
        )
    if parallel.all2all_backend not in _DEFAULT_ALL2ALL:
        raise unsupported(
            f"--all2all-backend {parallel.all2all_backend} beside the plugin's own transport",
            "Remove it",
        )
    if config.kernel_config.monokernel:
        raise unsupported("--monokernel", "Remove it")
    if config.model_config.enable_sleep_mode:
        raise unsupported("sleep mode", "Remove --enable-sleep-mode")
    if envs.VLLM_BATCH_INVARIANT and parallel.enable_eplb:
        raise unsupported(
            "VLLM_BATCH_INVARIANT with EPLB, which changes the rank that sums an expert's result,",
            "Remove --enable-eplb",
        )
    if device == "cpu" and config.compilation_config.mode != CompilationMode.NONE:
        raise unsupported("torch.compile on the CPU", "Add --enforce-eager")
    check_sequence_parallelism(config)
    if device == "cuda":
        extension.load()


def check_sequence_parallelism(config: VllmConfig) -> None:
    """vLLM's DeepSeek tells by the row count whether a batch is split over the TP ranks, and so
    gives wrong tokens for a batch of one. Compiled, it keeps the branch of a larger batch.
    V4 is never compiled on CUDA, and has no such fault."""
    if (
        config.parallel_config.use_sequence_parallel_moe
        and config.model_config.hf_text_config.model_type != "deepseek_v4"
        and config.compilation_config.mode != CompilationMode.VLLM_COMPILE
    ):
        raise unsupported(
            "DP with TP without torch.compile, where vLLM gets a step of one token wrong,",
            "Use only one of -dp and -tp, or on a GPU remove --enforce-eager and -cc.mode",
        )


def check_layer(layer: Any, moe: FusedMoEConfig) -> None:
    if layer.expert_map_manager.num_fused_shared_experts:
        raise unsupported(
            "fusing the shared experts into the routed ones",
            "Set VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS=0",
        )
    if not moe.ep_size <= moe.num_experts <= moe.ep_size * MAX_LOCAL_EXPERTS:
        raise unsupported(
            f"spreading {moe.num_experts} experts over {moe.ep_size} rank(s)",
            f"Give each rank 1 to {MAX_LOCAL_EXPERTS}",
        )


def what_our_experts_lack(layer: Any, moe: FusedMoEConfig) -> str | None:
    cases = (
        (moe.activation.value != "silu", f"activation {moe.activation.value}"),
        (
            moe.swiglu_alpha not in (None, 1) or moe.swiglu_beta not in (None, 0),
            "SwiGLU with alpha or beta",
        ),
        (moe.has_bias, "an expert bias"),
        (layer.apply_router_weight_on_input, "a router weight on the input"),
    )
    return next((what for applies, what in cases if applies), None)


def require_our_experts(config: VllmConfig, layer: Any, moe: FusedMoEConfig, fix: str) -> None:
    backend, lacking = config.kernel_config.moe_backend, what_our_experts_lack(layer, moe)
    ours = "with the plugin's experts"
    if backend != "auto":
        raise unsupported(f"--moe-backend {backend} {ours}", f"{fix}, or remove it")
    if envs.VLLM_BATCH_INVARIANT:
        raise unsupported(
            f"VLLM_BATCH_INVARIANT {ours}, which choose kernels by batch size,",
            f"{fix}, or unset it",
        )
    if lacking:
        raise unsupported(f"{lacking} {ours}", fix)


def check_gguf(config: VllmConfig, options: Options, layer: Any, moe: FusedMoEConfig) -> None:
    """vllm-gguf-plugin's experts know neither an expert map nor masked ids."""
    if options.experts == "engine":
        raise unsupported('"experts": "engine" with a GGUF', 'Use "auto"')
    require_our_experts(config, layer, moe, "Serve a safetensors checkpoint")


def check_quantizing_load(config: VllmConfig) -> None:
    """A method that quantizes as it loads finishes a layer when this rank's last weight arrives,
    and the rank then waits for the others. They would wait for it in the loader's broadcast."""
    name, extra = config.load_config.load_format, config.load_config.model_loader_extra_config
    streams_together = name == "runai_streamer" and extra.get("distributed")
    if name in ("fastsafetensors", "instanttensor") or streams_together:
        raise unsupported(
            f"quantizing while --load-format {name} shares the weights out among the ranks",
            "Use --load-format auto or a quantized checkpoint",
        )


def check_placement(config: VllmConfig, layer: Any, moe: FusedMoEConfig) -> None:
    """vLLM's weight filter skips experts by the placement asked for, also where the layer has
    fallen back to another. Those that it skips wrongly stay uninitialized, with no error."""
    parallel = config.parallel_config
    filters = parallel.enable_ep_weight_filter and moe.ep_size > 1 and not parallel.enable_eplb
    asked, used = parallel.expert_placement_strategy, layer.expert_placement_strategy
    if filters and asked != used:
        raise unsupported(
            f"--enable-ep-weight-filter with {asked} placement, where vLLM falls back to {used},",
            "Remove --expert-placement-strategy",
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

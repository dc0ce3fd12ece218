"""What would give wrong results, or leaves the plugin nothing to do. Each is refused by name."""

from typing import Any

import torch
from vllm import envs
from vllm.config import CompilationMode, VllmConfig
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig

from ep_plugin.engines.vllm import versions
from ep_plugin.engines.vllm.layers import ignores_expert_map, kernels_of
from ep_plugin.errors import LoadError
from ep_plugin.experts import routes
from ep_plugin.ops import extension
from ep_plugin.ops.device import describe
from ep_plugin.options import Options


def unsupported(what: str, fix: str) -> LoadError:
    return LoadError(f"{what} is not supported. {fix}, or leave the ep_plugin flag out.")


def check_engine(config: VllmConfig) -> None:
    """What needs no layer to be built."""
    for check in ENGINE_CHECKS:
        check(config)


def check_device(config: VllmConfig) -> None:
    device = config.device_config.device_type
    if device not in ("cuda", "cpu"):
        raise unsupported(f"device {device}", "Use a CUDA or ROCm GPU")
    if device == "cuda":
        extension.load()


def check_model(config: VllmConfig) -> None:
    if not config.model_config.is_moe:
        raise LoadError(
            "the flag is on, but this model has no MoE layer. Serve an MoE model, or leave the "
            "ep_plugin flag out."
        )


def offloads(config: VllmConfig) -> bool:
    offload = config.offload_config
    return bool(offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size)


def check_offloading(config: VllmConfig) -> None:
    """EPLB would write to a copy of the weights that the next step replaces."""
    if offloads(config) and versions.eplb_moves_experts(config.parallel_config):
        raise unsupported(
            "EPLB with offloaded weights",
            "Remove --enable-eplb, or --cpu-offload-gb and --offload-group-size",
        )


def check_sequence_parallelism(config: VllmConfig) -> None:
    """Where vLLM guesses, a batch of one gets wrong tokens. Compiled, it keeps the branch of a
    larger batch."""
    model = config.model_config
    inner = model.hf_text_config.architectures or ()
    if (
        config.parallel_config.use_sequence_parallel_moe
        and config.compilation_config.mode != CompilationMode.VLLM_COMPILE
        and versions.guesses_sequence_parallelism([*model.architectures, *inner])
    ):
        raise unsupported(
            "DP with TP without torch.compile, where vLLM gets a step of one token wrong,",
            "Use vLLM 0.36, use only one of -dp and -tp, or on a GPU remove --enforce-eager and "
            "-cc.mode",
        )


def check_pipeline(config: VllmConfig) -> None:
    """The first stage reads a sampled token as many steps later as there are stages. Only the async
    scheduler waits that long with the request's next step. The other one does so by chance: under
    DP, where it skips no idle step, and with two stages, as it never skips the first."""
    parallel, stages = config.parallel_config, config.parallel_config.pipeline_parallel_size
    waits = config.scheduler_config.async_scheduling or parallel.data_parallel_size > 1
    if stages > 2 and not waits and config.model_config.runner_type == "generate":
        fix = "Use -pp 2, as vLLM has no async scheduling on the CPU"
        if config.device_config.device_type != "cpu":
            fix = "Serve with --async-scheduling, or use -pp 2"
        raise LoadError(
            f"with {stages} pipeline stages and no async scheduling, vLLM gives wrong tokens, also "
            f"without the plugin. {fix}."
        )


ENGINE_CHECKS = (
    check_device,
    check_model,
    check_offloading,
    check_sequence_parallelism,
    check_pipeline,
)


def check_kept_kernels(layer: Any) -> None:
    if layer._expert_map is not None and ignores_expert_map(kernels_of(layer.quant_method)):
        raise LoadError(
            "this layer stays on vLLM's own path, where the CPU's experts give wrong results with "
            "expert parallelism. Remove --enable-expert-parallel."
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


def refuse_kept_gguf(kept: str | None) -> None:
    """vllm-gguf-plugin's experts know neither an expert map nor masked ids."""
    if kept:
        raise LoadError(
            f"only the plugin's experts can run a GGUF, and they do not work with {kept}. Leave "
            "that out, or serve a safetensors checkpoint."
        )


def check_gguf(
    config: VllmConfig, options: Options, layer: Any, moe: FusedMoEConfig, kept: str | None
) -> None:
    refuse_kept_gguf(kept)
    if options.experts == "engine":
        raise unsupported('"experts": "engine" with a GGUF', 'Use "auto"')
    require_our_experts(config, layer, moe, "Serve a safetensors checkpoint")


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

"""Which parts of the MoE layers stay vLLM's, and why.

The plugin replaces what it does better and leaves the rest, so that the flag neither stops nor
slows a server that works without it. Each function gives the reason, or None.
"""

from typing import Any

from vllm import envs
from vllm.config import CompilationMode, VllmConfig
from vllm.config.kernel import MEGA_MOE_BACKENDS

from ep_plugin.abi import MAX_LOCAL_EXPERTS
from ep_plugin.engines.vllm import versions
from ep_plugin.engines.vllm.compatibility import GGUF_FORMAT
from ep_plugin.engines.vllm.prediction import GATHER as GATHER
from ep_plugin.engines.vllm.prediction import asks_for_our_transport, why_hosts_gather
from ep_plugin.engines.vllm.support import refuse_kept_gguf
from ep_plugin.engines.vllm.wording import VLLM
from ep_plugin.errors import LoadError
from ep_plugin.options import Options
from ep_plugin.runtime.planning import check_kept

_AUTO_ON_BLACKWELL = "flashinfer_nvlink_one_sided"  # its buffers may go unused


def why_model_is_kept(config: VllmConfig, options: Options) -> str | None:
    """Why all layers stay on vLLM's own path, with its transport and its experts."""
    parallel, kernels = config.parallel_config, config.kernel_config
    backend, all2all = kernels.moe_backend, parallel.all2all_backend
    dispatches = parallel.enable_expert_parallel and parallel.data_parallel_size > 1
    insists = asks_for_our_transport(options) or options.experts == "plugin"
    may_replace = all2all == GATHER or (all2all == _AUTO_ON_BLACKWELL and insists)
    # These have a layout or a transport of their own.
    stands_alone = backend in (*MEGA_MOE_BACKENDS, "aiter_mega_moe") or backend.startswith(
        "batched_"
    )
    specialized = config.additional_config.get("decode_backend") == "latency_specialized"
    reasons = {
        f"--moe-backend {backend}": stands_alone,
        f"--all2all-backend {all2all}": dispatches and not may_replace,
        "dual-batch overlap": parallel.use_ubatching,
        "elastic EP": parallel.enable_elastic_ep,
        "fault tolerance": parallel.enable_fault_tolerance,
        "prefill context parallelism": parallel.prefill_context_parallel_size > 1,
        "EPLB's initial_placement": versions.eplb_has_a_plan(parallel),
        "--monokernel": kernels.monokernel or specialized,
        # A move changes the rank that sums an expert's result, and so the bits of our combine.
        "VLLM_BATCH_INVARIANT with EPLB": envs.VLLM_BATCH_INVARIANT and parallel.enable_eplb,
        "torch.compile on the CPU, which also hides the layers from the metrics": is_traced(config),
    }
    return ", and ".join(reason for reason, applies in reasons.items() if applies) or None


def check_options(config: VllmConfig, options: Options) -> None:
    """Before any layer, as a model that is kept may build none that the plugin sees."""
    parallel = config.parallel_config
    if reason := why_model_is_kept(config, options):
        if config.model_config.quantization == GGUF_FORMAT:
            refuse_kept_gguf(reason)
        check_kept(options, reason, parallel.data_parallel_size > 1, VLLM)
    if (
        options.wire in ("fp8", "fp4")
        and parallel.data_parallel_size > 1
        and not parallel.enable_expert_parallel
    ):
        raise LoadError(
            f'"wire": "{options.wire}" cannot take effect, as vLLM carries the tokens of DP '
            "without EP. Leave it out, or add --enable-expert-parallel."
        )


def why_layer_is_kept(moe: Any, fused_shared_experts: int) -> str | None:
    """The same for one layer, whose configuration is `moe`."""
    spread = moe.ep_size <= moe.num_experts <= moe.ep_size * MAX_LOCAL_EXPERTS
    reasons = {
        "LoRA": moe.is_lora_enabled,
        "shared experts fused into the routed ones": fused_shared_experts,
        "sequence parallelism without DP": moe.sp_size > 1 and moe.dp_size == 1,
        f"{moe.num_experts} experts on {moe.ep_size} rank(s)": not spread,
    }
    return ", and ".join(reason for reason, applies in reasons.items() if applies) or None


def why_vllm_gathers(config: VllmConfig, options: Options, nvidia_hosts: int) -> str | None:
    """Why vLLM's all-gather and reduce-scatter carry the tokens, whoever's experts run.
    `nvidia_hosts` counts those that a layer's ranks are on, and is 0 with other devices."""
    parallel = config.parallel_config
    if parallel.data_parallel_size == 1:
        return None
    if not parallel.enable_expert_parallel:
        return "without EP every rank needs every token"
    if parallel.all2all_backend != GATHER:  # whose collectives are then not there
        return None
    return why_hosts_gather(options, nvidia_hosts, envs.VLLM_BATCH_INVARIANT)


def wraps_vllms_experts(config: VllmConfig, gathers: bool) -> bool:
    """Whether vLLM's experts run inside the plugin's layer. Otherwise nothing of a layer that has
    them would be ours, and it is kept."""
    parallel = config.parallel_config
    if gathers or not parallel.enable_expert_parallel:
        return False
    # vLLM's loaders do not follow EPLB's moves, and its experts for the CPU know no expert map.
    needs_help = parallel.enable_eplb or config.device_config.device_type == "cpu"
    return bool(parallel.data_parallel_size > 1 or needs_help)


def is_traced(config: VllmConfig) -> bool:
    """On a GPU, torch.compile does not look into the layers."""
    on_cpu = config.device_config.device_type == "cpu"
    return bool(on_cpu and config.compilation_config.mode != CompilationMode.NONE)

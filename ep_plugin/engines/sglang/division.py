"""Which parts of a server's MoE layers are the plugin's. This imports neither torch nor SGLang."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ep_plugin.options import Options
from ep_plugin.runtime.planning import why_gpu_is_unmeasured

OUR_BACKEND = "customized"  # SGLang's name for an all-to-all that a plugin brings

_MODELS = tuple(f"DeepseekV{version}ForCausalLM" for version in (2, 3, 32, 4))
# These read a checkpoint's own tensors. The others may bring weights that SGLang has rearranged.
_PLAIN_LOADS = (
    *("auto", "safetensors", "pt", "npcache", "dummy", "mistral"),
    *("fastsafetensors", "instanttensor", "runai_streamer"),
)
_PLAIN_RUNNERS = ("auto", "triton", "aiter")  # which take any rows, with ids and weights

# SGLang's own path has each of these built into the layer.
_BUILT_IN = (
    *("enable_two_batch_overlap", "enable_single_batch_overlap"),
    *("enable_lora", "lora_paths", "enable_deterministic_inference", "enable_torch_compile"),
    *("cpu_offload_gb", "enable_paged_experts", "kt_weight_path", "elastic_ep_backend"),
    *("enable_nvidia_megakernel", "enable_amd_monokernel", "enable_prefill_cp"),
    *("enable_symm_mem", "enable_waterfill", "cuda_graph_persistence"),
)
# With these SGLang treats an all-to-all differently, and knows only its own ones.
_NEED_GATHERING = (
    *("enable_eplb", "ep_num_redundant_experts", "ep_dispatch_algorithm"),
    *("expert_distribution_recorder_mode", "enable_return_routed_experts"),
    *("speculative_algorithm", "enforce_shared_experts_fusion", "enable_layernorm_sp"),
)


class Division(NamedTuple):
    why_experts: str  # why SGLang's run. If it is empty, ours run wherever they know the format
    why_gathered: str  # why SGLang gathers the tokens of DP attention, if it does
    dispatches: bool  # over the plugin's transport


def divide(args: Any, model: Any, options: Options, on_rocm: bool, sm: int) -> Division:
    """Of the server's resolved arguments and its ModelConfig. The launcher and every rank ask."""
    whole = next(_why_whole_layer(args, model), "")
    experts = whole or _why_experts(args, options, on_rocm, sm)
    if args.attn_dp_size == 1 or args.moe_a2a_backend not in ("none", OUR_BACKEND):
        return Division(experts, "", False)
    gathered = whole or next(_why_gathered(args, model, options, bool(experts)), "")
    return Division(experts, gathered, not gathered)


def _why_whole_layer(args: Any, model: Any) -> Iterator[str]:
    config = model.hf_config
    if config.architectures[0] not in _MODELS or config.model_type == "deepseek_v41":
        yield f"the plugin's layer is not for {config.model_type}"
    if args.moe_a2a_backend not in ("none", OUR_BACKEND):
        yield f"--moe-a2a-backend {args.moe_a2a_backend}"
    yield from _flags(args, _BUILT_IN)
    if args.offload_group_size > 0:
        yield "--offload-group-size"
    if args.dwdp_size > 1:
        yield "--dwdp-size"
    if args.load_format not in _PLAIN_LOADS:
        yield f"--load-format {args.load_format}"
    if args.weight_cache_mode != "off":
        yield f"--weight-cache-mode {args.weight_cache_mode}"
    if args.startup_weight_load_mode != "serial":  # the self-check would come before the weights
        yield f"--startup-weight-load-mode {args.startup_weight_load_mode}"


def _why_experts(args: Any, options: Options, on_rocm: bool, sm: int) -> str:
    runner = args.moe_runner_backend
    if options.experts == "engine":
        return "requested"
    if args._moe_runner_backend_explicitly_set:
        return f"--moe-runner-backend {runner}"
    return "" if options.experts == "plugin" else why_gpu_is_unmeasured(on_rocm, sm) or ""


def _why_gathered(args: Any, model: Any, options: Options, engine_experts: bool) -> Iterator[str]:
    if args.ep_size != args.tp_size:
        yield "--ep-size is not --tp-size"
    yield from _flags(args, _NEED_GATHERING)
    if args.init_expert_location != "trivial":
        yield "--init-expert-location"
    for size in ("pp_size", "attn_cp_size", "moe_dp_size", "dcp_size"):
        if getattr(args, size) > 1:
            yield _flag(size)
    has_graphs = args.device == "cuda" and args.cuda_graph_config.prefill.backend == "breakable"
    if has_graphs and options.transport == "auto":
        yield "it would turn its prefill graphs off for a plugin's transport"
    if model.quantization not in (None, "fp8"):
        yield f"quantization {model.quantization}"
    if engine_experts and args.moe_runner_backend not in _PLAIN_RUNNERS:
        yield f"--moe-runner-backend {args.moe_runner_backend}"


def _flags(args: Any, names: tuple[str, ...]) -> Iterator[str]:
    return (_flag(name) for name in names if getattr(args, name))


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")

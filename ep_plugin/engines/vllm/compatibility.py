"""Checks that vLLM is the one we know, and registers our layer with it."""

import inspect
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import Any

from ep_plugin.errors import LoadError
from ep_plugin.options import Options

TESTED_SERIES = "0.35"
GGUF_FORMAT = "ep_plugin_gguf"  # our name among vLLM's quantizations and load formats

_CHANGED = (ImportError, AttributeError, TypeError)
_MOE = "vllm.model_executor.layers.fused_moe"
_ROUTED_EXPERTS = f"{_MOE}.routed_experts:RoutedExperts"
_OURS = "ep_plugin.engines.vllm.routed_experts:RoutedExperts"
_METHOD = f"{_MOE}.fused_moe_method_base:FusedMoEMethodBase"
_RUNNER = f"{_MOE}.runner.moe_runner:MoERunner"
_WORKER = "vllm.v1.worker.gpu_worker:Worker"
_CORE = "vllm.v1.engine.core"
_EPLB_MODULE = "vllm.distributed.eplb.eplb_state"
_EPLB = f"{_EPLB_MODULE}:EplbState"
_LOADER = "vllm.model_executor.model_loader"

# The worker's methods that set the model up. Subclasses override them.
STARTING_CALLS = {
    "determine_available_memory",
    "initialize_from_config",
    "compile_or_warm_up_model",
    "extend_kv_cache",
}

# Where the worker that is to warm up can be found, and where an API server takes our middleware.
LOAD_FRAME = f"{_WORKER}.load_model"
MIDDLEWARE_STEP = "vllm.entrypoints.launchers.app:init_entrypoints_middleware"
# Where one of the servers of --data-parallel-multi-port-external-lb runs.
SUPERVISED_FRAME = "vllm.entrypoints.launchers.dp_supervisor:_run_vllm_dp_server"

# What tells why `vllm serve` ends: the command, its wait for several API servers, where the
# supervisor starts its servers, the event loop's signals, and an API server's engine client.
SERVE_COMMAND = "vllm.entrypoints.cli.serve:ServeSubcommand.cmd"
SERVE_WAIT = "vllm.entrypoints.cli.serve:wait_for_completion_or_failure"
SUPERVISOR_START = "vllm.entrypoints.launchers.dp_supervisor:DPSupervisor._start_children"
LOOP_SIGNALS = "uvloop:Loop.add_signal_handler"
ENGINE_CLIENT = "vllm.v1.engine.async_llm:AsyncLLM"

# Where an engine core loads plugins, where it is forked, and where it serves.
CORE_START_FRAME = f"{_CORE}:EngineCore.__init__"
CORE_FORK_FRAME = "vllm.v1.engine.utils:CoreEngineProcManager.__init__"
CORE_LOOP_FRAMES = {f"{_CORE}:{kind}EngineCoreProc.run_busy_loop" for kind in ("", "DP")}

# What the heartbeat looks for on the stacks, as module:qualified name.
STEP_FRAMES = {
    *(f"{_WORKER}.{name}" for name in ("execute_model", "execute_dummy_batch")),
    *(f"{_WORKER}.{name}" for name in ("sample_tokens", "take_draft_token_ids")),
    "vllm.v1.worker.gpu.async_utils:AsyncOutput.get_output",
    f"{_CORE}:EngineCoreProc._process_engine_step",
    f"{_CORE}:DPEngineCoreProc._has_global_unfinished_reqs",
}
SLOW_FRAMES = {
    *(f"{_WORKER}.{name}" for name in ("profile", "save_sharded_state", "reload_weights")),
    *(f"{_WORKER}.{name}" for name in ("update_weights", "finish_weight_update")),
    *(f"vllm.profiler.wrapper:WorkerProfiler.{name}" for name in ("_call_start", "_call_stop")),
    f"{_EPLB}.rearrange",
}
SHUTDOWN_FRAMES = {f"{_WORKER}.shutdown", f"{_CORE}:EngineCore.shutdown"}

# What we override or rely on, much of it private, with the parameters where they matter. A change
# here could give wrong tokens and no error, so `allow_untested` does not waive this check.
_INTERFACE: dict[str, str | None] = {
    **{f"{_WORKER}.{name}": None for name in sorted(STARTING_CALLS)},
    **dict.fromkeys(sorted({*STEP_FRAMES, *SLOW_FRAMES, *SHUTDOWN_FRAMES, *CORE_LOOP_FRAMES})),
    f"{_ROUTED_EXPERTS}._get_quant_method": "self prefix quant_config moe_config",
    f"{_ROUTED_EXPERTS}.expert_map": None,
    f"{_ROUTED_EXPERTS}.weight_loader": (
        "self param loaded_weight weight_name shard_id expert_id return_success"
    ),
    f"{_ROUTED_EXPERTS}.get_expert_weights": "self",
    f"{_ROUTED_EXPERTS}.forward_modular": (
        "self x topk_weights topk_ids shared_experts shared_experts_input"
    ),
    f"{_ROUTED_EXPERTS}._ensure_moe_quant_config_init": "self",
    f"{_MOE}.config:FusedMoEConfig.require_decomposed_backend": None,
    f"{_MOE}.runner.shared_experts:SharedExperts._determine_shared_experts_order": (
        "self hidden_states"
    ),
    f"{_EPLB}.build_initial_global_physical_to_logical_map": (
        "num_routed_experts num_redundant_experts"
    ),
    f"{_METHOD}.supports_eplb": None,
    f"{_ROUTED_EXPERTS}._map_global_expert_id_to_local_expert_id": "self expert_id",
    f"{_EPLB}.rearrange": "self is_profile rank_mapping use_last_expert_load",
    f"{_EPLB}.model_state_cls": None,
    f"{_EPLB}.add_model": "self model model_config model_name",
    f"{_EPLB_MODULE}:EplbModelState._move_to_workspace": "self ep_rank",
    f"{_EPLB_MODULE}:EplbModelState.pending_result": None,
    f"{_EPLB_MODULE}:EplbModelState.rebalanced": None,
    f"{_EPLB_MODULE}:EplbLayerState.logical_to_physical_map": None,
    f"{_WORKER}.reload_weights": "self weights_iterator weights_path is_checkpoint_format",
    f"{_WORKER}.start_weight_update": "self",
    f"{_WORKER}.start_draft_weight_update": "self",
    f"{_WORKER}.has_incomplete_weight_update": "self",
    f"{_WORKER}.save_tensorized_model": None,
    f"{_LOADER}.reload:weight_update_active": None,
    f"{_LOADER}.weight_utils:finalize_model_weights": None,
    "vllm.v1.worker.gpu.eplb_utils:EPLBController.prepare_load": None,
    "vllm.v1.worker.gpu.spec_decode.speculator:DraftModelSpeculator.load_draft_model": None,
    "vllm.v1.executor.multiproc_executor:WorkerProc.worker_busy_loop": None,
    "vllm.distributed.parallel_state:GroupCoordinator.cpu_all_reduce_": None,
    f"{_METHOD}.apply": "self layer x topk_weights topk_ids shared_experts shared_experts_input",
    f"{_METHOD}.create_weights": (
        "self layer num_experts hidden_size intermediate_size_per_partition params_dtype "
        "extra_weight_attrs"
    ),
    f"{_METHOD}.process_weights_after_loading": "self layer",
    f"{_METHOD}.supports_internal_mk": None,
    f"{_RUNNER}._fused_output_is_reduced": None,
    f"{_RUNNER}.do_naive_dispatch_combine": None,
    f"{_MOE}.modular_kernel:FusedMoEKernel.__init__": "self prepare_finalize fused_experts",
    f"{_MOE}.modular_kernel:FusedMoEKernel.output_is_reduced": "self",
    f"{_MOE}.router.base_router:get_moe_padding_mask": "num_tokens",
    f"{_MOE}.router.fused_moe_router:FusedMoERouter.masks_padding": None,
    "vllm.forward_context:ForwardContext.is_padding": None,
    "vllm.forward_context:DPMetadata.num_tokens_across_dp_cpu": None,
    "vllm.forward_context:DPMetadata.get_chunk_sizes_across_dp_rank": "self",
    "vllm.model_executor.custom_op:PluggableLayer.register_oot": None,
    f"{_CORE}:EngineCoreProc._send_engine_dead": "self",
    CORE_FORK_FRAME: None,
    LOAD_FRAME: None,
}

_GGUF_KERNELS = "vllm_gguf_plugin.quantization"
_GGUF_INTERFACE: dict[str, str | None] = {
    "huggingface_hub.errors:StrictDataclassError": None,
    "vllm_gguf_plugin.ops:_CUDA_ENABLED": None,
    f"{_GGUF_KERNELS}:DEQUANT_TYPES": None,
    f"{_GGUF_KERNELS}:fused_mul_mat_gguf": None,
    f"{_GGUF_KERNELS}:apply_gguf_embedding": None,
    f"{_GGUF_KERNELS}.linear:_fused_mul_mat_gguf": "x qweight qweight_type",
    f"{_GGUF_KERNELS}.vocal_embeds:_apply_gguf_embedding": (
        "x qweight qweight_type hidden_size dtype"
    ),
}
_INSTALL_GGUF = (
    "Run `pip install '.[gguf]'` in ep-plugin's source, and `pip install --no-deps "
    "vllm-gguf-plugin==0.0.5`; without --no-deps, pip may replace your torch and vLLM."
)


def take_over(config: Any, options: Options) -> None:
    """From here on vLLM builds our RoutedExperts, which defers to its own where the flag is off."""
    with _known_vllm(options):
        resolve_name("ep_plugin.engines.vllm.support:check_engine")(config)
    register_layer(options)


def register_layer(options: Options) -> None:
    with _known_vllm(options):
        ours = resolve_name(_OURS)
        registry = resolve_name("vllm.model_executor.custom_op:op_registry_oot")

    holder = registry.get("RoutedExperts")
    if holder is None:
        ours.register_oot(ours, name="RoutedExperts")
    elif holder is not ours:
        raise LoadError(
            f"{holder.__module__} has replaced vLLM's RoutedExperts already. Use one of the two "
            "plugins: VLLM_PLUGINS chooses which ones load."
        )


def import_gguf_arguments(options: Options) -> Any:
    """Our gguf.arguments module, once the packages that it imports have been checked."""
    for package in ("gguf", "vllm_gguf_plugin"):
        if find_spec(package) is None:
            raise LoadError(f"serving a GGUF needs {package.replace('_', '-')}. {_INSTALL_GGUF}")
    with _known_vllm(options):
        try:
            for path, parameters in _GGUF_INTERFACE.items():
                _check(path, parameters)
        except _CHANGED as error:
            raise LoadError(
                f"gguf or vllm-gguf-plugin has changed its interface: {error}. {_INSTALL_GGUF}"
            ) from error
        return import_module("ep_plugin.engines.vllm.gguf.arguments")


def is_ours(module: object) -> bool:
    return isinstance(module, resolve_name(_OURS))


def holds_routed_experts(module: object) -> bool:
    return isinstance(module, resolve_name(_ROUTED_EXPERTS))


def same_engine(config: Any, other: Any) -> bool:
    """A draft model's configuration is a shallow copy of its target's, with a new instance_id."""
    return config.device_config is other.device_config


def in_forward_pass() -> bool:
    return bool(resolve_name("vllm.forward_context:is_forward_context_available")())


@contextmanager
def _known_vllm(options: Options) -> Iterator[None]:
    """Checks the version and the seam, and blames vLLM for what then fails to import."""
    version = resolve_name("vllm:__version__")
    if not options.allow_untested and not re.match(rf"{re.escape(TESTED_SERIES)}\.", version):
        raise LoadError(
            f"vLLM {version} is untested with this release, which is for vLLM {TESTED_SERIES}. "
            'Install that, or set "allow_untested": true.'
        )
    try:
        for path, parameters in _INTERFACE.items():
            _check(path, parameters)
        yield
    except _CHANGED as error:
        raise LoadError(
            f"vLLM {version} has changed the interface that the plugin attaches to: {error}. "
            f"Install vLLM {TESTED_SERIES}, or leave the ep_plugin flag out."
        ) from error


def _check(path: str, parameters: str | None) -> None:
    found = resolve_name(path)
    if parameters is not None:
        actual = list(inspect.signature(found).parameters)
        if actual != parameters.split():
            raise TypeError(f"{path.partition(':')[2]} now takes ({', '.join(actual)})")

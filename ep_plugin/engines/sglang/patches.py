"""Every patch of SGLang with its reason, and all else that the adapter relies on. A load checks
that each is still there. None is applied while the plugin is off."""

from ep_plugin.engines.seam import Item, Patch, Seam, patches_among
from ep_plugin.engines.sglang.wording import SGLANG

SEAM = Seam(SGLANG, "sglang:__version__", ("1.0",))

_SRT = "sglang.srt"
_SCHEDULER = f"{_SRT}.managers.scheduler:Scheduler"
_MOE = f"{_SRT}.layers.moe"
_LAYER = f"{_MOE}.fused_moe_triton.layer:FusedMoE"
_BLOCK = f"{_SRT}.models.deepseek_v2:DeepseekV2MoE"
_DISPATCHER = f"{_MOE}.token_dispatcher.base:BaseDispatcher"
_TWO_BATCHES = f"{_SRT}.batch_overlap.two_batch_overlap:MaybeTboDeepEPDispatcher"
_METHOD = f"{_SRT}.layers.quantization.base_config:FusedMoEMethodBase"

# The launcher calls this once, with the arguments resolved and before it publishes them.
CHECK_ARGUMENTS = Patch(f"{_SRT}.server_args:ServerArgs.check_server_args", "self")
# Another process renders SGLang's own metrics, from files that cannot hold ours.
METRICS_APP = Patch(f"{_SRT}.observability.prometheus_exposition:make_offloaded_metrics_app")
# After a lost rank the launcher kills itself. A container's first process cannot, and exits with 0.
CHILD_FAILED = Patch(
    f"{_SRT}.managers.tokenizer_manager:SignalHandler.running_phase_sigquit_handler"
)
# The launcher of any node but the first exits with 0, however its ranks have ended.
FOLLOW = Patch(
    f"{_SRT}.entrypoints.engine:_block_until_follower_schedulers_exit",
    "scheduler_init_result scheduler_procs instance_id node_hosts_listener",
)

# The first call in a rank's process at which the arguments can be read.
SCHEDULER_INIT = Patch(f"{_SCHEDULER}.__init__")
# Counting starts with this, and a rank says goodbye when it returns.
EVENT_LOOP = Patch(f"{_SCHEDULER}.run_event_loop", "self")
# No Python of ours runs in a replayed graph, so these two report a step to the heartbeat.
RUN_BATCH = Patch(f"{_SCHEDULER}.run_batch")
AWAIT_BATCH = Patch(f"{_SCHEDULER}.process_batch_result")
# Layers open as this returns: before the KV cache is sized, and outside the memory saver's pool.
LOAD_MODEL = Patch(f"{_SRT}.model_executor.model_runner:ModelRunner.load_model", "self")
# Unless this is true, a rank knows only its own token count, and picks its own size of graph.
SHARES_COUNTS = Patch(f"{_SRT}.layers.dp_attention:require_mlp_tp_gather")

# The layer takes our method as an argument.
LAYER_INIT = Patch(f"{_LAYER}.__init__")
# DeepSeek's block lists the all-to-all back ends by name, and `customized` is not among them.
BLOCK_INIT = Patch(f"{_BLOCK}.__init__")
# The rest are wrapped on single objects. This one is the routed part of a layer that is ours.
LAYER_FORWARD = Patch(f"{_LAYER}.forward_impl", "self hidden_states topk_output pre_quant_input")
# SGLang's method prepares its weights by the all-to-all back end, which it must not see as ours.
PROCESS_WEIGHTS = Patch(f"{_METHOD}.process_weights_after_loading", "self layer")
# The meter of a layer on SGLang's own path goes around these, in one batch or in two.
DISPATCH = Patch(f"{_DISPATCHER}.dispatch", "self hidden_states topk_output")
COMBINE = Patch(f"{_DISPATCHER}.combine", "self combine_input")
HALVES = [
    Patch(f"{_TWO_BATCHES}.{name}")
    for name in ("dispatch_a", "dispatch_b", "combine_a", "combine_b")
]

# A thread that is in one of these modules waits for other ranks.
COLLECTIVES = tuple(
    f"{_SRT}.distributed.{name}" for name in ("device_communicators", "parallel_state")
)

_RELIED_ON: dict[str, str | None] = {
    f"{_SRT}.arg_groups.cuda_graph_hook:apply_cuda_graph_compatibility": "server_args",
    f"{_SRT}.arg_groups.overrides:declare_resolution": "server_args source fields",
    f"{_SRT}.arg_groups.model_override_base:resolved_view": "server_args",
    f"{_SRT}.arg_groups.model_override_base:model_config_of": "server_args",
    f"{_SRT}.layers.dp_attention:get_dp_global_num_tokens": "",
    f"{_SRT}.runtime_context:max_prefill_buffer_tokens": "",
    f"{_SRT}.environ:envs.SGLANG_SHARED_EXPERT_TP1": None,
    f"{_MOE}.utils:MoeA2ABackend.CUSTOMIZED": None,
    f"{_MOE}.utils:current_moe_backends": "",
    f"{_LAYER}.run_moe_core": "self dispatch_output",
    f"{_LAYER}.weight_loader": "self param loaded_weight weight_name shard_id expert_id",
    f"{_METHOD}.create_weights": (
        "self layer num_experts hidden_size intermediate_size_per_partition params_dtype "
        "extra_weight_attrs"
    ),
    f"{_METHOD}.create_moe_runner": "self layer moe_runner_config",
    f"{_BLOCK}.forward_deepep": "self hidden_states forward_batch input_ids_global",
    **dict.fromkeys(COLLECTIVES),
}

INTERFACE: list[Item] = [*patches_among(list(globals().values())), *_RELIED_ON.items()]

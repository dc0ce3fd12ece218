"""Every patch of vLLM, with its reason. No other file replaces anything of vLLM's, and a load with
the flag on checks that each target is still there.

With the flag off, the first five pass their calls on, though OFFLINE_PATH's error comes later, and
the others are not applied.
"""

from ep_plugin.engines.seam import Patch, patches_among
from ep_plugin.health.activity import CallKind

WORKER = "vllm.v1.worker.gpu_worker:Worker"
CORE = "vllm.v1.engine.core"
EPLB = "vllm.distributed.eplb.eplb_state:EplbState"
MOE = "vllm.model_executor.layers.fused_moe"
_LAUNCHERS = "vllm.entrypoints.launchers"

# The first place that sees both the flag and the model's path. It reads a GGUF's header, and opens
# the metrics' directory and port. vllm-gguf-plugin wraps a method that this one calls.
CREATE_CONFIG = Patch("vllm.engine.arg_utils:EngineArgs.create_engine_config")
# With HF_HUB_OFFLINE, vLLM looks for the model in the cache before that, and fails on repo:quant.
# This call does not see the flag, so the error is held, and CREATE_CONFIG raises it if that is off.
OFFLINE_PATH = Patch("vllm.engine.arg_utils:get_model_path")
# By itself the command takes up to 10 s to find a dead engine, and then mostly exits with 0.
SERVE_COMMAND = Patch("vllm.entrypoints.cli.serve:ServeSubcommand.cmd")
# The one call that every engine core makes after plugins have loaded and before it starts workers.
# Its process is also the one that is connected to Ray, and so relays the workers' metrics.
EXECUTOR_INIT = Patch("vllm.v1.executor.abstract:Executor.__init__")
# The first call that gives us the worker, whatever its class.
WORKER_INIT = Patch("vllm.v1.worker.worker_base:WorkerWrapperBase.init_device", "self")

# vLLM's own ways to add to /metrics, endpoint plugins and --middleware, each need a second flag.
MIDDLEWARE = Patch(f"{_LAUNCHERS}.app:init_entrypoints_middleware")
# These four tell a requested stop from a lost engine, in each mode of `vllm serve`.
LOOP_SIGNALS = Patch("uvloop:Loop.add_signal_handler")
CLIENT_INIT = Patch("vllm.v1.engine.async_llm:AsyncLLM.__init__")
SERVE_WAIT = Patch("vllm.entrypoints.cli.serve:wait_for_completion_or_failure")
SUPERVISOR_START = Patch(f"{_LAUNCHERS}.dp_supervisor:DPSupervisor._start_children")
# After an error it would kill the ranks before they have logged the cause.
CLIENT_SHUTDOWN = Patch("vllm.v1.engine.async_llm:AsyncLLM.shutdown")

# The first calls that give us an engine core. A core that waits for the other cores does not see
# that its workers have died, so a thread of ours watches it from here on.
CORE_LOOPS = [Patch(f"{CORE}:{kind}EngineCoreProc.run_busy_loop") for kind in ("", "DP")]
# An executor reads its workers' replies up to the first error, so only one of them may refuse.
WORKER_LOOP = Patch("vllm.v1.executor.multiproc_executor:WorkerProc.worker_busy_loop", "self")


def _calls(owner: str, kind: CallKind, *names: str) -> dict[Patch, CallKind]:
    return {Patch(f"{owner}.{name}"): kind for name in names}


# vLLM does not say what a worker is doing, and no Python of ours runs in a replayed graph. So these
# calls report to activity.py. A worker's are wrapped on the object, as subclasses override them.
WORKER_CALLS = {
    **_calls(WORKER, "step", "execute_model", "execute_dummy_batch"),
    **_calls(WORKER, "step", "sample_tokens", "take_draft_token_ids"),
    **_calls(WORKER, "start-up", "determine_available_memory", "initialize_from_config"),
    **_calls(WORKER, "start-up", "compile_or_warm_up_model", "extend_kv_cache"),
    **_calls(WORKER, "untimed", "load_model", "profile", "save_sharded_state", "reload_weights"),
    **_calls(WORKER, "untimed", "update_weights", "finish_weight_update", "sleep", "wake_up"),
}
CALLS_IN_A_WORKER = {
    **_calls("vllm.v1.worker.gpu.async_utils:AsyncOutput", "wait", "get_output"),
    **_calls("vllm.profiler.wrapper:WorkerProfiler", "untimed", "_call_start", "_call_stop"),
    **_calls(EPLB, "untimed", "rearrange"),
}
CORE_CALLS = {
    **_calls(f"{CORE}:EngineCoreProc", "step", "_process_engine_step"),
    **_calls(f"{CORE}:DPEngineCoreProc", "step", "_has_global_unfinished_reqs"),
    **_calls(f"{CORE}:EngineCore", "untimed", "shutdown"),
}
# Counting starts when this returns. A thread that polled for that would lose the first steps.
WARM_UP = Patch(f"{WORKER}.compile_or_warm_up_model")
# A rank says goodbye as this begins, because vLLM may kill its process before it ends.
WORKER_SHUTDOWN = Patch(f"{WORKER}.shutdown")

# These refuse a reload or a save that cannot be right, and count the others for EPLB. vLLM's own
# hook, WeightReloadValidator, is not asked about updates from a trainer.
RELOAD = Patch(
    f"{WORKER}.reload_weights", "self weights_iterator weights_path is_checkpoint_format"
)
UPDATES = [Patch(f"{WORKER}.start_{kind}weight_update", "self") for kind in ("", "draft_")]
SLEEP = Patch(f"{WORKER}.sleep", "self level")
SAVES = [Patch(f"{WORKER}.save_{kind}") for kind in ("sharded_state", "tensorized_model")]
# A worker extension can call a model's load_weights() itself, which is a reload too.
EPLB_ADD_MODEL = Patch(f"{EPLB}.add_model", "self model model_config model_name")
LOAD_WEIGHTS = Patch(":load_weights")  # of any model, so there is no class to check
# A move of experts that overlaps a reload would bring the old weights back.
EPLB_REARRANGE = Patch(f"{EPLB}.rearrange", "self is_profile rank_mapping use_last_expert_load")
EPLB_MODEL_STATE = Patch(f"{EPLB}.model_state_cls")

# A draft's layers can have any names, and its padding is not marked, so we note when one is built.
LOAD_DRAFT = Patch("vllm.v1.worker.gpu.spec_decode.speculator:DraftModelSpeculator.load_model")
# With this variable at 0, the model runner does not say which rows are padding.
SKIP_PADDING = Patch("vllm.envs:VLLM_MOE_SKIP_PADDING")
# vLLM runs the shared experts on a second stream only in steps of up to 256 tokens, as in a larger
# one its experts fill the GPU. A rank that dispatches spends much of such a step on links.
SHARED_EXPERTS_ORDER = Patch(
    f"{MOE}.runner.shared_experts:SharedExperts._determine_shared_experts_order",
    "self hidden_states",
)
# The plugin's router kernels run inside these two, on the object.
GATE = Patch("vllm.model_executor.layers.linear:ReplicatedLinear.forward", "self x")
COMPUTE_ROUTING = Patch(
    f"{MOE}.router.base_router:BaseRouter._compute_routing",
    "self hidden_states router_logits indices_type input_ids",
)
# A compiled model calls a layer whose experts, routed or shared, are ours in another way. With the
# same flags, vLLM would take it from its cache for a layer whose are not, or the other way round.
COMPILE_FACTORS = Patch("vllm.config:VllmConfig.compile_factors")
# vLLM's own expert kernel exists only once this has run. Our transport then goes around it, or
# our metrics do.
PROCESS_WEIGHTS = Patch(
    f"{MOE}.fused_moe_method_base:FusedMoEMethodBase.process_weights_after_loading", "self layer"
)
# A layer that stays on vLLM's path is timed around these: on the object, for subclasses' sake.
_ROUTED = f"{MOE}.routed_experts:RoutedExperts"
ROUTED_CALLS = [
    Patch(
        f"{_ROUTED}.forward_modular",
        "self x topk_weights topk_ids shared_experts shared_experts_input",
    ),
    Patch(f"{_ROUTED}.forward_monolithic_routed", "self x topk_weights topk_ids"),
]
MONOLITHIC_CALL = Patch(f"{_ROUTED}.forward_monolithic", "self x router_logits input_ids x_scale")
# Between vLLM's dispatch and its combine. Reloads, LoRA and elastic EP all make new kernels.
KERNEL_EXPERTS = Patch(f"{MOE}.modular_kernel:FusedMoEKernelModularImpl._fused_experts")
# vLLM would warm DeepGEMM up for all ranks' tokens in one call, and keep that workspace: 17 GB
# for R1 on 16 ranks.
DEEP_GEMM_WARM = Patch(
    "vllm.model_executor.warmup.deep_gemm_warmup:GROUPED_FP8_GEMM_NT_CONTIGUOUS_WARMUP_CACHE"
)


def every_patch() -> list[Patch]:
    return patches_among(globals().values())

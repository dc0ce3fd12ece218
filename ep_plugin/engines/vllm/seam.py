"""Checks that vLLM is the one we know, and registers our layer with it."""

import inspect
import re
from pkgutil import resolve_name
from typing import Any

from ep_plugin.errors import LoadError
from ep_plugin.options import Options

TESTED_SERIES = "0.35"

_MOE = "vllm.model_executor.layers.fused_moe"
_ROUTED_EXPERTS = f"{_MOE}.routed_experts:RoutedExperts"
_OURS = "ep_plugin.engines.vllm.routed_experts:RoutedExperts"
_METHOD = f"{_MOE}.fused_moe_method_base:FusedMoEMethodBase"
_RUNNER = f"{_MOE}.runner.moe_runner:MoERunner"
_WORKER = "vllm.v1.worker.gpu_worker:Worker"

# The worker's methods that run the model.
STARTING_CALLS = {"determine_available_memory", "compile_or_warm_up_model"}
SERVING_CALLS = {"execute_model", "execute_dummy_batch"}

# What we override or rely on, much of it private, with the parameters where they matter. A change
# here could give wrong tokens and no error, so `allow_untested` does not waive this check.
_SEAM: dict[str, str | None] = {
    f"{_ROUTED_EXPERTS}._get_quant_method": "self prefix quant_config moe_config",
    f"{_ROUTED_EXPERTS}.expert_map": None,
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
    "vllm.forward_context:DPMetadata.get_chunk_sizes_across_dp_rank": "self",
    "vllm.model_executor.custom_op:PluggableLayer.register_oot": None,
    **{f"{_WORKER}.{name}": None for name in sorted(STARTING_CALLS | SERVING_CALLS)},
}


def take_over(config: Any, options: Options) -> None:
    """From here on vLLM builds our RoutedExperts, which defers to its own where the flag is off."""
    version = resolve_name("vllm:__version__")
    if not options.allow_untested and not re.match(rf"{re.escape(TESTED_SERIES)}\.", version):
        raise LoadError(
            f"vLLM {version} is untested with this release, which is for vLLM {TESTED_SERIES}. "
            'Install that, or set "allow_untested": true.'
        )
    try:
        for path, parameters in _SEAM.items():
            _check(path, parameters)
        ours = resolve_name(_OURS)
        resolve_name("ep_plugin.engines.vllm.support:check_engine")(config)
        registry = resolve_name("vllm.model_executor.custom_op:op_registry_oot")
    except (ImportError, AttributeError, TypeError) as error:
        raise LoadError(
            f"vLLM {version} has changed the interface that the plugin attaches to: {error}. "
            f"Install vLLM {TESTED_SERIES}, or leave the ep_plugin flag out."
        ) from error

    holder = registry.get("RoutedExperts")
    if holder is None:
        ours.register_oot(ours, name="RoutedExperts")
    elif holder is not ours:
        raise LoadError(
            f"{holder.__module__} has replaced vLLM's RoutedExperts already. Use one of the two "
            "plugins: VLLM_PLUGINS chooses which ones load."
        )


def is_ours(module: object) -> bool:
    return isinstance(module, resolve_name(_OURS))


def holds_routed_experts(module: object) -> bool:
    return isinstance(module, resolve_name(_ROUTED_EXPERTS))


def same_engine(config: Any, other: Any) -> bool:
    """A draft model's configuration is a shallow copy of its target's, with a new instance_id."""
    return config.device_config is other.device_config


def in_forward_pass() -> bool:
    return bool(resolve_name("vllm.forward_context:is_forward_context_available")())


def _check(path: str, parameters: str | None) -> None:
    found = resolve_name(path)
    if parameters is not None:
        actual = list(inspect.signature(found).parameters)
        if actual != parameters.split():
            raise TypeError(f"{path.partition(':')[2]} now takes ({', '.join(actual)})")

"""Checks that vLLM is the one that we know."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib.util import find_spec
from typing import Any

from ep_plugin.engines.seam import Item, Seam, changes
from ep_plugin.engines.vllm.logs import log_as_vllm_does
from ep_plugin.engines.vllm.patches import CORE, EPLB, MOE, WORKER, every_patch
from ep_plugin.engines.vllm.versions import SERIES
from ep_plugin.engines.vllm.wording import VLLM
from ep_plugin.errors import LoadError
from ep_plugin.options import Options

SEAM = Seam(VLLM, "vllm:__version__", SERIES)
TESTED_SERIES = SEAM.tested
GGUF_FORMAT = "ep_plugin_gguf"  # our name among vLLM's quantizations and load formats

ROUTED_EXPERTS = f"{MOE}.routed_experts:RoutedExperts"
_METHOD = f"{MOE}.fused_moe_method_base:FusedMoEMethodBase"
_RUNNER = f"{MOE}.runner.moe_runner:MoERunner"
_EPLB_MODULE = "vllm.distributed.eplb.eplb_state"
_LOADER = "vllm.model_executor.model_loader"

# A thread that is in one of these modules waits for other ranks.
COLLECTIVES = tuple(
    f"vllm.distributed.{name}"
    for name in (
        *("device_communicators", "eplb.eplb_communicator"),
        *("parallel_state", "stateless_coordinator", "utils"),
    )
)
# A worker has no use for these, so their patches are checked where they have been imported.
_FRONT_END = ("vllm.entrypoints.", "vllm.v1.engine.async_llm", "uvloop")

# What we override or rely on beside the patches, much of it private, with the parameters where they
# matter. A change could give wrong tokens and no error, so `allow_untested` does not waive this.
_INTERFACE: dict[str, str | None] = {
    f"{ROUTED_EXPERTS}._get_quant_method": "self prefix quant_config moe_config",
    f"{ROUTED_EXPERTS}.expert_map": None,
    f"{ROUTED_EXPERTS}.weight_loader": (
        "self param loaded_weight weight_name shard_id expert_id return_success"
    ),
    f"{ROUTED_EXPERTS}.get_expert_weights": "self",
    f"{ROUTED_EXPERTS}.forward_modular": (
        "self x topk_weights topk_ids shared_experts shared_experts_input"
    ),
    f"{ROUTED_EXPERTS}._ensure_moe_quant_config_init": "self",
    f"{MOE}.config:FusedMoEConfig.require_decomposed_backend": None,
    f"{EPLB}.build_initial_global_physical_to_logical_map": (
        "num_routed_experts num_redundant_experts"
    ),
    f"{_METHOD}.supports_eplb": None,
    "vllm.model_executor.utils:replace_parameter": "layer param_name new_tensor",
    "vllm.model_executor.utils:retire_parameter": "layer name",
    "vllm.model_executor.layers.quantization.online.requantization:"
    "skip_checkpoint_backend_selection": None,
    f"{ROUTED_EXPERTS}._map_global_expert_id_to_local_expert_id": "self expert_id",
    f"{_EPLB_MODULE}:EplbModelState._move_to_workspace": "self ep_rank",
    f"{_EPLB_MODULE}:EplbModelState.pending_result": None,
    f"{_EPLB_MODULE}:EplbModelState.rebalanced": None,
    f"{_EPLB_MODULE}:EplbLayerState.logical_to_physical_map": None,
    f"{WORKER}.has_incomplete_weight_update": "self",
    f"{_LOADER}.reload:weight_update_active": None,
    f"{_LOADER}.weight_utils:finalize_model_weights": None,
    "vllm.v1.worker.gpu.eplb_utils:EPLBController.prepare_load": None,
    "vllm.distributed.parallel_state:GroupCoordinator.cpu_all_reduce_": None,
    f"{_METHOD}.apply": "self layer x topk_weights topk_ids shared_experts shared_experts_input",
    f"{_METHOD}.create_weights": (
        "self layer num_experts hidden_size intermediate_size_per_partition params_dtype "
        "extra_weight_attrs"
    ),
    f"{_METHOD}.supports_internal_mk": None,
    f"{_RUNNER}._fused_output_is_reduced": None,
    f"{_RUNNER}._select_forward": "self",
    f"{_RUNNER}.__init__": (
        "self layer_name moe_config router routed_experts enable_dbo gate shared_experts "
        "shared_expert_gate routed_input_transform routed_output_transform routed_scaling_factor "
        "routed_scale_mode"
    ),
    f"{_RUNNER}.do_naive_dispatch_combine": None,
    f"{MOE}.modular_kernel:FusedMoEKernel.__init__": "self prepare_finalize fused_experts",
    f"{MOE}.modular_kernel:FusedMoEKernel.output_is_reduced": "self",
    f"{MOE}.router.base_router:get_moe_padding_mask": "num_tokens",
    f"{MOE}.router.fused_moe_router:FusedMoERouter.masks_padding": None,
    "vllm.v1.worker.workspace:_manager": None,
    "vllm.forward_context:ForwardContext.is_padding": None,
    "vllm.forward_context:DPMetadata.num_tokens_across_dp_cpu": None,
    "vllm.forward_context:DPMetadata.get_chunk_sizes_across_dp_rank": "self",
    "vllm.model_executor.custom_op:PluggableLayer.register_oot": None,
    f"{CORE}:EngineCoreProc._send_engine_dead": "self",
}

_GGUF_KERNELS = "vllm_gguf_plugin.quantization"
_GGUF_INTERFACE: dict[str, str | None] = {
    "huggingface_hub.errors:StrictDataclassError": None,
    "vllm_gguf_plugin.ops:_CUDA_ENABLED": None,
    "vllm_gguf_plugin.ops:_CUDA_GEMV_QUANT_TYPES": None,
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


def same_engine(config: Any, other: Any) -> bool:
    """A draft model's configuration is a shallow copy of its target's, with a new instance_id."""
    return config.device_config is other.device_config


def known_vllm(options: Options) -> AbstractContextManager[None]:
    """Checks the version and the interface, and blames vLLM for what then fails to import."""
    return SEAM.known(options, _interface())


def blaming_vllm(options: Options) -> AbstractContextManager[None]:
    return SEAM.blaming(options)


def check_front_end(options: Options) -> None:
    """Without its patches a server would run, and lack its metrics or its exit status."""
    if changes(_front_end()):
        SEAM.check(options, _interface())  # which names the workers' changes too
    log_as_vllm_does()
    SEAM.warn_if_untested()


@contextmanager
def known_gguf_packages(options: Options) -> Iterator[None]:
    for package in ("gguf", "vllm_gguf_plugin"):
        if find_spec(package) is None:
            raise LoadError(f"serving a GGUF needs {package.replace('_', '-')}. {_INSTALL_GGUF}")
    with known_vllm(options):
        if changed := changes(_GGUF_INTERFACE.items()):
            raise LoadError(
                f"gguf or vllm-gguf-plugin has changed its interface: {'; '.join(changed)}. "
                f"{_INSTALL_GGUF}"
            )
        yield


def _front_end() -> list[Item]:
    patches = (patch for patch in every_patch() if patch.module.startswith(_FRONT_END))
    return [patch if patch.module in sys.modules else (patch.module, None) for patch in patches]


def _interface() -> list[Item]:
    items = (*_INTERFACE.items(), *every_patch(), *dict.fromkeys(COLLECTIVES).items())
    return [*_front_end(), *(item for item in items if not item[0].startswith(_FRONT_END))]

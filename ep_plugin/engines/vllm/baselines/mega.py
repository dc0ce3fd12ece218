"""vLLM's Mega MoE for Hopper, as the only rank of its group: its dispatch stays on this GPU."""

from types import SimpleNamespace
from unittest.mock import patch

from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.distributed import parallel_state
from vllm.model_executor.layers.fused_moe import deep_gemm_mega_moe as mega
from vllm.platforms import current_platform
from vllm.utils import deep_gemm

from ep_plugin.engines.vllm.baselines.case import Case, Kernel

_ALONE = SimpleNamespace(size=lambda: 1, rank=lambda: 0, barrier=lambda: None)
_GROUP = SimpleNamespace(device_group=_ALONE, world_size=1)


def mega_moe(case: Case) -> Kernel | str:
    """For a share of the experts, one more small kernel turns the other ranks' ids into -1."""
    if not (current_platform.is_device_capability(90) and deep_gemm.is_deep_gemm_supported()):
        return "it needs Hopper, nvcc 12.9 or later, and VLLM_USE_DEEP_GEMM not 0"
    (num_local, inner, hidden), expert_map = case.experts.gate.shape, case.experts.expert_map
    format = mega.MEGA_MOE_MXFP4 if case.is_mxfp4 else mega.MEGA_MOE_FP8_BLOCK_SM90
    config = get_current_vllm_config()
    try:
        with case.device, patch.dict(config.compilation_config.static_forward_context):
            layer = mega.DeepGemmMegaMoEExperts(
                config, num_experts=num_local, num_local_experts=num_local, experts_start_idx=0,
                top_k=case.topk, hidden_size=hidden, intermediate_size=inner,
                activation=mega.MegaMoEActivation(), max_num_tokens=case.max_tokens,
                weight_format=format,
            )  # fmt: skip
        _load(layer, case)
    except ValueError as error:
        return f"vLLM says: {str(error).rstrip('.')}"
    layer._synchronize_first_launch = lambda: None

    def kernel(x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        if expert_map is not None:
            ids = expert_map.index_select(0, ids.flatten()).view(ids.shape)
        with patch.object(parallel_state, "_EP", _GROUP):
            result: Tensor = layer(x, weights, ids)
        return result

    return kernel


def _load(layer: mega.DeepGemmMegaMoEExperts, case: Case) -> None:
    def load(name: str, tensor: Tensor) -> None:
        shards = ("w1", "w3") if name.startswith("w13") else ("w2",)
        for expert, matrix in enumerate(tensor):
            for shard, rows in zip(shards, matrix.chunk(len(shards)), strict=True):
                layer.weight_loader(layer.get_parameter(name), rows, name, shard, expert)

    for name, stored, scales in zip(("w13", "w2"), case.stored, case.scales, strict=True):
        load(f"{name}_weight", stored)
        if case.is_mxfp4:
            load(f"{name}_weight_scale", scales)
        else:
            weights, laid_out = (part.data for part in layer._kernel_weights(name))
            lay_out = deep_gemm.transform_fp8_block_sf_for_sm90_mega_moe
            laid_out.copy_(lay_out(weights, scales, is_l1=name == "w13"))

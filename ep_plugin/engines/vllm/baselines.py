"""vLLM's own expert kernels, built as its server builds them, for `bench experts --peers`."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.fused_moe import config as moe_config
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.experts.deep_gemm_moe import DeepGemmExperts
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel
from vllm.model_executor.layers.fused_moe.oracle import mxfp4
from vllm.model_executor.layers.fused_moe.prepare_finalize.no_dp_ep import (
    MoEPrepareAndFinalizeNoDPEPModular,
)
from vllm.utils.deep_gemm import is_deep_gemm_supported
from vllm.v1.worker.workspace import init_workspace_manager

from ep_plugin.abi import FP8_BLOCK
from ep_plugin.engines.vllm.versions import repack_mxfp4
from ep_plugin.experts.swiglu import Experts
from ep_plugin.formats import GgufFormat
from ep_plugin.formats.mxfp4 import FORMAT as MXFP4

Kernel = Callable[[Tensor, Tensor, Tensor], Tensor]  # of x, weights and ids
Baselines = dict[str, Kernel | str]  # a text says why that baseline is absent

_SILU = MoEActivation.SILU


@contextmanager
def open_baselines(
    device: torch.device, topk: int, max_tokens: int
) -> Iterator[Callable[[Experts, Sequence[Tensor], Sequence[Tensor]], Baselines]]:
    """Gives the baselines of some experts, from their w13 and w2 and the scales of those.

    They share a workspace, which moves when it grows. So a graph of theirs must be captured
    after all have run at its size, and must not outlive a larger call.
    """
    with set_current_vllm_config(VllmConfig()):
        init_workspace_manager(device)
        yield partial(_baselines, topk, max_tokens)


def _baselines(
    topk: int, max_tokens: int, experts: Experts, stored: Sequence[Tensor], scales: Sequence[Tensor]
) -> Baselines:
    if isinstance(experts.gate.weight_format, GgufFormat):
        return {"vllm-gguf-plugin": _gguf(experts, stored)}
    config = _config(topk, max_tokens, experts)
    baselines: Baselines = {}
    if experts.gate.weight_format is MXFP4:
        baselines["MarlinExperts"] = _marlin(config, experts, *stored, *scales)
    else:
        modular = partial(_modular, config, _quant(scales), stored, experts.expert_map)
        baselines["TritonExperts"] = modular(TritonExperts)
        if scales:
            baselines["DeepGemmExperts"] = _why_no_deep_gemm(experts) or modular(DeepGemmExperts)
    if experts.gate.device_info.is_amd:
        baselines["AiterExperts"] = _aiter(config, experts, stored, scales)
    return baselines


def _quant(scales: Sequence[Tensor]) -> Any:
    if not scales:
        return moe_config.FUSED_MOE_UNQUANTIZED_CONFIG
    return moe_config.fp8_w8a8_moe_quant_config(*scales, block_shape=[FP8_BLOCK, FP8_BLOCK])


def _config(topk: int, max_tokens: int, experts: Experts) -> Any:
    (num_local, inner, hidden), num_global = experts.gate.shape, experts.num_global
    ranks, device = -(-num_global // num_local), experts.gate.data.device
    parallel = moe_config.FusedMoEParallelConfig.make_no_parallel()
    return moe_config.FusedMoEConfig(
        num_experts=num_global, num_logical_experts=num_global, num_local_experts=num_local,
        experts_per_token=topk, hidden_dim=hidden, intermediate_size=inner,
        activation=_SILU, device=device.type, in_dtype=torch.bfloat16,
        max_num_tokens=max_tokens, routing_method=moe_config.RoutingMethodType.DeepSeekV3,
        moe_parallel_config=dataclasses.replace(parallel, ep_size=ranks, use_ep=ranks > 1),
    )  # fmt: skip


def _modular(
    config: Any, quant: Any, weights: Sequence[Tensor], expert_map: Tensor | None, kind: Any
) -> Kernel:
    kernel = FusedMoEKernel(MoEPrepareAndFinalizeNoDPEPModular(), kind(config, quant))
    rest = (_SILU, config.num_experts, expert_map, False)
    return lambda x, topk_weights, ids: kernel.apply(x, *weights, topk_weights, ids, *rest)


def _marlin(config: Any, experts: Experts, *weights: Tensor) -> Kernel | str:
    backend = mxfp4.Mxfp4MoeBackend.MARLIN
    (kind,) = mxfp4.backend_to_kernel_cls(backend)
    if not kind._supports_current_device():
        return "it needs an NVIDIA GPU, Turing or later"
    return _mxfp4(backend, kind, config, experts.expert_map, *weights)


def _mxfp4(
    backend: Any, kind: Any, config: Any, expert_map: Tensor | None, *weights: Tensor
) -> Kernel | str:
    """`weights` are w13, w2 and the scales of each."""
    sizes = (config.hidden_dim, config.intermediate_size)
    padded = mxfp4.mxfp4_round_up_hidden_size_and_intermediate_size(backend, *sizes, _SILU)
    if padded != sizes:
        return f"vLLM would pad the hidden and intermediate sizes {sizes} to {padded}"
    repacked = repack_mxfp4(backend, kind, config, *weights)
    quant = mxfp4.make_mxfp4_moe_quant_config(backend, *repacked[2:4])
    return _modular(config, quant, repacked[:2], expert_map, kind)


def _aiter(
    config: Any, experts: Experts, stored: Sequence[Tensor], scales: Sequence[Tensor]
) -> Kernel | str:
    """It is timed whatever VLLM_ROCM_USE_AITER says."""
    from vllm import _aiter_ops as aiter
    from vllm.model_executor.layers.fused_moe.experts import rocm_aiter_moe as kinds

    if not aiter.is_aiter_found_and_supported():
        return "it needs the aiter package, which vLLM's ROCm image has, and CDNA3 or later"
    mask = experts.expert_map
    if mask is not None:  # 1 for each expert here, and a last 0 for padding
        mask = torch.nn.functional.pad((mask >= 0).int(), (0, 1))
    if experts.gate.weight_format is MXFP4:
        if experts.gate.device_info.arch != "gfx950":
            return "its MXFP4 needs gfx950"
        backend = mxfp4.Mxfp4MoeBackend.AITER_MXFP4_BF16
        return _mxfp4(backend, kinds.AiterMxfp4Experts, config, mask, *stored, *scales)
    shuffled = aiter.rocm_aiter_ops.shuffle_weights(*stored)
    for weights in shuffled:
        weights.is_shuffled = True
    kind = kinds.AiterFp8BlockExperts if scales else kinds.AiterUnquantizedExperts
    return _modular(config, _quant(scales), shuffled, mask, kind)


def _why_no_deep_gemm(experts: Experts) -> str | None:
    if not is_deep_gemm_supported():
        return "it needs Hopper or Blackwell, nvcc 12.9 or later, and VLLM_USE_DEEP_GEMM not 0"
    if experts.gate.cols % FP8_BLOCK:
        return f"it needs a hidden size that is a multiple of {FP8_BLOCK}"
    return None


def _gguf(experts: Experts, stored: Sequence[Tensor]) -> Kernel | str:
    if experts.expert_map is not None:
        return "it cannot run one rank's share of the experts; leave --ranks out"
    if not (find_spec("vllm_gguf_plugin") and find_spec("gguf")):
        return "it is not installed; run `pip install --no-deps vllm-gguf-plugin gguf`"
    from gguf import GGMLQuantizationType
    from vllm_gguf_plugin import ops
    from vllm_gguf_plugin.quantization.fused_moe import _fused_moe_gguf

    if not ops._CUDA_ENABLED:
        return "its extension is off or was not built for this torch, and its other path is slow"
    types = [int(GGMLQuantizationType[m.format.upper()]) for m in (experts.gate, experts.down)]
    return lambda x, weights, ids: _fused_moe_gguf(x, *stored, weights, ids, *types, "silu")

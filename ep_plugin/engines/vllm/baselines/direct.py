"""Baselines that are put together from their classes, whatever vLLM's settings would allow."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import config as moe_config
from vllm.model_executor.layers.fused_moe.experts.deep_gemm_moe import DeepGemmExperts
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel
from vllm.model_executor.layers.fused_moe.oracle import mxfp4
from vllm.model_executor.layers.fused_moe.prepare_finalize.no_dp_ep import (
    MoEPrepareAndFinalizeNoDPEPModular,
)
from vllm.utils.deep_gemm import is_deep_gemm_supported

from ep_plugin.abi import FP8_BLOCK
from ep_plugin.engines.vllm.baselines.case import SILU, Case, Kernel
from ep_plugin.engines.vllm.versions import repack_mxfp4
from ep_plugin.formats import fp8_channel


def triton(case: Case) -> Kernel:
    return _modular(case, _quant(case), case.stored, case.experts.expert_map, TritonExperts)


def deep_gemm(case: Case) -> Kernel | str:
    if not is_deep_gemm_supported():
        return "it needs Hopper or Blackwell, nvcc 12.9 or later, and VLLM_USE_DEEP_GEMM not 0"
    if case.experts.gate.cols % FP8_BLOCK:
        return f"it needs a hidden size that is a multiple of {FP8_BLOCK}"
    return _modular(case, _quant(case), case.stored, case.experts.expert_map, DeepGemmExperts)


def aiter(case: Case) -> Kernel | str:
    """It is timed whatever VLLM_ROCM_USE_AITER says."""
    from vllm import _aiter_ops
    from vllm.model_executor.layers.fused_moe.experts import rocm_aiter_moe as kinds

    if not _aiter_ops.is_aiter_found_and_supported():
        return "it needs the aiter package, which vLLM's ROCm image has, and CDNA3 or later"
    mask = case.experts.expert_map
    if mask is not None:  # 1 for each expert here, and a last 0 for padding
        mask = torch.nn.functional.pad((mask >= 0).int(), (0, 1))
    if case.is_mxfp4:
        if case.experts.gate.device_info.arch != "gfx950":
            return "its MXFP4 needs gfx950"
        return _mxfp4(case, mxfp4.Mxfp4MoeBackend.AITER_MXFP4_BF16, kinds.AiterMxfp4Experts, mask)
    shuffled = _aiter_ops.rocm_aiter_ops.shuffle_weights(*case.stored)
    for weights in shuffled:
        weights.is_shuffled = True
    kind = kinds.AiterFp8BlockExperts if case.scales else kinds.AiterUnquantizedExperts
    return _modular(case, _quant(case), shuffled, mask, kind)


def gguf(case: Case) -> Kernel | str:
    experts, stored = case.experts, case.stored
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


def _quant(case: Case) -> Any:
    if not case.scales:
        return moe_config.FUSED_MOE_UNQUANTIZED_CONFIG
    if case.format.name == fp8_channel.FORMAT.name:
        by_row = {"per_act_token_quant": True, "per_out_ch_quant": True}
        return moe_config.fp8_w8a8_moe_quant_config(*case.scales, **by_row)
    return moe_config.fp8_w8a8_moe_quant_config(*case.scales, block_shape=[FP8_BLOCK, FP8_BLOCK])


def _mxfp4(case: Case, backend: Any, kind: Any, expert_map: Tensor | None) -> Kernel | str:
    _, inner, hidden = case.experts.gate.shape
    padded = mxfp4.mxfp4_round_up_hidden_size_and_intermediate_size(backend, hidden, inner, SILU)
    if problem := case.why_not_padded(padded):
        return problem
    repacked = repack_mxfp4(backend, kind, case.config(), *case.stored, *case.scales)
    quant = mxfp4.make_mxfp4_moe_quant_config(backend, *repacked[2:4])
    return _modular(case, quant, repacked[:2], expert_map, kind)


def _modular(
    case: Case, quant: Any, weights: Sequence[Tensor], expert_map: Tensor | None, kind: Any
) -> Kernel:
    kernel = FusedMoEKernel(MoEPrepareAndFinalizeNoDPEPModular(), kind(case.config(), quant))
    rest = (SILU, case.experts.num_global, expert_map, False)
    return lambda x, topk_weights, ids: kernel.apply(x, *weights, topk_weights, ids, *rest)

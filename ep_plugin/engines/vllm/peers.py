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
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel
from vllm.model_executor.layers.fused_moe.prepare_finalize.no_dp_ep import (
    MoEPrepareAndFinalizeNoDPEPModular,
)
from vllm.utils.deep_gemm import is_deep_gemm_supported
from vllm.v1.worker.workspace import init_workspace_manager

from ep_plugin.experts import Experts, gguf
from ep_plugin.reference import FP8_BLOCK

Kernel = Callable[[Tensor, Tensor, Tensor], Tensor]  # of x, weights and ids
Peers = dict[str, Kernel | str]  # a text says why that peer is absent


@contextmanager
def open_peers(
    device: torch.device, topk: int, max_tokens: int
) -> Iterator[Callable[[Experts, Sequence[Tensor], Sequence[Tensor]], Peers]]:
    """Gives the peers of some experts, from their w13 and w2 and the scales of those.

    The peers share a workspace, which moves when it grows. So a graph of theirs must be captured
    after all have run at its size, and must not outlive a larger call.
    """
    with set_current_vllm_config(VllmConfig()):
        init_workspace_manager(device)
        yield partial(_peers, topk, max_tokens)


def _peers(
    topk: int, max_tokens: int, experts: Experts, stored: Sequence[Tensor], scales: Sequence[Tensor]
) -> Peers:
    if experts.gate.format in gguf.FORMATS:
        return {"vllm-gguf-plugin": _gguf(experts, stored)}
    modular = partial(_modular, topk, max_tokens, experts, stored, scales)
    peers: Peers = {"TritonExperts": modular(TritonExperts)}
    if scales:
        peers["DeepGemmExperts"] = _why_no_deep_gemm(experts) or modular(_deep_gemm())
    return peers


def _modular(
    topk: int,
    max_tokens: int,
    experts: Experts,
    stored: Sequence[Tensor],
    scales: Sequence[Tensor],
    kind: Any,
) -> Kernel:
    (num_local, inner, hidden), num_global = experts.gate.shape, experts.num_global
    ranks = -(-num_global // num_local)
    parallel = moe_config.FusedMoEParallelConfig.make_no_parallel()
    config = moe_config.FusedMoEConfig(
        num_experts=num_global, num_logical_experts=num_global, num_local_experts=num_local,
        experts_per_token=topk, hidden_dim=hidden, intermediate_size=inner,
        activation=MoEActivation.SILU, device=stored[0].device.type, in_dtype=torch.bfloat16,
        max_num_tokens=max_tokens, routing_method=moe_config.RoutingMethodType.DeepSeekV3,
        moe_parallel_config=dataclasses.replace(parallel, ep_size=ranks, use_ep=ranks > 1),
    )  # fmt: skip
    quant = moe_config.FUSED_MOE_UNQUANTIZED_CONFIG
    if scales:
        quant = moe_config.fp8_w8a8_moe_quant_config(*scales, block_shape=[FP8_BLOCK, FP8_BLOCK])
    kernel = FusedMoEKernel(MoEPrepareAndFinalizeNoDPEPModular(), kind(config, quant))
    rest = (MoEActivation.SILU, num_global, experts.expert_map, False)
    return lambda x, weights, ids: kernel.apply(x, *stored, weights, ids, *rest)


def _why_no_deep_gemm(experts: Experts) -> str | None:
    if not is_deep_gemm_supported():
        return "it needs Hopper or Blackwell, nvcc 12.9 or later, and VLLM_USE_DEEP_GEMM not 0"
    if experts.gate.cols % FP8_BLOCK:
        return f"it needs a hidden size that is a multiple of {FP8_BLOCK}"
    return None


def _deep_gemm() -> Any:
    from vllm.model_executor.layers.fused_moe.experts.deep_gemm_moe import DeepGemmExperts

    return DeepGemmExperts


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

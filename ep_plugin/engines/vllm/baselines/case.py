"""The experts that every baseline is built from."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from vllm.distributed import parallel_state
from vllm.model_executor.layers.fused_moe import config as moe_config
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.quantization.fp8 import Fp8Config

from ep_plugin.abi import FP8_BLOCK
from ep_plugin.experts.swiglu import Experts
from ep_plugin.formats import WeightFormat
from ep_plugin.formats.mxfp4 import Mxfp4

Kernel = Callable[[Tensor, Tensor, Tensor], Tensor]  # of x, weights and ids

SILU = MoEActivation.SILU


def block_fp8() -> Any:
    return Fp8Config(is_checkpoint_fp8_serialized=True, weight_block_size=[FP8_BLOCK] * 2)


def unsliced() -> AbstractContextManager[object]:
    """The weights are already this rank's slice, so the layers are told of one rank."""
    return patch.object(parallel_state, "_TP", SimpleNamespace(rank_in_group=0, world_size=1))


@dataclasses.dataclass(frozen=True)
class Case:
    """`stored` has w13 and w2, as a checkpoint does, and `scales` and `extras` theirs. No baseline
    may change them. A share of the experts is the first rank's."""

    topk: int
    max_tokens: int
    experts: Experts
    stored: Sequence[Tensor]
    scales: Sequence[Tensor]
    extras: Sequence[Mapping[str, Tensor]]

    @property
    def format(self) -> WeightFormat:
        return self.experts.gate.weight_format

    @property
    def is_mxfp4(self) -> bool:
        return isinstance(self.format, Mxfp4)

    @property
    def device(self) -> torch.device:
        return self.stored[0].device

    def config(self, backend: str = "auto") -> Any:
        """`backend` is a value of --moe-backend."""
        (num_local, inner, hidden), num_global = self.experts.gate.shape, self.experts.num_global
        ranks = -(-num_global // num_local)
        parallel = moe_config.FusedMoEParallelConfig.make_no_parallel()
        return moe_config.FusedMoEConfig(
            num_experts=num_global, num_logical_experts=num_global, num_local_experts=num_local,
            experts_per_token=self.topk, hidden_dim=hidden, intermediate_size=inner,
            activation=SILU, device=self.device.type, in_dtype=torch.bfloat16,
            max_num_tokens=self.max_tokens, routing_method=moe_config.RoutingMethodType.DeepSeekV3,
            moe_parallel_config=dataclasses.replace(parallel, ep_size=ranks, use_ep=ranks > 1),
            moe_backend=backend,
        )  # fmt: skip

    def why_not_padded(self, padded: tuple[int, int]) -> str | None:
        _, inner, hidden = self.experts.gate.shape
        if padded == (hidden, inner):
            return None
        return f"vLLM would pad the hidden and intermediate sizes {hidden, inner} to {padded}"

"""What vLLM's MoERunner runs around the experts of DeepseekV2MoE, for `bench experts --block`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.fused_moe.config import FusedMoEParallelConfig
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.fused_moe.router.router_factory import create_fused_moe_router
from vllm.model_executor.layers.fused_moe.runner.shared_experts import (
    SharedExperts,
    SharedExpertsOrder,
)
from vllm.model_executor.models.deepseek_v2 import DeepseekV2MLP
from vllm.utils.torch_utils import current_stream, set_default_torch_dtype

from ep_plugin.engines.vllm.baselines.case import Kernel, block_fp8, unsliced
from ep_plugin.experts.router import Router

_WARM_UP_TOKENS = 8192  # a server's first call is its largest, and inductor sizes kernels by it


class VllmBlock:
    """`stored` has the shared expert's w13 and w2, if there is one, and `scales` theirs."""

    def __init__(
        self, router: Router, stored: Sequence[Tensor], scales: Sequence[Tensor], num_ranks: int
    ) -> None:
        (num_experts, hidden), self._scale = router.gate.shape, router.scale
        self._all_reduces, self._shared = num_ranks > 1, None
        with _as_in_a_worker(router.gate, fp8=bool(scales)):
            self._gate = _loaded(GateLinear(hidden, num_experts), router.gate)
            self._router = create_fused_moe_router(
                router.topk, num_experts, router.renormalize, use_grouped_topk=True,
                num_expert_group=router.groups, topk_group=router.kept_groups,
                scoring_func=router.scoring, e_score_correction_bias=router.bias,
            )  # fmt: skip
            self.kernels = type(self._router).__name__
            if stored:
                mlp = _mlp(stored, scales)
                alone = SimpleNamespace(
                    moe_parallel_config=FusedMoEParallelConfig.make_no_parallel()
                )
                self._shared = SharedExperts(mlp, alone, False, lambda: False)
                method = mlp.down_proj.quant_method
                self.kernels += f", {type(getattr(method, 'fp8_linear', method)).__name__}"
        if router.gate.is_cuda:
            torch.cuda.synchronize()
            current_stream()  # which the first time moves the thread to a new stream
            self.whole(lambda x, *_: x, router.gate.new_zeros((_WARM_UP_TOKENS, hidden)))

    def whole(self, kernel: Kernel, x: Tensor) -> Tensor:
        """The scale and the addition are one kernel, as in the server's compiled graph."""
        shared, routed = self._parts(kernel, x)
        if shared is not None:
            return torch.add(shared, routed, alpha=self._scale)
        return routed if self._scale == 1 else routed * self._scale

    def timed(self, kernel: Kernel, x: Tensor) -> Tensor:
        """With no all-reduce between them, the server folds that kernel into the next norm."""
        return self.whole(kernel, x) if self._all_reduces else self._parts(kernel, x)[1]

    def _parts(self, kernel: Kernel, x: Tensor) -> tuple[Tensor | None, Tensor]:
        shared = self._shared
        beside = shared is not None and shared.maybe_forward_async(x)
        logits, _ = self._gate(x)
        if shared is not None:
            shared(x, SharedExpertsOrder.NO_OVERLAP)
        routed = kernel(x, *self._router.select_experts(x, logits))
        if shared is None:
            return None, routed
        if beside:
            shared.wait()
        return shared.output, routed


@contextmanager
def _as_in_a_worker(like: Tensor, fp8: bool) -> Iterator[None]:
    with (
        set_current_vllm_config(_default_config(like.dtype, fp8)),
        unsliced(),
        set_default_torch_dtype(like.dtype),
        like.device,
    ):
        yield


@cache
def _default_config(dtype: torch.dtype, fp8: bool) -> Any:
    config = VllmConfig(quant_config=block_fp8() if fp8 else None)
    config.model_config = SimpleNamespace(
        dtype=dtype,
        hf_text_config=SimpleNamespace(model_type="deepseek_v3"),
        quantization_config=None,
    )
    return config


def _mlp(stored: Sequence[Tensor], scales: Sequence[Tensor]) -> Any:
    _, hidden, inner = stored[1].shape
    mlp = DeepseekV2MLP(hidden, inner, "silu", block_fp8() if scales else None, False)
    for index, linear in enumerate((mlp.gate_up_proj, mlp.down_proj)):
        if scales:
            linear.weight_scale_inv.data.copy_(scales[index][0])
        _loaded(linear, stored[index][0])
    return mlp


def _loaded(linear: Any, weight: Tensor) -> Any:
    linear.weight.data.copy_(weight)
    linear.quant_method.process_weights_after_loading(linear)
    return linear

"""Tells vLLM's runner who communicates and who reduces.

The runner reads both off a method's `moe_kernel`; without one it would gather and reduce the tokens
itself. It never runs that kernel, and neither do we: PluginMethod.apply() runs the layer, because
FusedMoEKernel skips the experts of a rank with no tokens, whose peers would then wait for ever.
"""

from typing import Any, NoReturn

import torch
from vllm.model_executor.layers.fused_moe import modular_kernel as mk
from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG
from vllm.model_executor.layers.fused_moe.prepare_finalize.passthrough import (
    PassThroughPrepareAndFinalize,
)


class Declaring:
    """What the runner asks of the part of a kernel that communicates."""

    def __init__(self, output_is_reduced: bool) -> None:
        super().__init__()
        self._output_is_reduced = output_is_reduced

    def output_is_reduced(self) -> bool:
        return self._output_is_reduced

    def topk_indices_dtype(self) -> torch.dtype:
        return torch.int32


class _Communication(Declaring, PassThroughPrepareAndFinalize):
    pass


def _not_run(*args: object, **kwargs: object) -> NoReturn:
    raise RuntimeError("ep-plugin: vLLM ran the plugin's moe_kernel, which only declares its needs")


class _PluginExperts(mk.FusedMoEExpertsModular):
    @staticmethod
    def activation_format() -> Any:
        return mk.FusedMoEActivationFormat.Standard

    apply = workspace_shapes = finalize_weight_and_reduce_impl = _not_run
    _supports_activation = _supports_current_device = _supports_no_act_and_mul = _not_run
    _supports_parallel_config = _supports_quant_scheme = _not_run


def declare_kernel(moe: Any, output_is_reduced: bool) -> Any:
    """Where the output is not reduced, the runner's all-reduce sums it over the TP ranks."""
    experts = _PluginExperts(moe, FUSED_MOE_UNQUANTIZED_CONFIG)
    return mk.FusedMoEKernel(_Communication(output_is_reduced), experts)

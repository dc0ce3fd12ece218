"""Stand-ins for vLLM's GPU experts on its CPU build. Each fails on an input that the real one would
mishandle, and leaves NaN where the real one may leave anything."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from vllm.model_executor.layers.fused_moe import modular_kernel as mk
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.experts import cpu_moe, rocm_aiter_moe
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP

from support import oracle

MOE = "vllm.model_executor.layers.fused_moe"
FP8 = torch.float8_e4m3fn


def weighted_sums(x, w13, w2, weights, places):
    """Slot by slot, so that no row depends on another. A place of -1 is skipped."""
    out = torch.zeros(x.shape, dtype=torch.float32)
    for row, slot in (places >= 0).nonzero().tolist():
        place = places[row, slot]
        gate, up = (w13[place].float() @ x[row].float()).chunk(2)
        out[row] += weights[row, slot] * (w2[place].float() @ (gate.sigmoid() * gate * up))
    return out


class Padded(mk.FusedMoEExpertsModular):
    """As TritonExperts: it has an expert map, and skips ids of -1."""

    calls = []  # noqa: RUF012  # the rows and the type of each call's input

    activation_format = staticmethod(lambda: mk.FusedMoEActivationFormat.PaddedStandard)
    _supports_activation = _supports_current_device = staticmethod(lambda *_: True)
    _supports_no_act_and_mul = _supports_parallel_config = staticmethod(lambda *_: True)
    _supports_quant_scheme = _supports_batch_invariance = staticmethod(lambda *_: True)

    def workspace_shapes(self, rows, inner, hidden, *rest):
        return (0,), (0,), (rows, hidden)

    def finalize_weight_and_reduce_impl(self):
        return TopKWeightAndReduceNoOP()

    def places(self, ids, expert_map):
        return ids if expert_map is None else expert_map[ids].masked_fill(ids < 0, -1)

    def apply(self, output, hidden_states, w1, w2, topk_weights, topk_ids, **rest):
        self.calls.append((len(hidden_states), hidden_states.dtype))
        x, scales = hidden_states.float(), rest["a1q_scale"]
        if scales is not None:
            x *= scales.repeat_interleave(x.shape[1] // scales.shape[1], 1)
        places = self.places(topk_ids, rest["expert_map"])
        output.copy_(weighted_sums(x, w1, w2, topk_weights, places))
        output[(topk_ids < 0).all(1)] = torch.nan


class BlockFp8(Padded):
    def __init__(self, moe_config, quant_config):
        super().__init__(moe_config, FusedMoEQuantConfig.make(FP8, block_shape=[128, 128]))


class TensorFp8(Padded):
    """One scale for the whole input, so one NaN in any row spoils all."""

    def __init__(self, moe_config, quant_config):
        super().__init__(moe_config, FusedMoEQuantConfig.make(FP8))


class IgnoresTheMap(Padded):
    def places(self, ids, expert_map):
        return (ids % self.moe_config.num_local_experts).masked_fill(ids < 0, -1)


class DependsOnTheBatch(Padded):
    def apply(self, output, **rest):
        super().apply(output, **rest)
        output *= 1.01 if len(output) > 2 else 1


class Monolithic(cpu_moe.CPUUnquantizedExperts):
    is_monolithic = staticmethod(lambda: True)


class Aiter(rocm_aiter_moe.AiterUnquantizedExperts):
    """vLLM's own class, which calls aiter_fused_moe() below."""


def aiter_fused_moe(hidden_states, w1, w2, topk_weights, topk_ids, expert_mask, **rest):
    """It indexes by every id, and finds an expert's place by counting the mask up to it."""
    mask = torch.ones(len(w1), dtype=torch.int32) if expert_mask is None else expert_mask
    assert set(mask.tolist()) <= {0, 1} and mask.sum() == len(w1)
    assert ((topk_ids >= 0) & (topk_ids < len(mask))).all()
    assert hidden_states.isfinite().all() and topk_weights.isfinite().all()
    places = (mask.cumsum(0) * mask - 1)[topk_ids]
    return weighted_sums(hidden_states, w1, w2, topk_weights, places).to(hidden_states.dtype)


def quantize_input(x, quant_config, defer):
    """vLLM's quantizers need a GPU."""
    if defer or quant_config.quant_dtype is None:
        return x, None
    if quant_config.block_shape is not None:
        return oracle.fp8_parts(x, FP8)
    scale = x.float().abs().max().clamp(min=1e-10).view(1, 1) / 448
    return (x / scale).clamp(-448, 448).to(FP8), scale


@contextmanager
def offered(*names):
    """While this lasts, vLLM chooses among these classes for BF16 weights."""
    Padded.calls.clear()
    classes = [globals()[name] for name in names]
    patches = {
        f"{MOE}.oracle.unquantized.backend_to_kernel_cls": lambda backend: classes,
        f"{MOE}.prepare_finalize.no_dp_ep._quantize_input": quantize_input,
    }
    if Aiter in classes:
        patches[f"{MOE}.experts.rocm_aiter_moe.rocm_aiter_fused_experts"] = aiter_fused_moe
        patches["vllm._aiter_ops.rocm_aiter_ops.is_fused_moe_enabled"] = lambda: True
    with ExitStack() as stack:
        for target, new in patches.items():
            stack.enter_context(mock.patch(target, new))
        yield Padded.calls

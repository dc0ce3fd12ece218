"""vLLM's layer in each parallel mode, with the plugin's experts and with vLLM's."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from support import oracle
from support.in_vllm import checkpoint_of
from support.vllm_layer import (
    BF16,
    ENGINE,
    EXPERTS,
    HIDDEN,
    INNER,
    ON_GPU,
    SCALING,
    TOPK,
    FakeStreams,
    Layer,
    batch_of,
    block_fp8,
)

from ep_plugin import ExpertMatrix

pytestmark = [pytest.mark.vllm, pytest.mark.slow]


def scaled_once(worker, ep, flag, splits=True):
    """Every expert turns a row of ones into ones, exactly: silu(32) is 32 in FP32. The shared one
    runs once in each step, and on the second stream wherever it can hide something."""
    gate = torch.full((EXPERTS, INNER, HIDDEN), 32 / HIDDEN, dtype=BF16)
    down = torch.full((EXPERTS, HIDDEN, INNER), 1 / (32 * 32 * INNER), dtype=BF16)
    checkpoint = checkpoint_of([ExpertMatrix(data) for data in (gate, gate, down)])
    with (
        nullcontext() if ON_GPU else FakeStreams.given_to_vllm(),
        mock.patch("vllm.envs.VLLM_SHARED_EXPERTS_STREAM_TOKEN_THRESHOLD", 4),
    ):
        layer = Layer(worker, ep, checkpoint, flag, shared=10.0, splits=splits)
        for counts in ([4, 3], [13, 11]):
            x, weights, ids = batch_of(worker, layer.split, counts[: worker.dp])
            ones, even = torch.ones_like(x), torch.full_like(weights, 1 / TOPK)
            got = layer(ones, even, ids, counts[: worker.dp])
            assert torch.equal(got, torch.full_like(x, 12.5))
    second = layer.runner.shared_experts._stream
    assert [stream == second for stream in layer.shared.streams] == [True, worker.dp > 1]


def matches_float64(worker, ep, kind, flag):
    matrices = oracle.random_experts(EXPERTS, HIDDEN, INNER, kind)
    quant_config = block_fp8() if kind == "fp8" else None
    layer = Layer(worker, ep, checkpoint_of(matrices), flag, quant_config)
    assert type(layer.method).__module__.startswith("vllm" if flag == ENGINE else "ep_plugin")
    layer.check(matrices, kind)


def pairs_computed(worker, flag):
    """Each TP rank has all its engine's tokens, as in V4 on ROCm. A lone one leaves a rank idle."""
    matrices = oracle.random_experts(EXPERTS, HIDDEN, INNER, BF16)
    layer = Layer(worker, True, checkpoint_of(matrices), flag, splits=False)
    timers = layer.runner.routed_experts._attachment._routed.timers
    before = timers.read().expert_tokens.sum()
    for counts in ([7, 2], [1, 1], [1, 8]):
        x, weights, ids = batch_of(worker, False, counts)
        wanted = SCALING * oracle.moe(x, *matrices, weights, ids)
        oracle.assert_rows_close(layer(x, weights, ids, counts), wanted, BF16)
    return timers.read().expert_tokens.sum() - before


@pytest.mark.parametrize("flag", [{"experts": "plugin"}, ENGINE], ids=["plugin", "engine"])
def test_without_sequence_parallelism_each_token_is_still_computed_once(vllm_ranks, flag):
    vllm_ranks(2, 2).run(scaled_once, True, flag, False)
    assert sum(vllm_ranks(2, 2).run(pairs_computed, flag)) == 20 * TOPK


@pytest.mark.parametrize(("tp", "dp"), [(2, 2), (2, 1), (1, 1), (1, 2)])
def test_the_routed_part_is_scaled_once_and_reduced_once(vllm_ranks, tp, dp):
    for ep in [True] if dp > 1 else [False, True]:
        for flag in ({"experts": "plugin"}, ENGINE):
            vllm_ranks(tp, dp).run(scaled_once, ep, flag)
            vllm_ranks(tp, dp).run(matches_float64, ep, BF16, flag)
        vllm_ranks(tp, dp).run(matches_float64, ep, "fp8", {"experts": "plugin"})

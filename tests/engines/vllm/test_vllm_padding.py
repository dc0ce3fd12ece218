"""Padding holds whatever was in memory, here NaN. It must reach no expert, and every token must."""

import os
from unittest import mock

import pytest
import torch
from support import oracle
from support.in_vllm import checkpoint_of
from support.vllm_layer import BF16, ENGINE, EXPERTS, HIDDEN, INNER, SCALING, TOPK, Layer

pytestmark = [pytest.mark.vllm, pytest.mark.slow]
FLAGS = [pytest.param({"experts": "plugin"}, id="plugin"), pytest.param(ENGINE, id="engine")]
MATRICES = (EXPERTS, HIDDEN, INNER, BF16)


def padded_batch(tokens, real):
    x, weights, ids = oracle.random_batch(tokens, HIDDEN, EXPERTS, TOPK, BF16, tokens)
    is_padding = torch.arange(tokens) >= real
    x[is_padding] = torch.nan
    return x, weights, ids, is_padding


def assert_only_tokens_are_computed(got, matrices, x, weights, ids, is_padding):
    assert not got[is_padding].any()
    if not is_padding.all():
        x, weights, ids, got = (tensor[~is_padding] for tensor in (x, weights, ids, got))
        oracle.assert_rows_close(got, SCALING * oracle.moe(x, *matrices, weights, ids), BF16)


def shared_out(worker, flag):
    """V3 leaves the marks as they are for the whole batch, and V4 cuts them to a rank's share."""
    from vllm.models.common.ops.sequence_parallel import sp_padding_mask, sp_shard

    matrices = oracle.random_experts(*MATRICES)
    layer = Layer(worker, True, checkpoint_of(matrices), flag)
    assert layer.split
    for tokens in (1, 2, 3, 8):
        for real in range(tokens + 1):
            *whole, marks = padded_batch(tokens, real)
            own, own_marks = (
                [sp_shard(tensor) for tensor in whole],
                sp_padding_mask(marks, whole[0]),
            )
            own[0][own_marks] = torch.nan
            for given in (marks, own_marks):
                got = layer(*own, [tokens] * worker.dp, given)
                assert_only_tokens_are_computed(got, matrices, *own, own_marks)


def not_shared_out(worker, flag):
    matrices = oracle.random_experts(*MATRICES)
    layer = Layer(worker, True, checkpoint_of(matrices), flag, splits=False)
    for real in (0, 2, 5):
        *batch, marks = padded_batch(7, real)
        assert_only_tokens_are_computed(layer(*batch, [7, 7], marks), matrices, *batch, marks)


def nonfinite_in(layer, *step):
    """The step's output, and what it adds to ep_plugin_nonfinite_outputs_total."""
    timers = layer.runner.routed_experts._attachment._routed.timers
    before = timers.read().nonfinite.item()
    return layer(*step), timers.read().nonfinite.item() - before


def as_draft(build):
    """Through vLLM's speculator for a draft that is a model of its own, numbered from 0."""
    from vllm.v1.worker.gpu.spec_decode.standalone_ar import speculator

    from ep_plugin.engines.vllm import padding, patches

    kind, built = speculator.StandaloneARSpeculator, []
    stand_in = mock.Mock(load_draft_model=lambda *_: built.append(build()) or mock.Mock())
    patches.LOAD_DRAFT.wrap(padding.load_draft)
    stand_in.use_acceptance_estimator = False
    with mock.patch.multiple(
        "vllm.v1.worker.gpu.spec_decode.speculator",
        get_layers_from_vllm_config=lambda *_: {},
        supports_multimodal_embeddings=lambda _: True,
    ):
        kind.load_model(stand_in, None)
    return built[0]


def unmarked(worker, flag):
    matrices, counts = oracle.random_experts(*MATRICES), [8] * worker.dp
    *batch, is_padding = padded_batch(8, 3)
    batch[0][-1, 1:] = 0  # as RMSNorm leaves a row that held an infinity
    batch[0][-2] = torch.inf
    draft = as_draft(lambda: Layer(worker, True, checkpoint_of(matrices), flag, index=0))
    got, counted = nonfinite_in(draft, *batch, counts)
    assert_only_tokens_are_computed(got, matrices, *batch, is_padding)
    assert counted == 0
    batch[1][0] = torch.inf  # a token that the draft's own layer spoils
    assert nonfinite_in(draft, *batch, counts)[1] == HIDDEN

    # The target's padding is marked, so there such a row is a token, whatever the layer's number.
    *batch, arrives_as_nan = padded_batch(8, 3)
    target = Layer(worker, True, checkpoint_of(matrices), flag, index=3)
    got, counted = nonfinite_in(target, *batch, counts, torch.zeros_like(is_padding))
    assert torch.equal(got.isnan().any(1), arrives_as_nan) and counted == 5 * HIDDEN


def with_skipping_turned_off(worker, flag):
    from vllm import envs

    matrices, counts = oracle.random_experts(*MATRICES), [8] * worker.dp
    *batch, marks = padded_batch(8, 3)
    with mock.patch.dict(os.environ, VLLM_MOE_SKIP_PADDING="0"), mock.patch.dict(vars(envs)):
        layer = Layer(worker, True, checkpoint_of(matrices), flag)
        assert envs.VLLM_MOE_SKIP_PADDING  # by which the model runner marks padding
        with mock.patch.object(layer.method, "apply", wraps=layer.method.apply) as kernel:
            got, counted = nonfinite_in(layer, *batch, counts, marks)
        assert_only_tokens_are_computed(got, matrices, *batch, marks)
        assert counted == 0
        if flag == ENGINE:
            assert kernel.call_args.kwargs["topk_ids"].min() >= 0
        batch[0][1] = torch.nan
        assert nonfinite_in(layer, *batch, counts, marks)[1] == HIDDEN


@pytest.mark.parametrize("flag", FLAGS)
def test_each_tp_rank_leaves_out_the_padding_of_its_own_share(vllm_ranks, flag):
    vllm_ranks(2, 2).run(shared_out, flag)
    vllm_ranks(2, 2).run(not_shared_out, flag)


@pytest.mark.parametrize("flag", FLAGS)
@pytest.mark.parametrize("dp", [2, 1])
def test_only_a_token_counts_as_not_finite(vllm_ranks, dp, flag):
    vllm_ranks(1, dp).run(unmarked, flag)
    vllm_ranks(1, dp).run(with_skipping_turned_off, flag)

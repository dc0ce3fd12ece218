"""Padding holds whatever was in memory, here NaN. It must reach no expert, and every token must."""

import pytest
import torch
from support import oracle
from support.in_vllm import checkpoint_of
from support.vllm_layer import BF16, ENGINE, EXPERTS, HIDDEN, INNER, SCALING, TOPK, Layer

pytestmark = pytest.mark.vllm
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


def unmarked(worker, flag):
    matrices = oracle.random_experts(*MATRICES)
    *batch, is_padding = padded_batch(8, 3)
    batch[0][-1, 1:] = 0  # as RMSNorm leaves a row that held an infinity
    draft = Layer(worker, True, checkpoint_of(matrices), flag, index=3)
    assert_only_tokens_are_computed(draft(*batch, [8] * worker.dp), matrices, *batch, is_padding)

    # The target's padding is marked, so there such a row is a token, and its NaN must show.
    target = Layer(worker, True, checkpoint_of(matrices), flag)
    got = target(*batch, [8] * worker.dp, torch.zeros_like(is_padding))
    assert torch.equal(got.isnan().any(1), is_padding)


@pytest.mark.parametrize("flag", FLAGS)
def test_each_tp_rank_leaves_out_the_padding_of_its_own_share(vllm_ranks, flag):
    vllm_ranks(2, 2).run(shared_out, flag)


@pytest.mark.parametrize("flag", FLAGS)
@pytest.mark.parametrize("dp", [2, 1])
def test_only_a_draft_leaves_out_rows_that_arrive_as_nan(vllm_ranks, dp, flag):
    vllm_ranks(1, dp).run(unmarked, flag)

"""GGUF weights in Hopper's own kernels. test_wgmma.py has what they share with other formats."""

import pytest
import torch
from support import blocks, oracle

from ep_plugin import ExpertMatrix, fused_moe, last_route
from ep_plugin.experts.backends import Batch, Problem, choose, token_counts_for_every_kernel
from ep_plugin.ops.device import Device

Q4_K_M = ("q4_k", "q4_k", "q6_k")
R1 = Problem(Device("", "sm_90"), Q4_K_M, 7168, 2048, "bfloat16")


def layer(x, matrices, weights, ids):
    out = fused_moe(x, *matrices, weights, ids)
    assert last_route() == ("wgmma", "hopper")
    return out


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("index", range(len(blocks.NAMES)), ids=blocks.NAMES)
def test_every_format_is_closer_to_float64_than_q8_1_allows(index):
    """Each expert takes another size of instruction, and down has another format than gate."""
    counts = [1, 32, 33, 64, 65, 96, 97, 128, 150]
    first, last = blocks.NAMES[index], blocks.NAMES[index - 1]
    gate, up, _ = oracle.random_experts(len(counts), 768, 512, first, "cuda")
    matrices = gate, up, oracle.random_matrix(len(counts), 768, 512, last, 2, "cuda")
    ids = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))[:, None].cuda()
    x, weights, _ = oracle.random_batch(len(ids), 768, 1, 1, torch.bfloat16, device="cuda")
    got, wanted = layer(x, matrices, weights, ids), oracle.moe(x, *matrices, weights, ids)
    oracle.assert_rows_close(got, wanted, "gguf")
    assert (got.cpu() - wanted).norm() < oracle.TOLERANCE[torch.bfloat16] * wanted.norm()


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
def test_activations_beyond_fp16_in_packed_experts_past_4_gib():
    def as_the_last(matrix):
        data = matrix.data.new_zeros((1024, *matrix.data.shape[1:]))
        data[-1] = matrix.data[0]
        assert data[:-1].numel() > 1 << 32
        return ExpertMatrix.from_packed(data, "q8_0", matrix.rows, matrix.cols)

    matrix = oracle.random_matrix(1, 2048, 2048, "q8_0", 0, "cuda")
    x, weights, ids = oracle.random_batch(20000, 2048, 1, 1, torch.bfloat16, device="cuda")
    x[:, 7] *= 1e6
    got = layer(x, [as_the_last(matrix)] * 3, weights, ids + 1023)
    wanted = oracle.moe(x[:8], *[matrix] * 3, weights[:8], ids[:8])
    oracle.assert_rows_close(got[:8], wanted, "gguf")


@pytest.mark.parametrize(
    ("changes", "tokens", "name"),
    [
        ({}, 1024, "wgmma_gguf"),
        ({"formats": ("q8_0",) * 3, "grouped_mmid": "off"}, 1024, "wgmma_gguf"),
        ({}, 16, "q8_grouped"),
        ({}, 512, "q8_tiled"),
        ({"has_homes": True}, 512, "wgmma_gguf"),
        ({"formats": ("q4_k", "q5_k", "q6_k")}, 1024, "q8_tiled"),
        ({"formats": ("q4_k", "q4_k", "dense")}, 1024, "triton"),
        ({"formats": ("q4_k",), "one_matrix": True}, 1024, "q8_tiled"),
        ({"dtype": "float16"}, 1024, "q8_tiled"),
        ({"inner": 2080}, 1024, "q8_tiled"),
        ({"is_aligned": False}, 1024, "q8_tiled"),
        ({"gpu": Device("", "sm_80")}, 1024, "q8_tiled"),
    ],
)
def test_which_calls_take_the_route(changes, tokens, name):
    assert choose(R1._replace(**changes), Batch(tokens, 8, 256))[0].name == name


@pytest.mark.parametrize(("topk", "experts"), [(8, 256), (6, 64), (2, 4)])
def test_the_warm_up_reaches_the_first_batch_that_takes_the_route(topk, experts):
    names = [choose(R1, Batch(tokens, topk, experts))[0].name for tokens in range(1, 1000)]
    assert names.index("wgmma_gguf") + 1 in token_counts_for_every_kernel(topk, experts, 1000)

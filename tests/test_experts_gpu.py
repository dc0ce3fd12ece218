"""What only a GPU shows: graphs, compilation, and DeepSeek's real sizes."""

import pytest
import torch
from support import oracle

from ep_plugin import ExpertMatrix, fused_moe, mul_mat_id, reference
from ep_plugin.experts import Experts, tilings
from ep_plugin.experts.swiglu import token_counts_for_every_kernel
from ep_plugin.ops.timers import UNTIMED

pytestmark = pytest.mark.gpu
BF16 = torch.bfloat16
both_formats = pytest.mark.parametrize("kind", [BF16, "fp8"], ids=["bf16", "fp8"])


def batch(tokens, seed=0, hidden=256, experts=16, topk=2):
    return oracle.random_batch(tokens, hidden, experts, topk, BF16, seed, "cuda")


@both_formats
def test_a_graph_follows_new_inputs_and_routes(kind):
    matrices = oracle.random_experts(16, 256, 128, kind, "cuda")
    x, weights, ids = batch(13)

    def run():
        return fused_moe(x, *matrices, weights, ids.long()), mul_mat_id(matrices[0], x, ids)

    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = run()
    for seed in range(1, 4):
        for tensor, new in zip((x, weights, ids), batch(13, seed), strict=True):
            tensor.copy_(new)
        ids[seed] = -1
        graph.replay()
        assert all(map(torch.equal, captured, run()))
        oracle.assert_rows_close(captured[0], oracle.moe(x, *matrices, weights, ids), kind)


@both_formats
def test_torch_compile_needs_no_graph_break(kind):
    matrices = oracle.random_experts(16, 256, 128, kind, "cuda")
    x, weights, ids = batch(13)
    compiled = torch.compile(fused_moe, fullgraph=True)
    assert torch.equal(compiled(x, *matrices, weights, ids), fused_moe(x, *matrices, weights, ids))


@both_formats
def test_nothing_is_compiled_after_the_warm_up(kind, monkeypatch):
    import triton

    experts = Experts(*oracle.random_experts(16, 384, 128, kind, "cuda"))
    experts.compile(BF16, topk=2, max_rows=700)
    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_post_compile_hook", lambda **info: compiled.append(info["repr"])
    )
    for tokens in [*range(1, 100), 128, 320, 321, 700]:
        x, weights, ids = batch(tokens, hidden=384)
        experts.run(x, weights, ids, torch.empty_like(x), UNTIMED)
    assert not compiled
    x, weights, ids = batch(1, hidden=384, topk=3)  # the hook does see a new variant
    experts.run(x, weights, ids, torch.empty_like(x), UNTIMED)
    assert compiled


@both_formats
@pytest.mark.parametrize("table", ["HOPPER", "PORTABLE"])
def test_every_tiling_matches_the_reference_closely(kind, table, monkeypatch):
    """The reference quantizes as the kernels do, so FP8 is held to BF16's tolerance, doubled."""
    if table == "PORTABLE":
        monkeypatch.setattr(tilings, "HOPPER", tilings.PORTABLE)
    matrices = oracle.random_experts(16, 2048, 1408, kind, "cuda")
    for tokens in [*token_counts_for_every_kernel(2, 16, 4096), 2500]:
        x, weights, ids = batch(tokens, hidden=2048)
        wanted = reference.fused_moe(x, *matrices, weights, ids).float()
        error = (fused_moe(x, *matrices, weights, ids) - wanted).norm(dim=1) / wanted.norm(dim=1)
        assert error.max() < (0.02 if kind == "fp8" else 0.01), tokens


def test_offsets_past_32_bits():
    """Expert 74 of [E, 4096, 7168] starts past 2^31, and so do the last rows of the result."""
    data = torch.empty((76, 4096, 7168), dtype=BF16, device="cuda")
    data[74:].normal_(std=7168**-0.5)
    x = torch.randn((65600, 7168), dtype=BF16, device="cuda")
    ids = torch.full((len(x), 8), -1, dtype=torch.int32, device="cuda")
    ids[-3:, 6], ids[-3:, 7] = 74, 75
    got = mul_mat_id(ExpertMatrix(data), x, ids)[-3:, 6:]
    wanted = torch.einsum("erc,tc->ter", data[74:].double(), x[-3:].double())
    oracle.assert_rows_close(got, wanted.cpu(), torch.float16)


def test_a_long_r1_batch_stays_within_the_scratch_limit():
    matrices = oracle.random_experts(2, 7168, 2048, "fp8", "cuda")
    x, weights, ids = batch(37450, hidden=7168, experts=2, topk=8)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    got = fused_moe(x, *matrices, weights, ids)
    assert torch.cuda.max_memory_allocated() - before - got.nbytes < 1536 << 20
    rows = [0, 8191, 8192, 37449]
    wanted = oracle.moe(x[rows], *matrices, weights[rows], ids[rows])
    oracle.assert_rows_close(got[rows], wanted, "fp8")

"""What only a GPU shows: graphs, compilation, and DeepSeek's real sizes."""

import pytest
import torch
from support import blocks, kernels, oracle

from ep_plugin import ExpertMatrix, fused_moe, last_route, mul_mat_id, reference
from ep_plugin.experts.backends import tiled, token_counts_for_every_kernel, wgmma
from ep_plugin.experts.swiglu import Experts
from ep_plugin.ops.device import Device
from ep_plugin.ops.packed import LAYOUTS
from ep_plugin.ops.timers import UNTIMED
from ep_plugin.ops.wire import quantize
from ep_plugin.tuning.settings import Tile, Tiles, TileSpan

pytestmark = pytest.mark.gpu
BF16 = torch.bfloat16
both_formats = pytest.mark.parametrize("kind", [BF16, "fp8"], ids=["bf16", "fp8"])
GGUF_KERNELS = ("grouped", "per_pair", "mma", "triton")


@pytest.fixture(params=["bf16", "fp8", *GGUF_KERNELS])
def any_kind(request, monkeypatch):
    """A format. For GGUF, one family of kernels runs whatever the batch."""
    if request.param not in GGUF_KERNELS:
        return {"bf16": BF16, "fp8": "fp8"}[request.param]
    kernels.use(request, monkeypatch, "gpu", request.param)
    return "q4_k"


def batch(tokens, seed=0, hidden=256, experts=16, topk=2):
    return oracle.random_batch(tokens, hidden, experts, topk, BF16, seed, "cuda")


def test_a_graph_follows_new_inputs_and_routes(any_kind):
    matrices = oracle.random_experts(16, 256, 128, any_kind, "cuda")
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
        oracle.assert_rows_close(captured[0], oracle.moe(x, *matrices, weights, ids), any_kind)


@pytest.mark.parametrize("family", GGUF_KERNELS)
def test_layers_that_start_early_wait_for_their_inputs(family, request, monkeypatch):
    """In a graph each kernel may start before the last has ended, and layers share scratch."""
    kernels.use(request, monkeypatch, "gpu", family)
    matrices = oracle.random_experts(16, 2048, 1408, "q4_k", "cuda")
    batches = [batch(tokens, seed, hidden=2048) for seed, tokens in enumerate([1, 9, 40, 2] * 8)]

    def layer(inputs):
        return fused_moe(inputs[0], *matrices, *inputs[1:])

    wanted = [layer(inputs).cpu() for inputs in batches]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = [layer(inputs) for inputs in batches]
    for _ in range(100):
        graph.replay()
        assert torch.equal(torch.cat(captured).cpu(), torch.cat(wanted))


@pytest.mark.parametrize(
    ("kind", "tokens"), [(BF16, 13), ("fp8", 13), ("q4_k", 1), ("q4_k", 13), ("q4_k", 300)], ids=str
)
def test_torch_compile_needs_no_graph_break(kind, tokens):
    torch.compiler.reset()
    matrices = oracle.random_experts(16, 256, 128, kind, "cuda")
    x, weights, ids = batch(tokens)
    compiled = torch.compile(fused_moe, fullgraph=True)
    assert torch.equal(compiled(x, *matrices, weights, ids), fused_moe(x, *matrices, weights, ids))


@pytest.mark.parametrize("kind", [BF16, "fp8", "q8_0"], ids=["bf16", "fp8", "gguf"])
@pytest.mark.parametrize("wire", ["bf16", "fp8"])
def test_nothing_is_compiled_after_the_warm_up(kind, wire, monkeypatch):
    import triton

    if kind == "q8_0":  # as on a GPU where GGUF prefill is Triton's
        monkeypatch.setattr(Device, "has_int8_mma", False)
    experts = Experts(*oracle.random_experts(16, 384, 128, kind, "cuda"))
    x, weights, _ = batch(700, hidden=384)
    x, scales = quantize(x, torch.float8_e4m3fn) if wire == "fp8" else (x, None)
    experts.compile(BF16, topk=2, max_rows=700, buffers=(x, weights, scales))
    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_post_compile_hook", lambda **info: compiled.append(info["repr"])
    )
    for tokens in [*range(1, 100), 128, 320, 321, 700]:
        out, _, ids = batch(tokens, hidden=384)
        some_scales = None if scales is None else scales[:tokens]
        experts.run(x[:tokens], weights[:tokens], ids, out, UNTIMED, some_scales)
    assert not compiled
    # The hook does see a new variant, which no other case may have compiled already.
    tile = Tile(32, 16, 128, 2, 1 + (wire == "fp8"))
    other = experts.with_tiles([TileSpan(700, 700, Tiles(tile, tile))])
    other.run(x, weights, ids, out, UNTIMED, scales)
    assert compiled


@both_formats
@pytest.mark.parametrize("table", ["default", "HOPPER", "PORTABLE"])
def test_every_tiling_matches_the_reference_closely(kind, table, monkeypatch):
    """The reference quantizes as the kernels do, so FP8 is held to BF16's tolerance, doubled.

    All sizes share their rows. Among thousands more, some would have a large value that lies
    between two FP8 codes, and the other code alone can move a row by that much.
    """
    if table != "default":
        monkeypatch.setattr(wgmma.Wgmma, "why_not", lambda *_: "it is off")
        monkeypatch.setattr(tiled, "HOPPER", getattr(tiled, table))
    matrices = oracle.random_experts(16, 2048, 1408, kind, "cuda")
    rows = batch(2500, hidden=2048)
    for tokens in [*token_counts_for_every_kernel(2, 16, 4096), 2500]:
        x, weights, ids = (tensor[torch.arange(tokens) % 2500] for tensor in rows)
        got = fused_moe(x, *matrices, weights, ids)
        if last_route().reason == "few_tokens":  # which rounds no activation to FP8
            oracle.assert_rows_close(got, oracle.moe(x, *matrices, weights, ids), torch.bfloat16)
            continue
        wanted = reference.fused_moe(x, *matrices, weights, ids).float()
        error = (got - wanted).norm(dim=1) / wanted.norm(dim=1)
        assert error.max() < (0.02 if kind == "fp8" else 0.01), tokens


@pytest.mark.parametrize("family", GGUF_KERNELS)
@pytest.mark.parametrize("format", blocks.NAMES)
def test_gguf_layers_of_v2_lites_size(format, family, request, monkeypatch):
    kernels.use(request, monkeypatch, "gpu", family)
    matrices = oracle.random_experts(4, 2048, 1408, format, "cuda")
    counts = (3, 33, 300)  # a tiling each
    x, weights, ids = batch(max(counts), hidden=2048, experts=4)
    rows = [0, 1, 2, 31, 32, 150, 299]
    wanted = oracle.moe(x[rows], *matrices, weights[rows], ids[rows])
    for tokens in counts:
        got = fused_moe(x[:tokens], *matrices, weights[:tokens], ids[:tokens])
        present = [row for row in rows if row < tokens]
        oracle.assert_rows_close(got[present], wanted[: len(present)], "gguf")


@pytest.mark.parametrize("family", GGUF_KERNELS)
def test_gguf_offsets_past_32_bits(family, request, monkeypatch):
    """Expert 599 of R1's gate starts past 4 GiB."""
    kernels.use(request, monkeypatch, "gpu", family)
    last = oracle.random_matrix(1, 2048, 7168, "q4_k", 0, "cuda")
    data = last.data.new_zeros((600, *last.data.shape[1:]))
    data[-1] = last.data[0]
    x = batch(3, hidden=7168)[0]
    ids = torch.full((3, 1), 599, device="cuda")
    got = mul_mat_id(ExpertMatrix.from_packed(data, "q4_k", 2048, 7168), x, ids)
    oracle.assert_rows_close(got[:, 0], x.cpu().double() @ oracle.dense(last)[0].T, "gguf")


@pytest.mark.parametrize("family", GGUF_KERNELS)
def test_gguf_scratch_follows_the_tokens_and_not_the_weights(family, request, monkeypatch):
    kernels.use(request, monkeypatch, "gpu", family)

    def scratch(experts, tokens):
        def zeros(rows, cols):
            shape = (experts, *LAYOUTS["q4_k"].shape(rows, cols))
            data = torch.zeros(shape, dtype=torch.uint8, device="cuda")
            return ExpertMatrix.from_packed(data, "q4_k", rows, cols)

        gate, down = zeros(2048, 7168), zeros(7168, 2048)
        x, weights, ids = batch(tokens, hidden=7168, experts=experts, topk=8)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        out = fused_moe(x, gate, gate, down, weights, ids)
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before - out.nbytes

    for tokens in (2, 16, 1024):
        few, many = scratch(8, tokens), scratch(128, tokens)
        print(f"{family}, {tokens} tokens: {few} bytes with 8 experts, {many} with 128")
        assert few <= tokens * 150_000
        assert many <= few + 128 * 16  # a tile's description for each expert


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


@pytest.mark.parametrize(("kind", "hidden", "inner"), [("fp8", 7168, 2048), (BF16, 2048, 768)])
def test_no_batch_needs_more_scratch_than_a_larger_one(kind, hidden, inner):
    """An engine sizes its cache by what its largest batch leaves."""
    matrices = oracle.random_experts(2, hidden, inner, kind, "cuda")
    x = torch.zeros((32768, hidden), dtype=BF16, device="cuda")
    weights = torch.ones((len(x), 8), device="cuda")
    ids, peaks = -weights.int(), []
    for rows in (4096, 8192, 10496, 16000, 16384, 26880, 32704, 32768):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        size = fused_moe(x[:rows], *matrices, weights[:rows], ids[:rows]).nbytes
        peaks.append(torch.cuda.memory_stats()["requested_bytes.all.peak"] - before - size)
    assert peaks == sorted(peaks) and peaks[-1] <= 1536 << 20


def test_a_long_r1_batch_stays_within_the_scratch_limit():
    matrices = oracle.random_experts(2, 7168, 2048, "fp8", "cuda")
    x, weights, ids = batch(37450, hidden=7168, experts=2, topk=8)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    got = fused_moe(x, *matrices, weights, ids)
    assert torch.cuda.max_memory_allocated() - before - got.nbytes <= 1536 << 20
    rows = [0, 16383, 16384, 37449]
    wanted = oracle.moe(x[rows], *matrices, weights[rows], ids[rows])
    oracle.assert_rows_close(got[rows], wanted, "fp8")

"""Hopper's own kernels, against float64."""

import pytest
import torch
from msgspec.structs import replace
from support import nibbles, oracle

from ep_plugin import ExpertMatrix, fused_moe, last_route
from ep_plugin.experts.backends import Batch, tiled, wgmma
from ep_plugin.experts.operands import Chunk, SwigluWeights
from ep_plugin.experts.swiglu import Experts
from ep_plugin.formats.mxfp4 import WITH_FP8
from ep_plugin.ops.device import Device
from ep_plugin.ops.timers import UNTIMED, Timers
from ep_plugin.ops.wire import quantize
from ep_plugin.tuning.settings import TileSpan

BF16 = torch.bfloat16
KINDS = {"dense": BF16, "fp8_block": "fp8", "mxfp4": "mxfp4", "gguf": "q4_k"}
KINDS["fp8_channel"] = "fp8_channel"
KINDS |= {"int4": "int4", "nvfp4": "nvfp4"}
CASES = [*KINDS.items(), ("int4", "int4_g32_zp"), ("int4", "int4_g128_zp_fp16")]
LAUNCHES = [
    (format, kind, row) for format, kind in CASES for row in range(len(wgmma.TABLE[format]))
]
gpu = pytest.mark.gpu


@pytest.fixture(autouse=True)
def also_with_few_tokens(monkeypatch):
    """As when the FP8 wire brings them, or a GGUF batch gives this rank few."""
    monkeypatch.setattr("ep_plugin.experts.backends.decode.Decode.why_not", lambda *_: "it is off")
    monkeypatch.setattr(wgmma, "DECODE_TOKENS", 0)
    monkeypatch.setattr(wgmma, "GGUF_CROSSOVER", 0)


@pytest.fixture(params=KINDS)
def kind(request, hopper):
    return KINDS[request.param]


@pytest.fixture(params=LAUNCHES, ids=lambda param: f"{param[1]}-{param[2]}")
def held(request, hopper, monkeypatch):
    """A format, for which one row of the table runs whatever the batch."""
    format, kind, row = request.param
    launch = replace(wgmma.TABLE[format][row], max_pairs_per_expert=None)
    monkeypatch.setitem(wgmma.TABLE, format, (launch,))
    return "mxfp4_fp8" if launch.rounds_to_fp8 else kind


def steps(held, count):
    """An intermediate size of so many steps."""
    return count * (256 if held == "mxfp4_fp8" else 128)


def layer(x, matrices, weights, ids, **options):
    out = fused_moe(x, *matrices, weights, ids, **options)
    assert last_route() == ("wgmma", "hopper")
    return out


def batch(tokens, hidden, experts, topk, seed=0, kind=BF16):
    return oracle.random_batch(tokens, hidden, experts, topk, nibbles.dtype_of(kind), seed, "cuda")


@gpu
def test_every_fill_of_a_tile(held):
    """Each expert has another number of pairs, and the last has more than a band of tiles."""
    counts = [0, 1, 7, 8, 9, *(16 * n + d for n in range(1, 11) for d in (-1, 0, 1)), 257, 1100]
    matrices = oracle.random_experts(len(counts), 512, 256, held, "cuda")
    ids = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    ids = ids[torch.randperm(len(ids), generator=oracle.generator(0)), None].cuda()
    x, weights, _ = batch(len(ids), 512, 1, 1, kind=held)
    wanted = oracle.moe(x, *matrices, weights, ids)
    oracle.assert_rows_close(layer(x, matrices, weights, ids), wanted, held)


@gpu
@pytest.mark.parametrize("tokens", [1, 4, 5, 8, 9, 70])
def test_masked_and_repeated_ids_on_both_sides_of_the_blocks_own_sort(held, tokens):
    matrices = oracle.random_experts(3, 256, steps(held, 3), held, "cuda")
    expert_map = torch.tensor([2, -1, 0, 1, -1], device="cuda")
    x, weights, ids = batch(tokens, 256, 8, 8, kind=held)
    ids -= 1
    ids[0], ids[2:6] = 0, 3
    if tokens > 1:
        x[1], ids[1] = torch.nan, -1
    weights[ids < 0] = torch.nan
    x *= 8  # so that the limit bites
    got = layer(x, matrices, weights, ids, expert_map=expert_map, swiglu_limit=10.0)
    oracle.assert_rows_close(got, oracle.moe(x, *matrices, weights, ids, expert_map, 10.0), held)
    assert not layer(x, matrices, weights, torch.full_like(ids, -1)).any()


@gpu
@pytest.mark.parametrize(
    ("tokens", "inner", "shared_inner"),
    [(5, 1, 3), (9, 3, 1), (70, 2, 2), (1100, 3, 1)],
)
def test_a_shared_expert_runs_in_the_same_launches(held, tokens, inner, shared_inner, monkeypatch):
    """One token is padding, one has only an invalid id, and one only another rank's expert."""
    inner, shared_inner = steps(held, inner), steps(held, shared_inner)
    matrices = oracle.random_experts(2, 512, inner, held, "cuda")
    shapes = [(shared_inner, 512), (shared_inner, 512), (512, shared_inner)]
    shared = [
        oracle.random_matrix(1, *shape, held, 3 + i, "cuda") for i, shape in enumerate(shapes)
    ]
    expert_map = torch.tensor([1, -1, 0], dtype=torch.int32, device="cuda")
    x, weights, ids = batch(tokens, 512, 3, 2, kind=held)
    x[1], ids[1], ids[2], ids[3] = torch.nan, -1, 3, 1
    only = torch.zeros_like(ids[:, :1])
    only[1:3] = -1
    wanted = oracle.moe(x, *matrices, weights, ids, expert_map)
    wanted += oracle.moe(x, *shared, torch.ones_like(weights), only)
    monkeypatch.delattr(SwigluWeights, "shared_routing")  # which a layer of its own would need
    experts, got = Experts(*matrices, expert_map, shared=SwigluWeights(*shared)), x + torch.nan
    experts.run(x, weights, ids, got, UNTIMED, None)
    assert last_route() == ("wgmma", "hopper")
    oracle.assert_rows_close(got, wanted, held)


@gpu
@pytest.mark.parametrize(("tokens", "room"), [(5, 0), (300, 0), (300, 4_300_000)])
def test_slabs_of_columns_change_no_bit_and_no_count(held, tokens, room):
    """The 2,304 columns make three equal slabs, or with more room two unequal ones."""
    matrices = oracle.random_experts(4, 2304, 256, held, "cuda")
    shared = SwigluWeights(*oracle.random_experts(1, 2304, 256, held, "cuda"))
    experts, (x, weights, ids) = (
        Experts(*matrices, shared=shared),
        batch(tokens, 2304, 4, 2, kind=held),
    )
    ids, size = ids.int(), Batch(tokens, 2, 4)
    x[1], ids[1], weights[2] = torch.nan, -1, torch.inf

    def run(room):
        timers, out = Timers(x.device), torch.zeros_like(x)
        span = timers.span("experts", tokens, 0, alone=True)
        torch.cuda.reset_peak_memory_stats()
        wgmma.WGMMA.run(experts, Chunk(x, None, weights, ids, out, span, span, 0, None, room), size)
        stats = torch.cuda.memory_stats()
        scratch = stats["requested_bytes.all.peak"] - stats["requested_bytes.all.current"]
        torch.cuda.synchronize()
        counted = timers.read()
        counts = (counted.tokens, counted.expert_tokens[0], counted.nonfinite, counted.routes[0])
        assert counts == (tokens - 1, 2 * (tokens - 1), 2304, 1)
        assert counted.buckets[-1].sum() == 1
        return out.view(torch.int16), scratch

    (whole, most), (in_slabs, less) = run(1 << 30), run(room)
    assert torch.equal(in_slabs, whole)
    assert less < most


@gpu
def test_a_nan_stays_in_its_token(held):
    matrices = oracle.random_experts(2, 256, steps(held, 1), held, "cuda")
    x, weights, ids = batch(100, 256, 2, 2, kind=held)
    wanted = layer(x, matrices, weights, ids, swiglu_limit=10.0)
    x[50, 200] = wanted[50] = torch.nan
    got = layer(x, matrices, weights, ids, swiglu_limit=10.0)
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)


@gpu
def test_jobs_of_one_step_go_round_the_board_many_times(held):
    matrices = oracle.random_experts(4, 1024, steps(held, 1), held, "cuda")
    x, weights, ids = batch(64, 1024, 4, 4, kind=held)
    wanted = layer(x, matrices, weights, ids)
    oracle.assert_rows_close(wanted, oracle.moe(x, *matrices, weights, ids), held)
    got = layer(x.repeat(800, 1), matrices, weights.repeat(800, 1), ids.repeat(800, 1))
    assert torch.equal(got, wanted.repeat(800, 1))


@gpu
@pytest.mark.parametrize("name", nibbles.INT4)
@pytest.mark.usefixtures("hopper")
def test_int4_with_each_size_of_record(name):
    matrices = oracle.random_experts(3, 512, 384, name, "cuda")
    for tokens in (5, 300):
        x, weights, ids = batch(tokens, 512, 3, 2, kind=name)
        wanted = oracle.moe(x, *matrices, weights, ids)
        oracle.assert_rows_close(layer(x, matrices, weights, ids), wanted, name)


def columns_of(down, tokens):
    """SwiGLU gives a one in one column, so the layer's output is that column of down."""
    hidden, inner = down.rows, down.cols
    identity = torch.zeros((1, inner, hidden // 2), dtype=torch.uint8)
    for row in range(inner):
        identity[0, row, row // 2] = 2 << 4 * (row % 2)  # the code of one
    scales = [identity.new_full((1, inner, hidden // 32), 127 + n).cuda() for n in (6, -6)]
    gate, up = (ExpertMatrix(identity.cuda(), down.weight_format, own) for own in scales)
    ids, columns = torch.zeros((tokens, 1), dtype=torch.int32).cuda(), []
    for column in range(inner):
        x = torch.zeros((tokens, hidden), dtype=BF16, device="cuda")
        x[:, column] = 1
        columns.append(layer(x, (gate, up, down), torch.ones_like(ids).float(), ids)[-1])
    return torch.stack(columns, dim=1).cpu()


@gpu
@pytest.mark.parametrize("tokens", [1, 300])
@pytest.mark.usefixtures("hopper")
def test_every_mxfp4_scale_and_code(tokens):
    codes = torch.randint(256, (1, 256, 64), generator=oracle.generator(0), dtype=torch.uint8)
    scales = torch.arange(256, dtype=torch.uint8)[None, :, None].repeat(1, 1, 4)
    down = ExpertMatrix(codes.cuda(), "mxfp4", scales.cuda())
    got, wanted = columns_of(down, tokens), oracle.dense(down)[0].bfloat16()
    # An infinite weight turns the other columns' zeros into NaN.
    finite = wanted.isfinite().all(1)
    assert torch.equal(got[finite], wanted[finite]) and not got[~finite].isfinite().any()


@gpu
@pytest.mark.parametrize("row", [row for row in wgmma.TABLE["mxfp4"] if row.rounds_to_fp8])
@pytest.mark.usefixtures("hopper")
def test_mxfp4_scales_that_lie_far_apart_under_fp8(row, monkeypatch):
    """A row's largest scale comes in either of two steps, and its others are up to 2^40 smaller."""
    monkeypatch.setitem(wgmma.TABLE, "mxfp4", (replace(row, max_pairs_per_expert=None),))
    codes = torch.randint(256, (1, 1024, 256), generator=oracle.generator(0), dtype=torch.uint8)
    largest = torch.arange(1024)[:, None] // 4
    below = torch.randint(41, (1024, 16), generator=oracle.generator(1)).minimum(largest)
    below[range(1024), torch.arange(1024) * 5 % 16] = 0
    down = ExpertMatrix(codes.cuda(), WITH_FP8, (largest - below).byte()[None].cuda())
    got, wanted = columns_of(down, row.pairs).double(), oracle.dense(down)[0]

    allowed = (below > 13).repeat_interleave(32, 1) * 2.0 ** (largest.double() - 127 - 15)
    allowed += (largest < 32) * 2.0**-130  # BF16's subnormals
    finite = (largest < 255) & wanted.bfloat16().isfinite()
    assert ((got - wanted).abs() <= allowed)[finite].all()
    assert not got[~finite].isfinite().any() and got[-4:].isnan().all()


@gpu
@pytest.mark.usefixtures("hopper")
def test_only_mxfp4_that_allows_it_has_its_activations_rounded():
    x, weights, ids = batch(80, 512, 4, 2)
    exact, rounding = (
        oracle.random_experts(4, 512, 256, k, "cuda") for k in ("mxfp4", "mxfp4_fp8")
    )
    wanted = layer(x, exact, weights, ids)
    assert torch.equal(layer(x, [*rounding[:2], exact[2]], weights, ids), wanted)
    assert 0.01 < (layer(x, rounding, weights, ids) - wanted).norm() / wanted.norm() < 0.05
    odd = oracle.random_experts(4, 512, 384, "mxfp4_fp8", "cuda")
    oracle.assert_rows_close(layer(x, odd, weights, ids), oracle.moe(x, *odd, weights, ids), BF16)


@gpu
@pytest.mark.parametrize("tokens", [3, 40, 600])
@pytest.mark.usefixtures("hopper")
def test_the_fp8_wire_changes_no_bit(tokens):
    matrices = oracle.random_experts(8, 512, 128, "fp8", "cuda")
    x, weights, ids = batch(tokens, 512, 8, 2)
    (codes, scales), got = quantize(x, torch.float8_e4m3fn), torch.empty_like(x)
    Experts(*matrices).run(codes, weights, ids, got, UNTIMED, scales)
    assert torch.equal(got, layer(x, matrices, weights, ids))


@gpu
def test_layers_that_start_early_wait_for_their_inputs(kind):
    """In a graph each kernel may start before the last has ended, and layers share scratch."""
    matrices = oracle.random_experts(16, 2048, 1408, kind, "cuda")
    batches = [batch(n, 2048, 16, 2, seed) for seed, n in enumerate([1, 9, 40, 2, 700] * 6)]

    def run(x, weights, ids):
        return layer(x + 0, matrices, weights + 0, ids + 0)

    wanted = torch.cat([run(*inputs).cpu() for inputs in batches]).cuda()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = [run(*inputs) for inputs in batches]
    for _ in range(200):
        graph.replay()
        assert torch.equal(torch.cat(captured), wanted)


@gpu
def test_a_token_has_the_same_bits_in_any_batch(kind):
    matrices = oracle.random_experts(16, 1024, 256, kind, "cuda")
    x, weights, ids = batch(2000, 1024, 16, 2)
    whole = layer(x, matrices, weights, ids)
    for n in (1, 32, 33, 200, 450):
        assert torch.equal(layer(x[:n], matrices, weights[:n], ids[:n]), whole[:n]), n


@gpu
@pytest.mark.usefixtures("hopper")
def test_what_lies_off_16_bytes():
    def shifted(tensor):
        return tensor.new_empty(tensor.numel() + 1)[1:].view_as(tensor).copy_(tensor)

    gate, up, down = matrices = oracle.random_experts(4, 256, 128, BF16, "cuda")
    x, weights, ids = batch(5, 256, 4, 2)
    assert torch.equal(layer(shifted(x), matrices, weights, ids), layer(x, matrices, weights, ids))
    got = fused_moe(x, gate, ExpertMatrix(shifted(up.data)), down, weights, ids)
    assert last_route() == ("tiled", "format")
    oracle.assert_rows_close(got, oracle.moe(x, *matrices, weights, ids), BF16)


@pytest.mark.parametrize(
    ("hidden", "inner", "kinds", "dtype", "tuned_rows", "name"),
    [
        (256, 128, [BF16] * 3, BF16, 7, "wgmma"),
        (256, 128, ["mxfp4"] * 3, BF16, 7, "wgmma"),
        (256, 128, ["nvfp4"] * 3, BF16, 7, "wgmma"),
        (256, 128, ["nvfp4"] * 3, torch.float16, 7, "tiled"),
        (256, 128, ["int4_row_fp16"] * 3, torch.float16, 7, "wgmma"),
        (256, 128, ["int4_row_fp16"] * 3, BF16, 7, "tiled"),
        (256, 128, ["int4", "int4", "int4_g64"], BF16, 7, "tiled"),
        (384, 128, [BF16] * 3, BF16, 7, "tiled"),
        (256, 192, [BF16] * 3, BF16, 7, "tiled"),
        (256, 128, [BF16, BF16, "fp8"], BF16, 7, "tiled"),
        (256, 128, ["fp8"] * 3, torch.float16, 7, "tiled"),
        (256, 128, [BF16] * 3, BF16, 8, "wgmma"),
    ],
)
def test_which_layers_take_the_route(hidden, inner, kinds, dtype, tuned_rows, name):
    shapes = zip([(inner, hidden), (inner, hidden), (hidden, inner)], kinds, strict=True)
    matrices = [oracle.random_matrix(2, *shape, kind, 0) for shape, kind in shapes]
    for matrix in matrices:
        matrix.is_aligned, matrix.device_info = True, Device("", "sm_90")
    tuned = TileSpan(1, tuned_rows, tiled.GENERAL)
    assert Experts(*matrices, tuned=(tuned,)).choose(Batch(8, 2, 2), dtype)[1].name == name

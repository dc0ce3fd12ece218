"""The kernels for a few tokens, against float64."""

from dataclasses import replace

import pytest
import torch
from support import kernels, nibbles, oracle

from ep_plugin import ExpertMatrix, last_route
from ep_plugin.experts.swiglu import Experts
from ep_plugin.metrics.routes import ROUTES
from ep_plugin.ops.timers import UNTIMED, Timers

BF16 = torch.bfloat16
MATVEC_KINDS = [BF16, "fp8", "fp8_channel", "mxfp4"]
KINDS = [*MATVEC_KINDS, "nvfp4", "int4", "int4_g128_zp_fp16"]


def places(family, *waves):
    gpu = pytest.param((family, "gpu"), marks=pytest.mark.gpu, id=f"{family}-gpu")
    return [*(pytest.param((family, wave), id=f"{family}-{wave}") for wave in waves), gpu]


HOPPER, MATVEC = places("decode", "wave32"), places("matvec", "wave32", "wave64")
both_families = pytest.mark.parametrize("device", HOPPER + MATVEC, indirect=True)
only_hopper = pytest.mark.parametrize("device", HOPPER, indirect=True)
only_matvec = pytest.mark.parametrize("device", MATVEC, indirect=True)


@pytest.fixture
def device(request, monkeypatch):
    family, place = request.param
    if (family, place) == ("decode", "gpu"):
        request.getfixturevalue("hopper")
        family = None
    return kernels.use(request, monkeypatch, place, family)


def run(experts, x, weights, ids, span=UNTIMED):
    out = torch.full_like(x, torch.nan)
    experts.run(x, weights, ids, out, span, None)
    assert last_route().reason == "few_tokens"
    return out


def shared_expert(hidden, inner, kind, device, limit=None):
    shapes = enumerate([(inner, hidden), (inner, hidden), (hidden, inner)], 10)
    matrices = [oracle.random_matrix(1, *shape, kind, seed, device) for seed, shape in shapes]
    return Experts(*matrices, swiglu_limit=limit)


def assert_close(got, wanted):
    """The activations keep their type with any weights, and so does the tolerance."""
    oracle.assert_rows_close(got, wanted, got.dtype)


@only_hopper
@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize(("tokens", "topk", "shared_inner"), [(1, 2, 0), (3, 3, 256), (8, 8, 128)])
def test_with_masked_repeated_and_absent_experts(device, kind, tokens, topk, shared_inner):
    check_awkward_routing(device, kind, tokens, topk, shared_inner)


@only_matvec
@pytest.mark.parametrize("kind", MATVEC_KINDS, ids=str)
@pytest.mark.parametrize(("tokens", "topk"), [(1, 2), (3, 3), (16, 8), (31, 4)])
def test_matvec_with_masked_repeated_and_absent_experts(device, kind, tokens, topk):
    check_awkward_routing(device, kind, tokens, topk, 0)


@only_matvec
@pytest.mark.parametrize("kind", MATVEC_KINDS, ids=str)
def test_matvec_with_more_pieces_than_threads(device, kind):
    for hidden, inner in ((4224, 128), (128, 1152)):
        matrices = oracle.random_experts(2, hidden, inner, kind, device)
        x, weights, ids = oracle.random_batch(
            1, hidden, 2, 1 if hidden > inner else 4, BF16, 0, device
        )
        assert_close(
            run(Experts(*matrices), x, weights, ids), oracle.moe(x, *matrices, weights, ids)
        )


def check_awkward_routing(device, kind, tokens, topk, shared_inner):
    hidden, limit = 768 if tokens == 1 else 256, 10.0
    matrices = oracle.random_experts(3, hidden, 256 if tokens == 3 else 128, kind, device)
    places = torch.tensor([2, -1, 0, 1, -1], dtype=torch.int32, device=device)
    x, weights, ids = oracle.random_batch(
        tokens, hidden, 8, topk, nibbles.dtype_of(kind), 0, device
    )
    ids -= 1
    ids[0], ids[2:3] = 0, 4  # the third token has only another rank's experts
    x[1:2], ids[1:2] = torch.nan, -1
    weights[ids < 0] = torch.nan
    x *= 8  # so that the limit bites
    wanted, shared = oracle.moe(x, *matrices, weights, ids, places, limit), None
    if shared_inner:
        shared = shared_expert(hidden, shared_inner, kind, device, limit)
        is_token = torch.tensor([[0 if token != 1 else -1] for token in range(tokens)])
        ones = torch.ones(tokens, 1)
        wanted += oracle.moe(x, shared.gate, shared.up, shared.down, ones, is_token, None, limit)
    experts = Experts(*matrices, places, limit, shared=shared)
    assert_close(run(experts, x, weights, ids), wanted)
    assert not run(experts, x, weights, torch.full_like(ids, -1)).any()


@only_hopper
@pytest.mark.parametrize("kind", nibbles.INT4)
def test_int4_with_each_size_of_record(device, kind):
    matrices = oracle.random_experts(1, 256, 128, kind, device)
    x, weights, ids = oracle.random_batch(2, 256, 1, 1, nibbles.dtype_of(kind), 0, device)
    assert_close(run(Experts(*matrices), x, weights, ids), oracle.moe(x, *matrices, weights, ids))


@only_hopper
@pytest.mark.parametrize("kind", ["nvfp4", "int4", "int4_g32_zp", "int4_g64_zp_fp16"])
def test_a_weight_with_records_is_rounded_once(device, kind):
    """As in the test of every code below. NVFP4's rows have all scales, with both NaNs."""
    dtype, rng = nibbles.dtype_of(kind), oracle.generator(0)
    down, eye = (nibbles.random_tensors(kind, 1, *shape, rng) for shape in ((256, 128), (128, 256)))
    ones, sizes = torch.eye(128, 256, dtype=torch.uint8)[None], torch.ones(eye["scales"].shape)
    if kind == "nvfp4":
        every = (torch.arange(256)[None, :, None] + 19 * torch.arange(8)).byte()
        down["scales"] = every.view(torch.float8_e4m3fn)
        down["global_scales"], eye["global_scales"] = torch.tensor([0.25]), torch.ones(1)
    if "zero_points" in eye:
        eye["zero_points"].fill_(8)
    codes = 2 * ones if kind == "nvfp4" else 8 + ones
    eye["data"] = codes[..., ::2] + 16 * codes[..., 1::2]
    gate, up = (eye | {"scales": (sizes * 2.0**n).to(eye["scales"].dtype)} for n in (6, -6))
    experts = Experts(*(nibbles.matrix_of(tensors, device) for tensors in (gate, up, down)))
    wanted = nibbles.decode(**down)[0].to(dtype)
    wanted[wanted.isnan().any(1)] = torch.nan
    ids = torch.zeros((8, 1), dtype=torch.int32, device=device)
    for columns in torch.arange(128).view(8, -1).T[:: 1 if device == "cuda" else 15]:
        got = run(experts, torch.eye(256, dtype=dtype, device=device)[columns], ids + 1.0, ids)
        torch.testing.assert_close(got.cpu(), wanted[:, columns].T, rtol=0, atol=0, equal_nan=True)


@both_families
def test_every_pair_with_an_expert_of_its_own(device):
    matrices = oracle.random_experts(40, 256, 128, "mxfp4", device)
    x, weights, _ = oracle.random_batch(5, 256, 40, 8, BF16, 0, device)
    ids = torch.randperm(40, generator=oracle.generator(0)).view(5, 8).to(device, torch.int32)
    assert_close(run(Experts(*matrices), x, weights, ids), oracle.moe(x, *matrices, weights, ids))


@both_families
def test_a_nan_stays_in_its_token_and_is_counted(device):
    matrices = oracle.random_experts(2, 256, 128, "fp8", device)
    x, weights, ids = oracle.random_batch(4, 256, 2, 2, BF16, 0, device)
    experts = Experts(*matrices, shared=shared_expert(256, 128, "fp8", device))
    if not experts.fuses_shared([4], 2, BF16):
        experts = Experts(*matrices)
    wanted, timers = run(experts, x, weights, ids), Timers(torch.device(device))
    x[2, 100] = wanted[2] = torch.nan
    got = run(experts, x, weights, ids, timers.span("experts", 4, 3, alone=True))
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)
    counters = timers.read()
    assert (counters.nonfinite, counters.tokens, counters.expert_tokens[3]) == (256, 4, 8)
    assert counters.routes[ROUTES.index(last_route())] == counters.layer_calls[3] == 1
    assert 0 < counters.layer_ns[3, 1] < 60e9


@both_families
@pytest.mark.parametrize("kind", ["fp8", "mxfp4"])
def test_every_code_and_scale(device, kind):
    """SwiGLU gives a one in one column, so the layer's output is that column of down."""
    codes = ((torch.arange(256)[:, None] + 37 * torch.arange(128)) % 256).to(torch.uint8)[None]
    eye = torch.eye(128, 256)[None]
    if kind == "fp8":
        codes[codes % 128 == 127] = 0  # NaN, which no checkpoint has
        scales, format = torch.tensor([[[0.5], [3.0]]]), "fp8_block"
        codes, eye = codes.view(torch.float8_e4m3fn), eye.to(torch.float8_e4m3fn)
        of_eye = [torch.full((1, 1, 2), 2.0**n) for n in (6, -6)]
    else:
        scales = torch.arange(256, dtype=torch.uint8)[None, :, None].repeat(1, 1, 4)
        codes, format = codes[..., :64].contiguous(), kind
        eye = (2 * eye[..., ::2] + 32 * eye[..., 1::2]).to(torch.uint8)
        of_eye = [eye.new_full((1, 128, 8), 127 + n) for n in (6, -6)]
    down = ExpertMatrix(codes.to(device), format, scales.to(device))
    gate, up = (ExpertMatrix(eye.to(device), format, own.to(device)) for own in of_eye)
    wanted = oracle.dense(down)[0].bfloat16()
    finite = wanted.isfinite().all(1)  # an infinite weight turns the other columns' zeros into NaN
    ids = torch.zeros((8, 1), dtype=torch.int32, device=device)
    for columns in torch.arange(128).view(-1, 8)[:: 1 if device == "cuda" else 9]:
        x = torch.eye(256, dtype=BF16, device=device)[columns]
        got = run(Experts(gate, up, down), x, ids + 1.0, ids).cpu()
        assert torch.equal(got[:, finite], wanted[finite][:, columns].T)
        if last_route().name == "matvec":  # which scales sums, and not weights
            torch.testing.assert_close(got, wanted[:, columns].T, rtol=0, atol=0, equal_nan=True)
        else:
            assert not got[:, ~finite].isfinite().any()


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize(("hidden", "inner"), [(2048, 1408), (7168, 256), (12288, 128)])
def test_real_sizes_repeat_their_bits_in_a_graph(kind, hidden, inner):
    """There each kernel may start before the last has ended, and layers share scratch."""
    matrices = oracle.random_experts(4, hidden, inner, kind, "cuda")
    routed = Experts(*matrices)
    experts = replace(routed, shared=shared_expert(hidden, 256, kind, "cuda"))
    batches = [
        oracle.random_batch(n, hidden, 4, 3, nibbles.dtype_of(kind), n, "cuda")
        for n in (1, 8, 2, 5)
    ]
    x, weights, ids = batches[-1]
    assert_close(run(routed, x, weights, ids), oracle.moe(x, *matrices, weights, ids))

    def run_all():
        return torch.cat([run(experts, *(t + 0 for t in batch)) for batch in batches * 4])

    wanted, graph = run_all(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = run_all()
    for _ in range(100):
        graph.replay()
        assert torch.equal(got, wanted)

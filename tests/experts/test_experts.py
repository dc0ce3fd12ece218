"""fused_moe and mul_mat_id against float64: on the CPU, on the GPU, and with the GPU's kernels run
on the CPU by Triton's interpreter and the SIMT harness."""

from dataclasses import dataclass

import pytest
import torch
from support import blocks, kernels, oracle
from support.oracle import assert_rows_close, random_batch, random_experts, random_matrix

from ep_plugin import ExpertMatrix, fused_moe, mul_mat_id
from ep_plugin.experts import swiglu

gpu = pytest.mark.gpu
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
HIDDEN, INNER, EXPERTS = 256, 128, 4


@dataclass
class Case:
    device: str
    kind: object  # of the weights
    dtype: torch.dtype  # of the activations

    def experts(self, count=EXPERTS, hidden=HIDDEN, inner=INNER):
        return random_experts(count, hidden, inner, self.kind, self.device)

    def batch(self, tokens, topk=2, count=EXPERTS, hidden=HIDDEN, seed=0):
        return random_batch(tokens, hidden, count, topk, self.dtype, seed, self.device)

    def tensor(self, values, dtype=torch.int32):
        return torch.tensor(values, dtype=dtype, device=self.device)

    def check(self, x, matrices, weights, ids, expert_map=None, limit=None):
        got = fused_moe(x, *matrices, weights, ids, expert_map=expert_map, swiglu_limit=limit)
        assert got.dtype == x.dtype
        assert_rows_close(got, oracle.moe(x, *matrices, weights, ids, expert_map, limit), self.kind)
        return got


def on(place, kind, dtype, family=None):
    name = "-".join(filter(None, [place, str(kind).removeprefix("torch."), family]))
    return pytest.param((place, kind, dtype, family), id=name, marks=[gpu] * (place == "gpu"))


@pytest.fixture(
    params=[
        on("cpu", BF16, BF16),
        on("cpu", FP32, FP32),
        on("cpu", "fp8", BF16),
        on("cpu", "fp8_channel", BF16),
        on("cpu", "mxfp4", BF16),
        on("cpu", "q4_k", BF16),
        on("wave64", FP16, FP16, "triton"),
        on("wave64", "q5_k", FP16, "triton"),
        on("wave64", "q4_k", BF16, "grouped"),
        on("wave32", "q8_0", FP32, "per_pair"),
        on("wave32", "q4_k", FP16, "mma"),
        on("gpu", BF16, BF16),
        on("gpu", FP16, FP16),
        on("gpu", FP32, FP32),
        on("gpu", "fp8", BF16),
        on("gpu", "fp8_channel", BF16),
        on("gpu", "mxfp4", BF16),
        on("gpu", "mxfp4", BF16, "triton"),
        on("gpu", "mxfp4", FP16),
        on("gpu", "q4_0", FP32, "triton"),
        on("gpu", "q4_k", BF16, "triton"),
        on("gpu", "q4_k", BF16, "grouped"),
        on("gpu", "q8_0", FP32, "per_pair"),
        on("gpu", "q6_k", FP16, "mma"),
        on("gpu", "q4_k", BF16, "mma"),
    ]
)
def case(request, monkeypatch):
    place, kind, dtype, family = request.param
    device = kernels.use(request, monkeypatch, place, family)
    # Fresh tensors are full of NaN, or of the largest integer.
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", True)
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield Case(device, kind, dtype)
    torch.use_deterministic_algorithms(False)


def test_masked_ids_add_exactly_zero(case):
    x, weights, _ = case.batch(5)
    ids = case.tensor([[-1, -1], [3, -1], [EXPERTS, 0], [-7, 2**31 - 1], [1, 2]])
    x[0] = x[3] = weights[0, 0] = torch.nan
    weights[1, 1] = weights[2, 0] = torch.inf
    case.check(x, case.experts(), weights, ids)
    assert not case.check(x, case.experts(), weights, torch.full_like(ids, -1)).any()


def test_wide_ids_do_not_wrap_into_range(case):
    x, weights, _ = case.batch(2)
    ids = case.tensor([[2**32, 2**32 + 1], [1 - 2**32, 3]], torch.int64)
    case.check(x, case.experts(), weights, ids)


def test_expert_map(case):
    expert_map = case.tensor([-1, 3, -1, 0, 2, -1, 1, EXPERTS], torch.int64)
    x, weights, ids = case.batch(24, count=10)
    case.check(x, case.experts(), weights, ids, expert_map)


def test_repeated_ids_count_each_time(case):
    matrices = case.experts()
    x, weights, _ = case.batch(128)
    case.check(x[:1], matrices, weights[:1], case.tensor([[2, 2]]))
    case.check(x, matrices, weights, case.tensor([[0, 0]] * 128))


@pytest.mark.parametrize("padding_id", [-1, 1])
def test_nan_padding_leaves_the_real_row_its_bits(case, padding_id):
    matrices = case.experts()
    x, weights, _ = case.batch(8)
    ids = case.tensor([[1, 3]] + [[padding_id] * 2] * 7)
    x[1:] = 0
    with_zeros = case.check(x, matrices, weights, ids)
    x[1:] = torch.nan
    with_nans = fused_moe(x, *matrices, weights, ids)
    assert torch.equal(with_nans[0], with_zeros[0])
    assert with_nans[1:].isnan().all() if padding_id >= 0 else not with_nans[1:].any()


def test_no_tokens(case):
    x, weights, ids = case.batch(0)
    matrices = case.experts()
    assert fused_moe(x, *matrices, weights, ids).shape == (0, HIDDEN)
    assert mul_mat_id(matrices[0], x, ids).shape == (0, 2, INNER)


@pytest.mark.parametrize("rows", [1, 15, 16, 17, 63, 64, 65, 129])
def test_tile_edges(case, rows):
    x, weights, _ = case.batch(rows)
    case.check(x, case.experts(), weights, case.tensor([[0, 3]] * rows))


def test_a_nearly_idle_layer(case):
    x, weights, ids = case.batch(1, count=16)
    case.check(x, case.experts(count=16), weights, ids)


def test_sizes_that_fill_no_tile(case):
    hidden, inner = (224, 160) if case.kind in (*blocks.NAMES, "mxfp4") else (203, 137)
    x, weights, ids = case.batch(9, topk=3, hidden=hidden)
    case.check(x, case.experts(hidden=hidden, inner=inner), weights, ids)


def test_swiglu_limit_clamps_gate_above_and_up_on_both_sides(case):
    x, weights, ids = case.batch(6)
    matrices = case.experts()
    clamped = case.check(x * 4, matrices, weights, ids, limit=2.0)
    assert clamped.float().norm() < 0.5 * fused_moe(x * 4, *matrices, weights, ids).float().norm()


def test_views_are_used_in_place_and_inputs_are_left_alone(case):
    gate, up, down = case.experts()
    if case.kind not in blocks.NAMES:  # whose bytes are repacked
        both = random_matrix(EXPERTS, 2 * INNER, HIDDEN, case.kind, 5, case.device)
        scales = (None, None) if both.scales is None else both.scales.chunk(2, 1)
        halves = zip(both.data.chunk(2, 1), scales, strict=True)
        gate, up = (ExpertMatrix(data, both.format, scale) for data, scale in halves)
        assert gate.data.data_ptr() == both.data.data_ptr()
    x, weights, ids = case.batch(7, topk=4, hidden=2 * HIDDEN)
    given = [x[:, ::2], weights[:, ::2].to(BF16), ids[:, ::2]]
    before = [tensor.clone() for tensor in given]
    case.check(given[0], (gate, up, down), *given[1:])
    assert all(map(torch.equal, given, before))


def test_chunks_give_the_same_result(case, monkeypatch):
    monkeypatch.setattr(swiglu, "SCRATCH_BYTES", 1)
    x, weights, ids = case.batch(41)
    case.check(x, case.experts(), weights, ids)


@pytest.mark.parametrize("vector_for_each_slot", [False, True])
def test_mul_mat_id(case, vector_for_each_slot):
    matrix = random_matrix(EXPERTS, 200, HIDDEN, case.kind, 0, case.device)
    ids = case.tensor([[0, 3, 3], [-1, 2, EXPERTS], [1, 1, 0]] * 7)
    vectors = case.batch(ids.numel())[0].view(*ids.shape, HIDDEN)
    if not vector_for_each_slot:
        vectors = vectors[:, :1].expand_as(vectors)
    got = mul_mat_id(matrix, vectors if vector_for_each_slot else vectors[:, 0], ids)

    padded = torch.cat([oracle.dense(matrix), torch.zeros(1, 200, HIDDEN)])
    wanted = torch.einsum("tkrc,tkc->tkr", padded[ids.cpu()], vectors.cpu().double())
    assert got.dtype == FP32
    assert_rows_close(got, wanted, case.kind if isinstance(case.kind, str) else FP32)


def test_random_routings(case):
    """Not from Hypothesis, whose examples change with the constants in the package's source: a
    rare row is just past FP8's tolerance by rounding alone."""
    sizes = zip((1, 2, 3, 5, 8, 13, 17, 29, 41, 50), (1, 9, 8, 2, 7, 3, 6, 4, 5, 9), strict=True)
    for seed, (tokens, count) in enumerate(sizes):
        x, weights, ids = case.batch(tokens, count=count + 2, seed=seed)
        case.check(x, case.experts(count), weights, ids - 1)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=gpu)])
@pytest.mark.parametrize(
    "kinds",
    [
        ("fp8", BF16, FP32),
        (FP16, "fp8", "fp8"),
        (FP32, BF16, FP16),
        ("mxfp4", "fp8", "mxfp4"),
        (BF16, "mxfp4", "fp8"),
        ("fp8", "fp8_channel", "fp8_channel"),
    ],
    ids=str,
)
def test_the_three_formats_may_differ(device, kinds):
    matrices = [Case(device, kind, BF16).experts()[i] for i, kind in enumerate(kinds)]
    case = Case(device, "fp8" if "fp8" in kinds else BF16, BF16)
    x, weights, ids = case.batch(19)
    case.check(x, matrices, weights, ids)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=gpu)])
def test_fp8_activations_have_a_scale_for_each_128(device):
    """Each group is exact in FP8 under its own scale, and the small one is lost under any other."""
    codes = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().nan_to_num()
    x = torch.cat([codes[:128] * 2.0**-20, codes[128:] * 2.0**10, torch.zeros(128)])[None]
    identity = torch.eye(384)[None].to(device, torch.float8_e4m3fn)
    matrix = ExpertMatrix(identity, "fp8_block", torch.ones(1, 3, 3, device=device))
    got = mul_mat_id(matrix, x.to(device), torch.zeros(1, 1, dtype=torch.int32, device=device))
    torch.testing.assert_close(got[0].cpu(), x, rtol=1e-6, atol=0)

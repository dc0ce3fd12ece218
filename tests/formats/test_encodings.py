"""Every code of MXFP4 and of both FP8 encodings keeps its meaning."""

import pytest
import torch
from support import kernels, oracle

from ep_plugin import ExpertMatrix, fused_moe, mul_mat_id
from ep_plugin.experts.backends import tiled
from ep_plugin.ops.device import Device

gpu = pytest.mark.gpu
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
OCP, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
BYTES = torch.arange(256, dtype=torch.uint8)


def assert_same(got, wanted):
    torch.testing.assert_close(got.cpu().double(), wanted.double(), rtol=0, atol=0, equal_nan=True)


def every_mxfp4_byte():
    """Row r has scale r, and all pairs of codes."""
    return BYTES.repeat(1, 256, 1), BYTES[None, :, None].repeat(1, 1, 16)


def test_mxfp4_dequantizes_exactly_under_every_scale():
    data, scales = every_mxfp4_byte()
    got = ExpertMatrix(data, "mxfp4", scales).dequantize(0)
    assert_same(got, oracle.decode_mxfp4(data, scales)[0].float())
    assert got[127, :16:2].tolist() == [0, 0.5, 1, 1.5, 2, 3, 4, 6] and got[127, 31] == 0
    assert got[0, 2] == 2.0**-128 and got[255].isnan().all()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in Triton's interpreter
@pytest.mark.parametrize(
    ("place", "dtype"),
    [
        ("wave64", FP16),
        ("wave32", FP32),
        pytest.param("gpu", BF16, marks=gpu),
        pytest.param("gpu", FP32, marks=gpu),
    ],
    ids=str,
)
def test_the_kernel_reads_every_mxfp4_code_and_scale(request, monkeypatch, place, dtype):
    device = kernels.use(request, monkeypatch, place, "triton")
    data, scales = every_mxfp4_byte()
    data = data[..., ::17].contiguous()  # each code twice, in one block
    scales = scales[..., :1].contiguous()
    matrix = ExpertMatrix(data.to(device), "mxfp4", scales.to(device))
    ids = torch.zeros(32, 1, dtype=torch.int32, device=device)
    got = mul_mat_id(matrix, torch.eye(32, dtype=dtype, device=device), ids)[:, 0].T
    # Matrix cores may drop subnormals, and an infinite weight spoils its row.
    rows = [*range(2 if place == "gpu" else 0, 253), 255]
    assert_same(got[rows], oracle.decode_mxfp4(data, scales)[0, rows])


@pytest.mark.parametrize("tokens", [3, 30, 90])
def test_mxfp4_tiles_at_sizes_that_fill_none(request, monkeypatch, tokens):
    """Those of BF16 activations, which Triton's interpreter cannot multiply itself."""
    kernels.use(request, monkeypatch, "wave64", "triton")
    default_tiles = tiled.default_tiles
    monkeypatch.setattr(tiled, "default_tiles", lambda m, _, n: default_tiles(m, BF16, n))
    both = oracle.random_matrix(2, 2 * 96, 160, "mxfp4", 5)
    halves = zip(both.data.chunk(2, 1), both.scales.chunk(2, 1), strict=True)
    matrices = [ExpertMatrix(data, "mxfp4", scales) for data, scales in halves]
    matrices.append(oracle.random_matrix(2, 160, 96, "mxfp4", 6))
    x, weights, ids = oracle.random_batch(tokens, 160, 2, 1, FP32)
    wanted = oracle.moe(x, *matrices, weights, ids, limit=1.0)
    oracle.assert_rows_close(fused_moe(x, *matrices, weights, ids, swiglu_limit=1.0), wanted, FP32)


@pytest.mark.parametrize("kinds", [("mxfp4", "q4_k", FP16), (FP32, "mxfp4", "mxfp4")], ids=str)
def test_the_kernel_mixes_mxfp4_with_other_formats(request, monkeypatch, kinds):
    kernels.use(request, monkeypatch, "wave64", "triton")
    matrices = [oracle.random_experts(2, 256, 128, kind)[i] for i, kind in enumerate(kinds)]
    x, weights, ids = oracle.random_batch(5, 256, 2, 2, FP16)
    wanted = oracle.moe(x, *matrices, weights, ids, limit=1.0)
    oracle.assert_rows_close(fused_moe(x, *matrices, weights, ids, swiglu_limit=1.0), wanted, BF16)


def fp8_values(encoding):
    """Of the 256 bytes, from their fields."""
    codes, bias = BYTES.long(), 7 if encoding == OCP else 8
    exponent, mantissa = (codes // 8 % 16).double(), (codes % 8).double() / 8
    size = torch.where(exponent == 0, 2 * mantissa, (1 + mantissa) * 2**exponent) / 2**bias
    is_nan = codes % 128 == 127 if encoding == OCP else codes == 128
    return torch.where(is_nan, torch.nan, (1 - 2 * (codes // 128)) * size)


@pytest.fixture
def on_arch(monkeypatch):
    """Matrices are built as that GPU builds them, and then multiplied in plain torch."""

    def build(arch, data, scales, format="fp8_block"):
        with monkeypatch.context() as patch:
            patch.setattr("ep_plugin.experts.matrix.describe", lambda _: Device("", arch))
            matrix = ExpertMatrix(data, format, scales)
        matrix.device_info = Device("cpu", "cpu")
        return matrix

    return build


@pytest.mark.parametrize(
    ("arch", "given", "used"),
    [("gfx942", OCP, FNUZ), ("gfx942", FNUZ, FNUZ), ("gfx950", OCP, OCP), ("sm_90", OCP, OCP)],
    ids=str,
)
def test_all_fp8_bytes_keep_their_value_and_the_callers_stay(on_arch, arch, given, used):
    data, scales = BYTES.repeat(2, 3, 1).view(given), torch.tensor([[[3.0, 0.25]]] * 2)
    matrix = on_arch(arch, data, scales)
    wanted = fp8_values(given) * torch.tensor([3.0] * 128 + [0.25] * 128)
    assert_same(matrix.dequantize(1), wanted.expand(3, -1))
    assert matrix.data.dtype == used
    assert (matrix.data.data_ptr() == data.data_ptr()) == (given == used)
    assert (data.view(torch.uint8) == BYTES).all() and scales.tolist() == [[[3.0, 0.25]]] * 2


def test_fnuz_is_refused_on_other_gpus(on_arch):
    with pytest.raises(ValueError, match="FP8 of gfx942, and this GPU is gfx950; pass the check"):
        on_arch("gfx950", torch.zeros(1, 1, 1, dtype=FNUZ), torch.ones(1, 1, 1))


@pytest.mark.parametrize("place", ["gfx942", "gfx950", pytest.param("gpu", marks=gpu)])
@pytest.mark.parametrize("kind", ["fp8", "fp8_channel"])
def test_fp8_experts_with_negative_zero_448_and_rows_of_zeros(on_arch, kind, place):
    given = oracle.random_experts(3, 256, 128, kind)
    for matrix in given:
        codes = matrix.data.view(torch.uint8)
        codes[:, :, 1::8] = 0x80
        codes.diagonal(0, 1, 2).fill_(0x7E)
        codes.diagonal(1, 1, 2).fill_(0xFE)
        codes[:, 5], codes[:, 6] = 0, 0x80
    x, weights, ids = oracle.random_batch(9, 256, 3, 2, BF16)
    x[2], x[3, :128] = 0, -0.0
    if place == "gpu":
        matrices = [ExpertMatrix(m.data.cuda(), m.format, m.scales.cuda()) for m in given]
        got = fused_moe(x.cuda(), *matrices, weights.cuda(), ids.cuda())
    else:
        got = fused_moe(
            x, *(on_arch(place, m.data, m.scales, m.format) for m in given), weights, ids
        )
    oracle.assert_rows_close(got, oracle.moe(x, *given, weights, ids), "fp8")


def test_fnuz_weights_meet_fnuz_activations(on_arch):
    """All of its numbers are exact under their scale, which is 1, and few would be in OCP."""
    x = fp8_values(FNUZ).nan_to_num().float()[None]
    identity = on_arch("gfx942", torch.eye(256)[None].to(OCP), torch.ones(1, 2, 2))
    got = mul_mat_id(identity, x, torch.zeros(1, 1, dtype=torch.int32))
    torch.testing.assert_close(got[0], x, rtol=1e-6, atol=0)

"""csrc/comm/wire.cu against torch's own FP8 types, and the experts behind a wire."""

import pytest
import torch
from support import oracle

from ep_plugin import last_route, reference
from ep_plugin.experts.swiglu import Experts
from ep_plugin.ops.library import FLOAT_TYPES
from ep_plugin.ops.timers import UNTIMED
from ep_plugin.ops.wire import dequantize_wire, quantize, quantize_wire

encodings = pytest.mark.parametrize("encoding", [torch.float8_e4m3fn, torch.float8_e4m3fnuz])


def in_kernel(x, encoding, device):
    codes = torch.empty_like(x, dtype=encoding, device=device)
    scales = torch.empty((len(x), -(-x.shape[1] // 128)), device=device)
    quantize_wire(x.to(device), codes, scales)
    return codes.cpu(), scales.cpu()


def assert_same(got, wanted):
    assert torch.equal(got[0].view(torch.uint8), wanted[0].view(torch.uint8))
    assert torch.equal(got[1], wanted[1])


@encodings
@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_quantization_has_torchs_bits(kernel_device, encoding, dtype):
    rng = oracle.generator(0)
    x = torch.randn(64, 1104, generator=rng) * 2 ** (torch.rand(64, 1104, generator=rng) * -20)
    x = (x * 2 ** torch.linspace(-20, 12, 64)[:, None]).to(dtype)
    x[0], x[1], x[2, 5] = 0, -0.0, torch.finfo(dtype).max
    wanted = oracle.fp8_parts(x, encoding)
    assert_same(in_kernel(x, encoding, kernel_device), wanted)
    assert_same(reference.quantize_fp8(x, encoding), wanted)


@encodings
def test_every_code_and_every_tie_between_two(kernel_device, encoding):
    values = torch.arange(256, dtype=torch.uint8).view(encoding).float()
    values = values[values.isfinite()].sort().values
    values = torch.cat([values, (values[1:] + values[:-1]) / 2])
    x = torch.zeros(len(values), 16)
    x[:, 0], x[:, 1] = values.max(), values
    x[:, 2], x[:, 3] = values.nextafter(values * 0), values * (1 - 2**-20)
    assert_same(in_kernel(x, encoding, kernel_device), oracle.fp8_parts(x, encoding))


@encodings
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_spoils_its_group_and_no_other(kernel_device, encoding, poison):
    x = torch.ones(2, 256, dtype=torch.bfloat16)
    x[0, 130] = poison
    back = reference.dequantize_fp8(*in_kernel(x, encoding, kernel_device))
    assert back[0, 128:].isnan().all()
    assert torch.allclose(back.flatten().roll(-256)[:384], torch.ones(384))


@encodings
@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_all_256_bytes_keep_their_meaning_and_masked_rows_are_skipped(
    kernel_device, encoding, dtype
):
    codes = torch.arange(256, dtype=torch.uint8).repeat(3, 1).view(encoding)
    scales = torch.tensor([[1.0, 1.0], [0.3, 7.0], [1.0, 1.0]])
    ids = torch.tensor([[0, -1], [-1, 5], [-1, -1]], dtype=torch.int32)
    out = torch.full((3, 256), 9, dtype=dtype, device=kernel_device)
    dequantize_wire(*(t.to(kernel_device) for t in (codes, scales, ids)), out, None, ())
    wanted = (codes.float() * scales.repeat_interleave(128, 1)).to(dtype)
    wanted[2] = 9
    torch.testing.assert_close(out.cpu(), wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("tokens", [1, 300])
@pytest.mark.parametrize(
    ("kind", "encoding"),
    [
        ("fp8", torch.float8_e4m3fn),
        ("fp8", torch.float8_e4m3fnuz),
        (torch.bfloat16, torch.float8_e4m3fn),
        ("q4_k", torch.float8_e4m3fnuz),
        ("fp8", reference.FP4),
        (torch.bfloat16, reference.FP4),
    ],
)
def test_experts_take_quantized_tokens(device, tokens, kind, encoding):
    matrices = oracle.random_experts(4, 256, 256, kind, device)
    x, weights, ids = oracle.random_batch(tokens, 256, 4, 2, torch.bfloat16, device=device)
    ids[1::3] = -1
    experts, got, plain = Experts(*matrices), torch.empty_like(x), torch.empty_like(x)
    codes, scales = quantize(x, encoding)
    experts.run(codes, weights, ids, got, UNTIMED, scales)
    wanted = oracle.moe(oracle.through_wire(x, encoding), *matrices, weights, ids)
    oracle.assert_rows_close(got, wanted, kind)
    experts.run(x, weights, ids, plain, UNTIMED, None)
    # The wire changes nothing where the kernels would round in the same way. Decode's do not round.
    if encoding == experts.traits.input_encoding and last_route().reason != "few_tokens":
        assert torch.equal(got, plain)

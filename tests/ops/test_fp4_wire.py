"""The FP4 wire's kernels and their plain torch, against a search in float64."""

import pytest
import torch
from support import oracle

from ep_plugin import reference
from ep_plugin.ops.library import FLOAT_TYPES
from ep_plugin.ops.wire import dequantize_wire, quantize_wire, row_of
from ep_plugin.reference import FP4

dtypes = pytest.mark.parametrize("dtype", FLOAT_TYPES)


def assert_gives(x, wanted, device):
    in_kernel = row_of(x.shape[1], FP4).zeros(len(x), device)
    quantize_wire(x.to(device), *in_kernel)
    for got in (in_kernel, reference.quantize(x.to(device), FP4)):
        torch.testing.assert_close([part.cpu() for part in got], list(wanted), rtol=0, atol=0)


@dtypes
def test_over_the_whole_range_of_a_type(kernel_device, dtype):
    rng, limits = oracle.generator(0), torch.finfo(dtype)
    ends = torch.tensor([limits.tiny / 64, limits.max / 8]).double().log2()
    x = torch.randn(64, 1120, generator=rng) * 2 ** (torch.rand(64, 1120, generator=rng) * -4)
    x = (x * 2 ** torch.linspace(*ends, 64, dtype=torch.float64)[:, None]).to(dtype)
    x[20], x[21], x[22, 5], x[23, 63] = 0, -0.0, limits.max, limits.min
    wanted = oracle.fp4_parts(x)
    assert_gives(x, wanted, kernel_device)
    assert reference.dequantize(*wanted).to(dtype).isfinite().all()


def test_every_code_every_tie_and_every_step_of_the_scale(kernel_device):
    values = torch.arange(-32, 33) / 4
    values = torch.cat([values, values.nextafter(values * 0), values.nextafter(values * 2)])
    x = torch.zeros(len(values), 96)
    x[:, 0], x[:, 17], x[:, 50], x[:, 64], x[:, 95] = 6, values, values, values, 1
    assert_gives(x, oracle.fp4_parts(x), kernel_device)


@pytest.mark.parametrize("poison", [torch.nan, -torch.nan, torch.inf])
def test_a_value_that_is_not_finite_spoils_its_group_and_no_other(kernel_device, poison):
    x = torch.ones(2, 96, dtype=torch.bfloat16)
    codes, scales = oracle.fp4_parts(x)
    x[0, 50], codes[0, 16:32], scales[0, 1] = poison, 0, 255
    assert_gives(x, (codes, scales), kernel_device)


@dtypes
def test_every_code_and_scale_keeps_its_meaning_and_masked_rows_are_skipped(kernel_device, dtype):
    codes = (torch.arange(3 * 4096) * 17 % 256).byte().view(3, -1)
    scales = torch.arange(256, dtype=torch.uint8).repeat(3, 1)
    ids = torch.tensor([[0, -1], [-1, 5], [-1, -1]], dtype=torch.int32)
    out = torch.full((3, 8192), 9, dtype=dtype, device=kernel_device)
    dequantize_wire(*(t.to(kernel_device) for t in (codes, scales, ids)), out, None, ())
    wanted = oracle.decode_mxfp4(codes, scales).to(dtype)
    wanted[2] = 9
    torch.testing.assert_close(out.cpu(), wanted, rtol=0, atol=0, equal_nan=True)


def test_rows_of_half_a_group_are_refused(kernel_device):
    with pytest.raises(ValueError, match="multiples of 32 values"):
        x = torch.zeros(1, 48, device=kernel_device)
        quantize_wire(x, *row_of(48, FP4).zeros(1, kernel_device))

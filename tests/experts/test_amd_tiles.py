"""AMD's tiles and its branches of the Triton source, on whatever GPU is here.

NVIDIA's compiler makes other instructions of them, and emulates CDNA4's scaled product. So there
this shows that the source is right, and nothing about AMD's code.
"""

from dataclasses import replace

import pytest
import torch
from support import kernels, nibbles, oracle

from ep_plugin import fused_moe, mul_mat_id
from ep_plugin.experts.backends import tiled
from ep_plugin.ops import matmul
from ep_plugin.ops.device import describe

pytestmark = pytest.mark.gpu
BF16, EXPERTS, TOPK = torch.bfloat16, 4, 2
# The most tokens of each of a table's rows, and enough for several tiles in the last.
COUNTS = [max(1, int(min(limit, 150) * EXPERTS / TOPK)) for limit in tiled.LIMITS]
KINDS = [BF16, "fp8", "fp8_channel", "mxfp4", "int4_g128_zp_fp16", "nvfp4", "q4_k"]
CASES = {
    "gfx942": KINDS,
    "gfx950": [BF16, "mxfp4", "mxfp4_fp8"],  # its other tiles are gfx942's
    "gfx1201": [*KINDS, "q3_k", torch.float32],  # RDNA3 has the same tiles
}


def runnable(cases):
    """An AMD GPU has only its own LDS, and runs only its own tiles."""
    if not (torch.version.hip and torch.cuda.is_available()):
        return [(arch, kind) for arch, kinds in cases.items() for kind in kinds]
    gpu = describe(torch.device("cuda"))
    kinds = dict.fromkeys(kind for kinds in cases.values() for kind in kinds)
    refused = ("fp8", "fp8_channel") if gpu.why_no_fp8() else ()
    return [(gpu.arch, kind) for kind in kinds if kind not in refused]


@pytest.fixture
def run_as(request, monkeypatch):
    kernels.use(request, monkeypatch, "gpu", "triton")
    if not torch.version.hip:
        monkeypatch.setattr(matmul, "launch_options", lambda *_: {})

    def rename(arch, *matrices):
        for matrix in matrices:
            matrix.device_info = replace(matrix.device_info, arch=arch)

    return rename


@pytest.mark.parametrize(("arch", "kind"), runnable(CASES), ids=str)
def test_every_tile_agrees_with_float64(run_as, arch, kind):
    """The intermediate size ends within a tile, of the first product's rows and the second's
    columns."""
    inner = 384 if kind == "int4_g128_zp_fp16" else 352
    matrices = oracle.random_experts(EXPERTS, 512, inner, kind, "cuda")
    run_as(arch, *matrices)
    dtype = kind if isinstance(kind, torch.dtype) else nibbles.dtype_of(kind)
    x, weights, ids = oracle.random_batch(max(COUNTS), 512, EXPERTS, TOPK, dtype, device="cuda")
    wanted = oracle.moe(x, *matrices, weights, ids, limit=2.0)
    for count in COUNTS:
        got = fused_moe(x[:count], *matrices, weights[:count], ids[:count], swiglu_limit=2.0)
        oracle.assert_rows_close(got, wanted[:count], kind)


@pytest.mark.parametrize("kind", ["mxfp4", "mxfp4_fp8"])
def test_the_scaled_product_rounds_activations_only_as_the_format_allows(run_as, kind):
    """With scales 2^40 apart, and to BF16's tolerance, which a rounding more or less exceeds."""
    matrix = oracle.random_matrix(EXPERTS, 256, 512, kind, 0, "cuda")
    matrix.scales[1] += 20
    matrix.scales[2] -= 20
    matrix.scales[3, 5, 7] = 255
    run_as(matrix.device_info.arch if torch.version.hip else "gfx950", matrix)
    x, _, ids = oracle.random_batch(max(COUNTS), 512, EXPERTS, TOPK, BF16, device="cuda")
    exact = x.cpu().double()
    if kind == "mxfp4_fp8" and matrix.device_info.has_scaled_fp4:
        codes, scales = oracle.fp8_parts(x, torch.float8_e4m3fn)
        exact = codes.float().double() * scales.double().repeat_interleave(128, 1)
    products = torch.einsum("erc,tc->ter", oracle.dense(matrix), exact)
    wanted = products[torch.arange(len(x))[:, None], ids.cpu()]

    got, is_nan = mul_mat_id(matrix, x, ids).cpu(), wanted.isnan()
    assert torch.equal(~got.isfinite(), is_nan)
    oracle.assert_rows_close(got.masked_fill(is_nan, 0), wanted.masked_fill(is_nan, 0), BF16)

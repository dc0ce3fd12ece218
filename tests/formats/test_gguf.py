"""Every GGUF format on every route, against the `gguf` package's dequantizer."""

import ctypes
import mmap
import sys
import weakref

import pytest
import torch
from gguf import GGMLQuantizationType, dequantize, quantize
from support import blocks, kernels, oracle
from support.oracle import assert_rows_close, random_batch, random_matrix

from ep_plugin import ExpertMatrix, fused_moe, mul_mat_id
from ep_plugin.formats import find, gguf, of_ggml_type
from ep_plugin.ops import codebooks
from ep_plugin.ops.packed import LAYOUTS

gpu = pytest.mark.gpu
every_format = pytest.mark.parametrize("format", blocks.NAMES)
WITH_MINIMUMS = ("q4_1", "q5_1", "q2_k", "q4_k", "q5_k")
SIMULATED = ["wave32-grouped", "wave64-grouped", "wave32-per_pair", "wave64-per_pair", "wave32-mma"]
ON_GPU = [pytest.param(f"gpu-{k}", marks=gpu) for k in ("grouped", "per_pair", "mma", "triton")]


@pytest.fixture(params=["cpu", *SIMULATED, "wave64-triton", *ON_GPU])
def route(request):
    return request.param


@pytest.fixture
def device(route, request, monkeypatch):
    return kernels.use(request, monkeypatch, *route.split("-"))


def products(matrix, x, ids):
    return torch.einsum("tkrc,tc->tkr", oracle.dense(matrix)[ids.cpu()], x.cpu().double())


@every_format
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=gpu)])
@pytest.mark.parametrize(("rows", "num_blocks"), [(1, 1), (32, 4), (45, 7)])
def test_repacking_loses_no_bit(format, where, rows, num_blocks, monkeypatch):
    cols = num_blocks * find(format).unit[0]
    monkeypatch.setattr(gguf, "_WEIGHTS_AT_A_TIME", 2 * rows * cols)
    data = blocks.random_bytes(format, 3, 2 * rows, cols, seed=rows)
    given = data.to(where, copy=True)
    matrix = ExpertMatrix(given[:, rows:], format)
    assert matrix.shape == [3, rows, cols]
    got = torch.stack([matrix.dequantize(expert).cpu() for expert in range(3)])
    assert torch.equal(got, blocks.dequantize(data, format)[:, rows:])
    assert torch.equal(given.cpu(), data)


@every_format
def test_one_copy_of_the_weights_stays_and_is_no_larger(format):
    data = blocks.random_bytes(
        format, 2, 64, 1408 if blocks.block_size(format) == 32 else 2048, seed=0
    )
    size, storage = data.nbytes, weakref.ref(data.untyped_storage())
    matrix = ExpertMatrix(data, format)
    del data
    assert storage() is None
    assert matrix.data.untyped_storage().nbytes() == size


@pytest.mark.parametrize(
    ("format", "cols"),
    [(format, 1408 if blocks.block_size(format) == 32 else 2048) for format in blocks.NAMES]
    + [(format, 7168) for format in ("q8_0", "q4_k", "q6_k", "iq2_xxs")],
)
@pytest.mark.slow
def test_products_at_real_row_lengths(route, device, format, cols):
    matrix = random_matrix(3, 72, cols, format, cols, device)
    x = random_batch(5, cols, 3, 2, torch.float16, device=device)[0]
    ids = torch.tensor([[2, 0], [2, 2], [1, 2], [2, 0], [0, 2]], device=device)
    got = mul_mat_id(matrix, x, ids)
    assert_rows_close(got, products(matrix, x, ids), "gguf")

    # With the activations as the route takes them, only the rounding of floats is left.
    integer = route != "cpu" and not route.endswith("triton")
    halves = route.endswith("triton") or (route.endswith("mma") and format in WITH_MINIMUMS)
    wanted = products(matrix, blocks.as_q8_1(x) if integer else x, ids)
    assert_rows_close(got, wanted, torch.float16 if halves else torch.float32)


@pytest.mark.parametrize("first", range(len(blocks.NAMES)), ids=blocks.NAMES)
@pytest.mark.slow
def test_gate_up_and_down_may_differ(device, first):
    formats = [blocks.NAMES[(first + shift) % len(blocks.NAMES)] for shift in (0, 2, 5)]
    matrices = [random_matrix(2, 256, 256, format, i, device) for i, format in enumerate(formats)]
    x, weights, ids = random_batch(3, 256, 2, 2, torch.float16, device=device)
    got = fused_moe(x, *matrices, weights, ids)
    assert_rows_close(got, oracle.moe(x, *matrices, weights, ids), "gguf")


@every_format
@pytest.mark.parametrize("place", ["wave32", "wave64", pytest.param("gpu", marks=gpu)])
def test_a_grouped_layer_has_the_bits_of_per_pair(place, format, request, monkeypatch):
    """With 80 pairs, both experts have several tiles."""
    results = []
    for family in ("grouped", "per_pair"):
        device = kernels.use(request, monkeypatch, place, family)
        x, weights, ids = random_batch(20, 256, 2, 4, torch.float32, device=device)
        matrices = oracle.random_experts(2, 256, 96, format, device)
        results.append(fused_moe(x, *matrices, weights, ids).view(torch.int32))
    assert torch.equal(*results)
    assert results[0].all()


@pytest.mark.parametrize("place", ["cpu", "wave64", pytest.param("gpu", marks=gpu)])
@pytest.mark.parametrize("dense", range(3), ids=["gate", "up", "down"])
def test_gguf_and_dense_matrices_mix(place, dense, request, monkeypatch):
    device = kernels.use(request, monkeypatch, place, "triton" if place == "wave64" else None)
    kinds = [torch.float16 if i == dense else kind for i, kind in enumerate(blocks.NAMES[2:5])]
    matrices = [random_matrix(2, 256, 256, kind, i, device) for i, kind in enumerate(kinds)]
    x, weights, ids = random_batch(3, 256, 2, 2, torch.float16, device=device)
    got = fused_moe(x, *matrices, weights, ids)
    assert_rows_close(got, oracle.moe(x, *matrices, weights, ids), "gguf")


@pytest.mark.parametrize("place", ["cpu", "wave64", pytest.param("gpu", marks=gpu)])
@pytest.mark.parametrize(("name", "dtype"), [("F16", torch.float16), ("BF16", torch.bfloat16)])
def test_a_files_floats_are_dense_weights(place, name, dtype, request, monkeypatch):
    device = kernels.use(request, monkeypatch, place, "triton" if place == "wave64" else None)
    kind, values = GGMLQuantizationType[name], torch.randn(2, 64, 64, generator=oracle.generator(0))
    stored = quantize(values.numpy() / 8, kind)
    wanted = ExpertMatrix(torch.from_numpy(dequantize(stored, kind)))
    data = torch.from_numpy(stored).view(dtype)
    matrix = ExpertMatrix(data.to(device), of_ggml_type(name))
    x, weights, ids = random_batch(3, 64, 2, 2, torch.float32, device=device)
    assert_rows_close(mul_mat_id(matrix, x, ids), products(wanted, x, ids), torch.float32)
    got = fused_moe(x, *[matrix] * 3, weights, ids)
    assert_rows_close(got, oracle.moe(x, *[wanted] * 3, weights, ids), torch.float32)


@pytest.mark.parametrize("format", [name for name in blocks.NAMES if LAYOUTS[name].codebook])
def test_every_entry_of_a_codebook_is_ggmls(format):
    """Of 2,048 entries at most, each is drawn 32 times on average."""
    data = blocks.random_bytes(format, 1, 256, 2048, seed=1)
    assert torch.equal(ExpertMatrix(data, format).dequantize(0), blocks.dequantize(data, format)[0])


def test_a_codebook_without_the_gguf_package_is_refused_with_the_fix(monkeypatch):
    data = blocks.random_bytes("iq2_xs", 1, 32, 256, seed=0)
    monkeypatch.setattr(codebooks, "on_device", codebooks.on_device.__wrapped__)
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(ValueError, match=r"IQ2_XS .* pip install 'gguf"):
        ExpertMatrix(data, "iq2_xs")


@pytest.mark.parametrize("route", ["cpu", "wave64-grouped", ON_GPU[0]])
def test_the_least_scales_of_mxfp4(route, device):
    """ggml halves them, so two are subnormal."""
    data = blocks.random_bytes("ggml_mxfp4", 1, 4, 128, seed=0)
    data[..., ::17] = torch.arange(4)[:, None]
    x = random_batch(1, 128, 1, 1, torch.float32)[0] * 2.0**100
    ids = torch.zeros((1, 1), dtype=torch.int32, device=device)
    got = mul_mat_id(ExpertMatrix(data.to(device), "ggml_mxfp4"), x.to(device), ids)
    taken = x.double() if route == "cpu" else blocks.as_q8_1(x)
    wanted = blocks.dequantize(data, "ggml_mxfp4")[0].double() @ taken[0]
    torch.testing.assert_close(got[0, 0].cpu().double(), wanted, rtol=1e-4, atol=0)


@pytest.mark.parametrize("route", [*SIMULATED, *ON_GPU])
def test_activations_beyond_the_range_of_fp16(device):
    """ggml keeps a group's scale and sum in FP16, where the first two would overflow."""
    matrix = random_matrix(1, 32, 256, "q4_k", 0, device)
    x = random_batch(4, 256, 1, 1, torch.bfloat16, device=device)[0].abs()
    x *= torch.tensor([[1e4], [1e20], [1e-20], [0]], device=device)
    ids = torch.zeros((4, 1), dtype=torch.int32, device=device)
    assert_rows_close(mul_mat_id(matrix, x, ids), products(matrix, x, ids), "gguf")


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_one_bad_activation_is_not_hidden(device, value):
    matrix = random_matrix(1, 32, 256, "q5_k", 0, device)
    x = random_batch(2, 256, 1, 1, torch.float16, device=device)[0]
    x[1, 77] = value
    got = mul_mat_id(matrix, x, torch.zeros((2, 1), dtype=torch.int32, device=device))
    assert got[0].isfinite().all()
    assert not got[1].isfinite().any()


def before_a_guard_page(data):
    pages = -(-data.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, pages + mmap.PAGESIZE), dtype=torch.uint8)
    guard = ctypes.c_void_p(memory.data_ptr() + pages)
    assert ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    return memory[pages - data.nbytes : pages].view(data.shape).copy_(data)


@every_format
@pytest.mark.parametrize("route", ["wave64-grouped", "wave32-mma"])
def test_nothing_is_read_past_the_weights(device, format):
    built = random_matrix(2, 33, max(160, blocks.block_size(format)), format, 0)
    matrix = ExpertMatrix.from_packed(before_a_guard_page(built.data), format, 33, built.cols)
    x, ids = random_batch(2, built.cols, 2, 1, torch.float32)[0], torch.tensor([[1], [1]])
    assert_rows_close(mul_mat_id(matrix, x, ids), products(built, x, ids), "gguf")

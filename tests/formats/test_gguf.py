"""Every GGUF format on every route, against the `gguf` package's dequantizer."""

import ctypes
import mmap
import weakref

import pytest
import torch
from support import blocks, kernels, oracle
from support.oracle import assert_rows_close, random_batch, random_matrix

from ep_plugin import ExpertMatrix, fused_moe, mul_mat_id
from ep_plugin.formats import find, gguf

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
    [(f, n) for f in blocks.NAMES for n in (1408, 2048, 7168) if blocks.fitting(f, n) == f],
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

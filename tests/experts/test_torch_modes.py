"""The caller's torch modes change no result, and a gradient is never silently wrong."""

from contextlib import contextmanager

import pytest
import torch
from support import kernels, oracle
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import Parameter

from ep_plugin import ExpertMatrix, fused_moe, mul_mat_id, reference
from ep_plugin.ops import pairs
from ep_plugin.ops.pairs import group_pairs

gpu = pytest.mark.gpu
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
NO_GRADIENT = "fused_moe and mul_mat_id have no gradient"


@contextmanager
def setting(read, write, value):
    before = read()
    write(value)
    try:
        yield
    finally:
        write(before)


def matmul_precision(value):
    return setting(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, value)


def default_dtype(value):
    return setting(torch.get_default_dtype, torch.set_default_dtype, value)


def deterministic(device):
    def write(on):  # cuBLAS may want a variable that was set before its first call
        torch.use_deterministic_algorithms(on, warn_only=device == "cuda")

    return setting(torch.are_deterministic_algorithms_enabled, write, True)


MODES = {
    "autocast-bf16": lambda device: torch.autocast(device, BF16),
    "autocast-fp16": lambda device: torch.autocast(device, FP16),
    "default-bf16": lambda _: default_dtype(BF16),
    "default-fp64": lambda _: default_dtype(torch.float64),
    "default-device": lambda _: torch.device("meta"),
    "inference": lambda _: torch.inference_mode(),
    "deterministic": deterministic,
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=gpu)])
def device(request):
    return request.param


def rebuilt(matrix):
    data = getattr(matrix, "file_bytes", matrix.data).to(matrix.data.device)
    return ExpertMatrix(data, matrix.format, matrix.scales)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("kind", "dtype"),
    [(FP32, FP32), (FP16, FP16), ("fp8", BF16), ("mxfp4", BF16), ("q4_k", FP32), ("q6_k", FP16)],
    ids=str,
)
def test_a_mode_changes_no_bit(device, kind, dtype, mode):
    given = oracle.random_experts(4, 256, 128, kind, device)
    x, weights, ids = oracle.random_batch(9, 256, 5, 2, dtype, device=device)
    places = torch.tensor([2, -1, 0, 3, 1], device=device)

    def results():
        matrices = [rebuilt(matrix) for matrix in given]
        return [
            mul_mat_id(matrices[0], x, ids),
            fused_moe(x, *matrices, weights, ids, expert_map=places),
            reference.fused_moe(x, *matrices, weights, ids, places),
        ]

    wanted = results()
    with MODES[mode](device):
        got = results()
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


@pytest.mark.parametrize("precision", ["high", "medium"])
def test_fp32_stays_fp32_where_torch_may_round_its_products(device, precision):
    matrices = oracle.random_experts(2, 256, 128, FP32, device)
    x, weights, ids = oracle.random_batch(64, 256, 2, 2, FP32, device=device)
    wanted = oracle.moe(x, *matrices, weights, ids)
    with matmul_precision(precision):
        for function in (fused_moe, reference.fused_moe):
            oracle.assert_rows_close(function(x, *matrices, weights, ids), wanted, FP32)


def layer(x, gate, up, down, scales, weights, ids):
    matrices = ExpertMatrix(gate), ExpertMatrix(up), ExpertMatrix(down, "fp8_block", scales)
    return fused_moe(x, *matrices, weights, ids)


def arguments(device):
    gate, up, _ = oracle.random_experts(4, 256, 128, FP32, device)
    down = oracle.random_matrix(4, 256, 128, "fp8", 2, device)
    x, weights, ids = oracle.random_batch(3, 256, 4, 2, FP32, device=device)
    tensors = dict(x=x, gate=gate.data, up=up.data.mT.contiguous().mT, down=down.data)
    return tensors | dict(scales=down.scales, weights=weights, ids=ids)


@pytest.mark.parametrize("name", ["x", "gate", "up", "scales", "weights"])
def test_a_parameter_gives_the_same_result_and_an_error_in_backward(device, name):
    tensors = arguments(device)
    wanted = layer(**tensors)
    tensors[name] = Parameter(tensors[name])
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            got = layer(**tensors)
        assert torch.equal(got, wanted) and not got.requires_grad

    got = layer(**tensors)
    assert torch.equal(got, wanted)
    got += tensors[name].sum()  # as a residual does, which alone would give a gradient
    with pytest.raises(RuntimeError, match=NO_GRADIENT):
        got.sum().backward()


@pytest.mark.parametrize("tokens", [0, 3])
def test_mul_mat_id_has_no_gradient_either(tokens):
    data = torch.ones(4, 8, 16)
    matrix, ids = ExpertMatrix(data), torch.zeros(tokens, 2, dtype=torch.int32)
    x = torch.ones(tokens, 16)
    assert not mul_mat_id(matrix, x, ids).requires_grad
    for tensor in (x, data):
        tensor.requires_grad_()  # after the matrix was made
        with pytest.raises(RuntimeError, match=NO_GRADIENT):
            mul_mat_id(matrix, x, ids).sum().backward()
        tensor.requires_grad_(False)


def test_a_detached_result_can_feed_a_layer_that_learns():
    tensors, scale = arguments("cpu"), Parameter(torch.ones(()))
    result = layer(**tensors | {"x": Parameter(tensors["x"])}).detach()
    (result * scale).sum().backward()
    torch.testing.assert_close(scale.grad, layer(**tensors).sum())


def test_other_ways_to_differentiate_are_refused():
    tensors = arguments("cpu")
    x = tensors.pop("x")

    def residual(x):
        return (x + layer(x, **tensors)).sum()

    with forward_ad.dual_level(), pytest.raises(ValueError, match=NO_GRADIENT):
        residual(forward_ad.make_dual(x, torch.ones_like(x)))
    with pytest.raises(ValueError, match=NO_GRADIENT):
        torch.func.jvp(residual, (x,), (torch.ones_like(x),))
    with pytest.raises(RuntimeError):
        torch.func.grad(residual)(x)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "trace", [lambda f, x: make_fx(f)(x), torch.jit.trace], ids=["make_fx", "jit"]
)
def test_a_tracer_of_real_tensors_records_the_kernels(kernel_device, trace):
    """An untraced call skips the dispatcher, and would leave no node in the graph."""

    def total(rows):
        out = rows.new_zeros((1, 8))
        pairs.sum_pairs(rows, rows.new_zeros((1, 2), dtype=torch.int32), out)
        return out

    rows = torch.ones((2, 8), device=kernel_device)
    assert trace(total, rows)(3 * rows).tolist() == [[6] * 8]


@pytest.mark.parametrize("place", ["wave64", pytest.param("gpu", marks=gpu)])
def test_torch_compile_traces_parameters_whole(request, monkeypatch, place):
    device = kernels.use(request, monkeypatch, place, "triton")
    monkeypatch.setattr(pairs, "group_pairs", group_pairs)  # the harness's wrapper cannot be traced
    given = oracle.random_experts(4, 256, 128, FP16, device)
    matrices = [ExpertMatrix(Parameter(matrix.data)) for matrix in given]
    x, weights, ids = oracle.random_batch(3, 256, 4, 2, FP16, device=device)
    wanted = oracle.moe(x, *given, weights, ids)

    torch.compiler.reset()
    backend = "inductor" if place == "gpu" else "aot_eager"
    compiled = torch.compile(fused_moe, fullgraph=True, backend=backend)
    with torch.no_grad(), torch.autocast(device, BF16):
        oracle.assert_rows_close(compiled(x, *matrices, weights, ids), wanted, FP16)
    got = compiled(Parameter(x), *matrices, weights, ids)
    oracle.assert_rows_close(got.detach(), wanted, FP16)
    with pytest.raises(RuntimeError, match=NO_GRADIENT):
        got.sum().backward()

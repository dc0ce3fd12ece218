"""vLLM's experts behind the plugin's transport: stand-ins on a CPU, and its kernels on a GPU."""

import os
from contextlib import ExitStack, contextmanager, nullcontext
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
import torch
from support import oracle
from support.in_vllm import checkpoint_of
from support.vllm_layer import (
    BF16,
    ENGINE,
    EXPERTS,
    HIDDEN,
    INNER,
    ON_GPU,
    SCALING,
    TOPK,
    Layer,
    batch_of,
    block_fp8,
)

from ep_plugin import ExpertMatrix
from ep_plugin.errors import LoadError

pytestmark = [pytest.mark.vllm, pytest.mark.slow]


def with_stand_ins(test):
    """They are for vLLM's CPU build. On a GPU the tests at the end take real kernels."""
    test.__test__ = not ON_GPU
    return test


@contextmanager
def stand_in(worker, *names, invariant=False, load=None, **options):
    """Gives a layer that runs on the first class that vLLM accepts, its weights and its calls."""
    from support import stand_in_experts

    matrices = oracle.random_experts(EXPERTS, HIDDEN, INNER, BF16)
    with (
        stand_in_experts.offered(*names) as calls,
        mock.patch.dict(os.environ, VLLM_BATCH_INVARIANT=str(int(invariant))),
    ):
        layer = Layer(worker, True, checkpoint_of(matrices), ENGINE | options, load_config=load)
        calls.clear()
        yield layer, matrices, calls


def aiter_gets_its_mask(worker):
    with stand_in(worker, "Aiter") as (layer, matrices, _):
        mask = layer.runner.routed_experts.expert_map.tolist()
        assert mask == [int(expert // 3 == worker.rank) for expert in range(EXPERTS)] + [0]
        layer.check(matrices, BF16)


def a_scale_for_all_rows_sees_no_padding(worker):
    with stand_in(worker, "TensorFp8") as (layer, matrices, _):
        layer.check(matrices, "fp8")


def block_fp8_experts_take_the_wire_as_it_is(worker):
    outputs = []
    for wire in ("auto", "bf16"):
        with stand_in(worker, "BlockFp8", wire=wire) as (layer, matrices, _):
            layer.check(matrices, "fp8")
            module = "vllm.model_executor.layers.fused_moe.prepare_finalize.no_dp_ep"
            unused = mock.patch(f"{module}._quantize_input", side_effect=AssertionError)
            with unused if wire == "auto" else nullcontext():
                outputs.append(layer(*batch_of(worker, False, [5, 4]), [5, 4]))
    assert torch.equal(*outputs)


def other_experts_get_a_quantized_wire_converted(worker):
    for wire, encoding in (("fp8", torch.float8_e4m3fn), ("fp4", torch.uint8)):
        with stand_in(worker, "Padded", wire=wire) as (layer, matrices, calls):
            x, weights, ids = batch_of(worker, False, [5, 4])
            sent = oracle.through_wire(x, encoding)
            wanted = SCALING * oracle.moe(sent, *matrices, weights, ids)
            oracle.assert_rows_close(layer(x, weights, ids, [5, 4]), wanted, BF16)
            assert calls == [(10, BF16)]


def large_steps_run_in_chunks(worker):
    with (
        mock.patch.multiple("ep_plugin.experts.engine", SCRATCH_BYTES=0, CHUNK_UNIT=16),
        stand_in(worker, "Padded") as (layer, matrices, calls),
    ):
        layer.check(matrices, BF16, steps=[[21, 2]])
        assert [rows for rows, _ in calls] == [16, 16, 10, 6]  # the last, also on the idle rank


def a_reload_keeps_the_transport(worker):
    """Some methods build their kernel anew, around vLLM's own all-gather."""
    with stand_in(worker, "Padded") as (layer, matrices, _), worker.building(layer.config):
        layer.method._init_moe_kernel(layer.runner.routed_experts)
        layer.method.process_weights_after_loading(layer.runner.routed_experts)
        layer.check(matrices, BF16)


def a_method_without_a_modular_kernel_runs(worker):
    from support.stand_in_experts import Padded, weighted_sums
    from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod

    def apply(self, layer, x, topk_weights, topk_ids, **shared):
        assert (topk_ids >= 0).all()
        places = Padded.places(None, topk_ids, layer.expert_map)
        return weighted_sums(x, layer.w13_weight, layer.w2_weight, topk_weights, places).to(BF16)

    with (
        mock.patch.multiple(UnquantizedFusedMoEMethod, apply=apply, _setup_kernel=mock.Mock()),
        stand_in(worker, "Padded") as (layer, matrices, calls),
    ):
        layer.check(matrices, BF16)
        assert not calls


def layers_that_differ_only_in_layout_are_each_checked(worker):
    from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod as Method

    create = Method.create_weights

    def traits_with(groups):
        def create_with_scales(self, layer, **sizes):
            create(self, layer, **sizes)
            layer.group_scales = torch.nn.Parameter(torch.ones(groups), requires_grad=False)

        with (
            mock.patch.object(Method, "create_weights", create_with_scales),
            mock.patch("ep_plugin.runtime.runtime.self_check") as check,
            stand_in(worker, "Padded"),
        ):
            return check.call_args.args[1].traits

    assert traits_with(2) == traits_with(2) != traits_with(4)


def quantizing_behind_a_loader_that_broadcasts_stays_vllms(worker):
    from vllm.config import LoadConfig
    from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod as Method

    def is_ours(quantizes, name, **extra):
        with (
            mock.patch.object(Method, "uses_meta_device", quantizes),
            stand_in(
                worker, "Padded", load=LoadConfig(load_format=name, model_loader_extra_config=extra)
            ) as (layer, _, _),
        ):
            return layer.runner.routed_experts._engine is not None

    assert is_ours(False, "fastsafetensors") and is_ours(True, "runai_streamer")
    assert not is_ours(True, "fastsafetensors")
    assert not is_ours(True, "runai_streamer", distributed=True)


def monolithic_experts_are_passed_over_for_a_named_transport(worker):
    with stand_in(worker, "Monolithic", "Padded", transport="collective") as (layer, _, _):
        assert layer.kernels == "Padded"


def a_token_has_the_same_bits_in_any_batch(worker):
    for name in ("Padded", "BlockFp8"):
        with stand_in(worker, name, invariant=True) as (layer, _, _):
            assert_batch_invariant(layer)


def assert_batch_invariant(layer):
    """Alone, among others, and from the other rank."""
    batch = oracle.random_batch(40, HIDDEN, EXPERTS, TOPK, BF16)
    together = layer(*batch, [40, 40])
    for counts in ([1, 1], [1, 7], [9, 2]):
        rows = slice(11 * layer.worker.rank, 11 * layer.worker.rank + counts[layer.worker.rank])
        assert torch.equal(layer(*(part[rows] for part in batch), counts), together[rows])
    return together.tolist()


@with_stand_ins
@pytest.mark.parametrize(
    "case",
    [
        aiter_gets_its_mask,
        a_scale_for_all_rows_sees_no_padding,
        block_fp8_experts_take_the_wire_as_it_is,
        other_experts_get_a_quantized_wire_converted,
        large_steps_run_in_chunks,
        a_reload_keeps_the_transport,
        a_method_without_a_modular_kernel_runs,
        layers_that_differ_only_in_layout_are_each_checked,
        quantizing_behind_a_loader_that_broadcasts_stays_vllms,
        monolithic_experts_are_passed_over_for_a_named_transport,
        a_token_has_the_same_bits_in_any_batch,
    ],
)
def test_vllms_experts_behind_the_transport(vllm_ranks, case):
    vllm_ranks(1, 2).run(case)


def refused(worker, name, invariant, message):
    with (
        pytest.raises(LoadError, match=message),
        stand_in(worker, name, invariant=invariant, transport="collective"),
    ):
        pass


@with_stand_ins
@pytest.mark.parametrize(
    ("name", "invariant", "message"),
    [
        ("Monolithic", False, "no experts for this layer that can run behind the plugin's"),
        ("IgnoresTheMap", False, "self-check of layer 2 .* the experts' result"),
        ("TensorFp8", True, "VLLM_BATCH_INVARIANT with TensorFp8 of UnquantizedFusedMoEMethod"),
        ("DependsOnTheBatch", True, "self-check of layer 2 .* is not batch-invariant"),
    ],
)
def test_experts_that_would_be_wrong_stop_the_load(vllm_ranks, name, invariant, message):
    vllm_ranks(1, 2).run(refused, name, invariant, message)


def quantized(kind):
    """vLLM's configuration, the checkpoint, and the same weights for the oracle."""
    from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors
    from vllm.model_executor.layers.quantization.fp8 import Fp8Config

    matrices = oracle.random_experts(EXPERTS, HIDDEN, INNER, "fp8" if kind == "fp8" else BF16)
    if kind == "bf16":
        return None, checkpoint_of(matrices), matrices
    if kind == "fp8":
        for matrix in matrices:  # or vLLM would quantize them again for DeepGEMM
            matrix.scales.copy_(matrix.scales.log2().round().exp2())
        return block_fp8(), checkpoint_of(matrices), matrices

    checkpoint, exact = [], []
    for name, matrix in zip(("gate", "up", "down"), matrices, strict=True):
        if kind == "fp8-tensor":
            codes = (matrix.data * 1024).clamp(-448, 448).to(torch.float8_e4m3fn)
            parts = {"weight": codes, "weight_scale": torch.full((EXPERTS,), 1 / 1024)}
            exact.append(ExpertMatrix(codes.float() / 1024))
        else:  # eight codes to a word, the first lowest, each with 8 added
            codes = (matrix.data * 32).round().clamp(-8, 7).long()
            words = ((codes + 8).unflatten(2, (-1, 8)) << torch.arange(0, 32, 4)).sum(3).int()
            scales = torch.full((EXPERTS, matrix.rows, matrix.cols // 128), 1 / 32, dtype=BF16)
            parts = {"weight_packed": words, "weight_scale": scales}
            exact.append(ExpertMatrix(codes.float() / 32))
        for suffix, tensor in parts.items():
            checkpoint += [(f"{e}.{name}_proj.{suffix}", tensor[e]) for e in range(EXPERTS)]
    if kind == "fp8-tensor":
        return Fp8Config(), checkpoint, exact
    scheme = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128}
    groups = {"all": {"targets": ["Linear"], "weights": scheme}}
    config = {"format": "pack-quantized", "config_groups": groups, "ignore": []}
    return compressed_tensors.CompressedTensorsConfig.from_config(config), checkpoint, exact


@contextmanager
def as_a_ready_server():
    """The workspace cannot grow, and nothing may be compiled."""
    import triton
    from vllm.v1.worker import workspace

    def deep_gemm_kernels():
        folder = os.environ.get("DG_JIT_CACHE_DIR")
        return set(Path(folder).rglob("*.cubin")) if folder else set()

    def note(**facts):
        compiled.append(facts["repr"])

    compiled, before = [], deep_gemm_kernels()
    with ExitStack() as stack:
        stack.callback(workspace.unlock_workspace)
        stack.callback(setattr, triton.knobs.runtime, "jit_post_compile_hook", None)
        workspace.lock_workspace()
        triton.knobs.runtime.jit_post_compile_hook = note
        yield
    assert not compiled and deep_gemm_kernels() == before


def on_real_kernels(worker, kind, flag, backend, kernels):
    quant_config, checkpoint, matrices = quantized(kind)
    with (
        mock.patch("ep_plugin.experts.engine.SCRATCH_BYTES", 0),  # chunks of 256 rows
        mock.patch.dict(os.environ, VLLM_DEEP_GEMM_WARMUP="relax"),
    ):
        layer = Layer(worker, True, checkpoint, flag, quant_config, backend=backend)
    assert kernels in layer.kernels
    # For the worst of a thousand rows. FP8 activations cost about 5% in the mean.
    tolerance = oracle.VLLM_FP8 if "fp8" in kind or flag.get("wire") else 0.03
    ready = as_a_ready_server() if worker.dp > 1 else nullcontext()  # or vLLM warms up by itself
    with ready, mock.patch.dict(oracle.TOLERANCE, {kind: tolerance}):
        layer.check(matrices, kind, steps=[[7, 2], [1, 9], [64, 33], [157, 256], [256, 1]])
        if backend == "deep_gemm":
            from vllm.model_executor.warmup import deep_gemm_warmup as warm_up

            assert warm_up._fused_moe_grouped_gemm_may_use_deep_gemm(layer.runner)
            if worker.dp > 1:  # it must not ask for a workspace for all ranks' tokens
                warm_up.deepgemm_grouped_fp8_gemm_nt_contiguous_warmup(layer.runner, 8192)


def needs(module):
    return pytest.mark.skipif(
        torch.cuda.is_available() and not find_spec(module), reason=f"{module} is not installed"
    )


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "flag", "backend", "kernels"),
    [
        pytest.param("bf16", ENGINE, "triton", "TritonExperts", id="triton"),
        pytest.param("fp8", {}, "deep_gemm", "DeepGemmExperts", id="deep-gemm"),
        pytest.param("fp8-tensor", {}, "triton", "TritonExperts", id="per-tensor"),
        pytest.param("w4a16", {}, "marlin", "MarlinExperts", id="marlin"),
        pytest.param("w4a16", {}, "humming", "Humming", id="humming", marks=needs("humming")),
        pytest.param(
            "bf16", ENGINE, "flashinfer_cutedsl", "FlashInferCuteDSLSm90Experts",
            id="flashinfer-cutedsl", marks=needs("flashinfer"),
        ),
        pytest.param(
            "fp8", {}, "flashinfer_cutlass", "FlashInferExperts",
            id="flashinfer-cutlass", marks=needs("flashinfer"),
        ),
    ],
)  # fmt: skip
@pytest.mark.parametrize("dp", [2, 1])
def test_vllms_gpu_kernels(vllm_ranks, dp, kind, flag, backend, kernels):
    vllm_ranks(1, dp).run(on_real_kernels, kind, flag, backend, kernels)


def on_the_fp8_wire(worker):
    """Without scales that are powers of two, vLLM's FP8 experts take the wire as it is."""
    from vllm.utils.deep_gemm import is_deep_gemm_e8m0_used

    quantize = "vllm.model_executor.layers.fused_moe.prepare_finalize.no_dp_ep._quantize_input"
    quant_config, checkpoint, matrices = quantized("fp8")
    is_deep_gemm_e8m0_used.cache_clear()
    with mock.patch.dict(os.environ, VLLM_USE_DEEP_GEMM_E8M0="0"):
        layer = Layer(worker, True, checkpoint, ENGINE, quant_config, backend="triton")
        with mock.patch(quantize, side_effect=AssertionError):
            layer.check(matrices, "fp8")
    is_deep_gemm_e8m0_used.cache_clear()


def invariant_on_the_gpu(worker, options):
    with mock.patch.dict(os.environ, VLLM_BATCH_INVARIANT="1"):
        layer = Layer(worker, True, quantized("bf16")[1], options)
        assert layer.kernels == "TritonExperts"
        return assert_batch_invariant(layer)


@pytest.mark.gpu
def test_vllms_gpu_kernels_on_other_wires_and_transports(vllm_ranks):
    workers = vllm_ranks(1, 2)
    workers.run(on_the_fp8_wire)
    workers.run(on_real_kernels, "w4a16", {"wire": "fp8"}, "marlin", "MarlinExperts")
    workers.run(on_real_kernels, "w4a16", {"transport": "collective"}, "marlin", "MarlinExperts")
    first, *others = (
        result
        for options in ({"ll_max_tokens": 4}, {"transport": "collective"})
        for result in workers.run(invariant_on_the_gpu, options)
    )
    assert others == [first] * 3

"""One layer from vLLM's own factory, filled by its own loader, in each parallel mode, with the
plugin's experts and with vLLM's."""

import os
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch
from support import oracle
from support.in_vllm import become_worker, checkpoint_of, route_as_given
from support.processes import Processes

from ep_plugin import ExpertMatrix
from ep_plugin.errors import LoadError

pytestmark = pytest.mark.vllm
HIDDEN, INNER, EXPERTS, TOPK, SCALING = 256, 256, 6, 2, 2.5
BF16 = torch.bfloat16
ON_GPU = torch.cuda.is_available()
ENGINE = {"experts": "engine"}


def with_stand_ins(test):
    """They are for vLLM's CPU build. On a GPU the tests at the end take real kernels."""
    test.__test__ = not ON_GPU
    return test


@pytest.fixture(scope="module")
def ranks(tiny, tmp_path_factory):
    """ranks(tp, dp) gives running workers. Tests share them, and only one set runs at a time."""
    running = {}

    def get(tp, dp):
        if not ((tp, dp) in running and running[tp, dp].alive):
            while running:
                running.popitem()[1].close()
            store = tmp_path_factory.mktemp("ranks") / "store"
            running[tp, dp] = Processes(dp * tp, become_worker, tiny("v3"), store, dp, tp)
        return running[tp, dp]

    yield get
    for processes in running.values():
        processes.close()


class SharedExpert(torch.nn.Module):
    """Gives `value` in all, of which a TP rank holds its part."""

    def __init__(self, value):
        super().__init__()
        self.value, self.streams = value, []

    def forward(self, x):
        self.streams.append(torch.cuda.current_stream() if x.is_cuda else FakeStreams.current)
        return torch.full_like(x, self.value)


class FakeStreams:
    """What vLLM's runner needs to use a second stream, on the CPU."""

    current = "main"

    @classmethod
    @contextmanager
    def stream(cls, stream):
        with mock.patch.object(cls, "current", stream):
            yield

    @classmethod
    @contextmanager
    def given_to_vllm(cls):
        module = "vllm.model_executor.layers.fused_moe.runner.shared_experts"
        with (
            mock.patch("vllm.envs.VLLM_DISABLE_SHARED_EXPERTS_STREAM", False),
            mock.patch.multiple("torch.cuda", Event=mock.Mock, stream=cls.stream),
            mock.patch.multiple(
                module, aux_stream=lambda: "second", current_stream=lambda: cls.current,
                current_platform=mock.Mock(is_cuda_alike=lambda: True),
            ),
        ):  # fmt: skip
            yield


class Layer:
    """A function of (x, weights, ids, tokens of each engine)."""

    def __init__(self, worker, ep, checkpoint, flag, quant_config=None, shared=0.0, backend="auto"):
        from vllm.model_executor.layers.fused_moe import layer as factory

        self.worker, self.config = worker, worker.config(flag)
        self.config.parallel_config.enable_expert_parallel = ep
        self.config.kernel_config.moe_backend = backend
        self.config.kernel_config.enable_jit_warmup = True
        self.split = self.config.parallel_config.use_sequence_parallel_moe
        self.shared = SharedExpert(shared if self.split else shared / worker.tp)
        # That refusal is for a fault in vLLM's decoder layer, and there is none here.
        allow_eager = mock.patch("ep_plugin.engines.vllm.support.check_sequence_parallelism")
        with allow_eager, worker.building(self.config):
            self.runner = factory.FusedMoEFactory(
                EXPERTS, TOPK, HIDDEN, INNER, prefix="model.layers.3.mlp.experts",
                quant_config=quant_config, shared_experts=self.shared,
                custom_routing_function=route_as_given, is_sequence_parallel=self.split,
                routed_scaling_factor=SCALING, routed_scale_mode=factory.RoutedScaleMode.OUTPUT,
            )  # fmt: skip
            list(self.runner.load_weights(checkpoint))
            self.method = self.runner.routed_experts.quant_method
            self.method.process_weights_after_loading(self.runner.routed_experts)

    @property
    def kernels(self):
        return type(self.method.moe_kernel.fused_experts).__name__

    def __call__(self, x, weights, ids, counts):
        from vllm.forward_context import set_forward_context

        worker = self.worker
        routing = torch.cat([weights, ids, torch.zeros(len(x), EXPERTS - 2 * TOPK)], dim=1)
        across = torch.tensor(counts, dtype=torch.int32)
        total = counts[worker.rank // worker.tp]
        with set_forward_context(None, self.config, num_tokens=total, num_tokens_across_dp=across):
            return self.runner(x.to(worker.device), routing.to(worker.device)).cpu()

    def check(self, matrices, kind, steps=([7, 2], [1, 9])):
        """A padding row holds NaN. On one rank vLLM's kernels never meet a lone masked slot."""
        worker = self.worker
        for counts in [*steps] + [[3, 0]] * (worker.dp > 1 and not ON_GPU):
            x, weights, ids = batch_of(worker, self.split, counts[: worker.dp])
            if self.kernels == "_PluginExperts" or worker.dp > 1:
                ids[1:2, 0] = -1
            x[2:3], ids[2:3] = torch.nan, -1
            got = self(x, weights, ids, counts[: worker.dp])
            oracle.assert_rows_close(got, SCALING * oracle.moe(x, *matrices, weights, ids), kind)


def block_fp8():
    from vllm.model_executor.layers.quantization.fp8 import Fp8Config

    return Fp8Config(weight_block_size=[128, 128])


def batch_of(worker, split, counts):
    tokens = counts[worker.rank // worker.tp]
    rows, seed = (
        (-(-tokens // worker.tp), worker.rank) if split else (tokens, worker.rank // worker.tp)
    )
    return oracle.random_batch(rows, HIDDEN, EXPERTS, TOPK, BF16, seed)


def scaled_once(worker, ep, flag):
    """Every expert turns a row of ones into ones, exactly: silu(32) is 32 in FP32. The shared one
    runs once in each step, and on the second stream wherever it can hide something."""
    gate = torch.full((EXPERTS, INNER, HIDDEN), 32 / HIDDEN, dtype=BF16)
    down = torch.full((EXPERTS, HIDDEN, INNER), 1 / (32 * 32 * INNER), dtype=BF16)
    checkpoint = checkpoint_of([ExpertMatrix(data) for data in (gate, gate, down)])
    with (
        nullcontext() if ON_GPU else FakeStreams.given_to_vllm(),
        mock.patch("vllm.envs.VLLM_SHARED_EXPERTS_STREAM_TOKEN_THRESHOLD", 4),
    ):
        layer = Layer(worker, ep, checkpoint, flag, shared=10.0)
        for counts in ([4, 3], [13, 11]):
            x, weights, ids = batch_of(worker, layer.split, counts[: worker.dp])
            ones, even = torch.ones_like(x), torch.full_like(weights, 1 / TOPK)
            got = layer(ones, even, ids, counts[: worker.dp])
            assert torch.equal(got, torch.full_like(x, 12.5))
    second = layer.runner.shared_experts._stream
    assert [stream == second for stream in layer.shared.streams] == [True, worker.dp > 1]


def matches_float64(worker, ep, kind, flag):
    matrices = oracle.random_experts(EXPERTS, HIDDEN, INNER, kind)
    quant_config = block_fp8() if kind == "fp8" else None
    layer = Layer(worker, ep, checkpoint_of(matrices), flag, quant_config)
    assert type(layer.method).__module__.startswith("vllm" if flag == ENGINE else "ep_plugin")
    layer.check(matrices, kind)


@pytest.mark.parametrize(("tp", "dp"), [(2, 2), (2, 1), (1, 1), (1, 2)])
def test_the_routed_part_is_scaled_once_and_reduced_once(ranks, tp, dp):
    for ep in [True] if dp > 1 else [False, True]:
        for flag in ({"experts": "plugin"}, ENGINE):
            ranks(tp, dp).run(scaled_once, ep, flag)
            ranks(tp, dp).run(matches_float64, ep, BF16, flag)
        ranks(tp, dp).run(matches_float64, ep, "fp8", {"experts": "plugin"})


@contextmanager
def stand_in(worker, *names, invariant=False, **options):
    """Gives a layer that runs on the first class that vLLM accepts, its weights and its calls."""
    from support import stand_in_experts

    matrices = oracle.random_experts(EXPERTS, HIDDEN, INNER, BF16)
    with (
        stand_in_experts.offered(*names) as calls,
        mock.patch.dict(os.environ, VLLM_BATCH_INVARIANT=str(int(invariant))),
    ):
        layer = Layer(worker, True, checkpoint_of(matrices), ENGINE | options)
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


def other_experts_get_the_fp8_wire_converted(worker):
    with stand_in(worker, "Padded", wire="fp8") as (layer, matrices, calls):
        x, weights, ids = batch_of(worker, False, [5, 4])
        sent = oracle.through_fp8(x, torch.float8_e4m3fn)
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

    from ep_plugin.experts.traits import traits

    create = Method.create_weights

    def traits_with(groups):
        def create_with_scales(self, layer, **sizes):
            create(self, layer, **sizes)
            layer.group_scales = torch.nn.Parameter(torch.ones(groups), requires_grad=False)

        with (
            mock.patch.object(Method, "create_weights", create_with_scales),
            mock.patch("ep_plugin.engines.vllm.runtime.self_check") as check,
            stand_in(worker, "Padded"),
        ):
            return traits(check.call_args.args[1])

    assert traits_with(2) == traits_with(2) != traits_with(4)


def quantizing_behind_a_loader_that_broadcasts_is_refused(worker):
    from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod as Method
    from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory

    def build(quantizes, name, **extra):
        config = worker.config(ENGINE, load_format=name, model_loader_extra_config=extra)
        config.parallel_config.enable_expert_parallel = True
        with mock.patch.object(Method, "uses_meta_device", quantizes), worker.building(config):
            FusedMoEFactory(EXPERTS, TOPK, HIDDEN, INNER, prefix="layers.1.experts")

    build(False, "fastsafetensors")
    build(True, "runai_streamer")
    for name, extra in (("fastsafetensors", {}), ("runai_streamer", {"distributed": True})):
        with pytest.raises(LoadError, match=f"while --load-format {name} .*--load-format auto"):
            build(True, name, **extra)


def monolithic_experts_are_passed_over(worker):
    with stand_in(worker, "Monolithic", "Padded") as (layer, _, _):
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
        other_experts_get_the_fp8_wire_converted,
        large_steps_run_in_chunks,
        a_reload_keeps_the_transport,
        a_method_without_a_modular_kernel_runs,
        layers_that_differ_only_in_layout_are_each_checked,
        quantizing_behind_a_loader_that_broadcasts_is_refused,
        monolithic_experts_are_passed_over,
        a_token_has_the_same_bits_in_any_batch,
    ],
)
def test_vllms_experts_behind_the_transport(ranks, case):
    ranks(1, 2).run(case)


def refused(worker, name, invariant, message):
    with pytest.raises(LoadError, match=message), stand_in(worker, name, invariant=invariant):
        pass


@with_stand_ins
@pytest.mark.parametrize(
    ("name", "invariant", "message"),
    [
        ("Monolithic", False, "no experts for this layer that can run behind the plugin's"),
        ("IgnoresTheMap", False, "self-check of layer 3 .* the experts' result"),
        ("TensorFp8", True, "VLLM_BATCH_INVARIANT with TensorFp8 of UnquantizedFusedMoEMethod"),
        ("DependsOnTheBatch", True, "self-check of layer 3 .* is not batch-invariant"),
    ],
)
def test_experts_that_would_be_wrong_stop_the_load(ranks, name, invariant, message):
    ranks(1, 2).run(refused, name, invariant, message)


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
    tolerance = 0.12 if "fp8" in kind or flag.get("wire") else 0.03
    with as_a_ready_server(), mock.patch.dict(oracle.TOLERANCE, {kind: tolerance}):
        layer.check(matrices, kind, steps=[[7, 2], [1, 9], [64, 33], [157, 256], [256, 1]])
        if backend == "deep_gemm":
            from vllm.model_executor.warmup import deep_gemm_warmup as warm_up

            assert warm_up._fused_moe_grouped_gemm_may_use_deep_gemm(layer.runner)
            if worker.dp > 1:  # it must not ask for a workspace for all ranks' tokens
                warm_up.deepgemm_grouped_fp8_gemm_nt_contiguous_warmup(layer.runner, 8192)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "flag", "backend", "kernels"),
    [
        pytest.param("bf16", ENGINE, "triton", "TritonExperts", id="triton"),
        pytest.param("fp8", {}, "deep_gemm", "DeepGemmExperts", id="deep-gemm"),
        pytest.param("fp8-tensor", {}, "triton", "TritonExperts", id="per-tensor"),
        pytest.param("w4a16", {}, "auto", "MarlinExperts", id="marlin"),
    ],
)
@pytest.mark.parametrize("dp", [2, 1])
def test_vllms_gpu_kernels(ranks, dp, kind, flag, backend, kernels):
    ranks(1, dp).run(on_real_kernels, kind, flag, backend, kernels)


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
def test_vllms_gpu_kernels_on_other_wires_and_transports(ranks):
    workers = ranks(1, 2)
    workers.run(on_the_fp8_wire)
    workers.run(on_real_kernels, "w4a16", {"wire": "fp8"}, "auto", "MarlinExperts")
    workers.run(on_real_kernels, "w4a16", {"transport": "collective"}, "auto", "MarlinExperts")
    first, *others = (
        result
        for options in ({"ll_max_tokens": 4}, {"transport": "collective"})
        for result in workers.run(invariant_on_the_gpu, options)
    )
    assert others == [first] * 3

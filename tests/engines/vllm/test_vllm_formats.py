"""DeepSeek V4 and gfx942's FP8, through vLLM's own model code, weight loader and reloads."""

import re
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from support import oracle
from support.in_vllm import become_worker, checkpoint_of, route_as_given
from support.processes import Processes, shared_process

from ep_plugin import ExpertMatrix
from ep_plugin.errors import LoadError
from ep_plugin.ops.device import Device
from integration.demo.tiny_model import WEIGHTS
from integration.demo.tiny_v4 import CONFIG, EXPERTS, HIDDEN, INNER, TOPK

pytestmark = [pytest.mark.vllm, pytest.mark.slow]
on_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="the CPU stands for an AMD GPU")
BF16, OURS = torch.bfloat16, {"experts": "plugin"}
KINDS = {"flash": "mxfp4", "base": "fp8"}


@pytest.fixture(scope="module")
def in_worker(tiny_v4, tmp_path_factory):
    def start():
        store = tmp_path_factory.mktemp("worker") / "store"
        return Processes(1, become_worker, tiny_v4("flash"), store)

    with shared_process(start) as run:
        yield run


class NoAttention(torch.nn.Module):
    def __init__(self, *_, **__):
        super().__init__()
        self.wo_b = torch.nn.Identity()

    def forward(self, positions, x, _):
        return torch.zeros_like(x)


def dequantized_linear(method, layer, x, bias=None):
    scales = layer.weight_scale_inv.float().kron(torch.ones(128, 128, device=x.device))
    return (x.float() @ (layer.weight.float() * scales).T).to(x.dtype)


@contextmanager
def v4_model(worker, config, tensors):
    """vLLM's model for CUDA, without attention. Plain torch stands for the kernels that a CPU
    lacks: TileLang's, those of FP8 linear layers, and the routers', which need AVX-512."""
    from support import v4_streams
    from vllm.models.deepseek_v4.nvidia import model as v4

    v4_streams.install()
    fp8 = "vllm.model_executor.layers.quantization.fp8"
    router = "vllm.model_executor.layers.fused_moe.router.cpu_router"
    on_the_cpu = [
        mock.patch("torch.cuda.Stream"),
        mock.patch(f"{router}.hash_topk_cpu", v4_streams.by_hash),
        mock.patch(f"{router}.biased_topk_cpu", v4_streams.by_score),
    ]
    with ExitStack() as stack:
        for patch in (
            mock.patch.object(v4, "_select_dsv4_attn_cls", lambda _: NoAttention),
            mock.patch(f"{fp8}.init_fp8_linear_kernel"),
            mock.patch(f"{fp8}.Fp8LinearMethod.apply", dequantized_linear),
            *(on_the_cpu if worker.device.type == "cpu" else ()),
        ):
            stack.enter_context(patch)
        with worker.building(config):
            model = v4.DeepseekV4ForCausalLM(vllm_config=config)
            model.load_weights((name, t) for name, t in tensors.items() if ".attn." not in name)
            model.process_weights_after_loading()
            for layer in model.model.layers:
                experts = layer.ffn.experts.routed_experts
                assert type(experts.quant_method).__module__.startswith("ep_plugin")
                for module in (layer.ffn.gate, experts):
                    module.quant_method.process_weights_after_loading(module)
        with torch.no_grad():
            yield model


def in_a_step(config, counts, engine=0):
    from vllm.forward_context import set_forward_context

    across = torch.tensor(counts, dtype=torch.int32)
    return set_forward_context(None, config, counts[engine], num_tokens_across_dp=across)


def like_transformers(worker, name, **arguments):
    import transformers

    worker = replace(worker, model=worker.model.with_name(name))
    config = worker.config(OURS, **arguments)
    config.parallel_config.enable_expert_parallel = worker.dp > 1
    engine, counts = worker.rank // worker.tp, [23, 1][: worker.dp]
    tokens = torch.arange(counts[engine]) + 100 * engine
    tensors = load_file(worker.model / WEIGHTS)
    assert any(len(set(row)) < TOPK for row in tensors["layers.0.ffn.gate.tid2eid"][:9].tolist())
    with v4_model(worker, config, tensors) as model, in_a_step(config, counts, engine):
        got = model(tokens.to(worker.device), torch.arange(len(tokens), device=worker.device))
        stored = model.model.layers[0].ffn.experts.routed_experts.parameters()
        size = sum(parameter.nbytes for parameter in stored)
    checkpoint = sum(t.nbytes for name, t in tensors.items() if "layers.0.ffn.experts." in name)
    assert size * worker.dp * worker.tp == checkpoint

    folder = worker.model.with_name(f"{name}-dequantized")
    exact = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32)
    for layer in exact.layers:
        layer.self_attn.register_forward_hook(lambda _, __, out: (0 * out[0], *out[1:]))
    with torch.no_grad():
        wanted = exact(tokens[None]).last_hidden_state[0]
    # Rounding may send a token whose scores nearly tie to another expert.
    errors = (got.cpu() - wanted).norm(dim=1) / wanted.norm(dim=1)
    may_round = name == "base" or (worker.device.type == "cuda" and not arguments)
    assert errors.quantile(0.8) < (0.06 if may_round else 0.012), errors


@pytest.mark.parametrize("name", KINDS)
def test_v4_loads_packed_and_agrees_with_transformers(in_worker, name):
    in_worker(like_transformers, name)


def in_bf16(worker):
    like_transformers(worker, "flash", quantization_config={"moe": {"activation": None}})


def test_v4_agrees_closely_when_asked_for_bf16_activations(in_worker):
    in_worker(in_bf16)


def activations_of_v4(worker, quantization):
    from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory

    config = worker.config(OURS, quantization_config=quantization)
    with worker.building(config):
        try:
            layer = FusedMoEFactory(
                4, 2, 256, 128, prefix="layers.1.experts", quant_config=config.quant_config
            ).routed_experts
        except LoadError as error:
            return str(error).removeprefix("ep-plugin: ").partition(" is not")[0]
    experts = layer.quant_method._experts(layer)
    assert experts.format == "mxfp4" and experts.traits.input_encoding is None
    return "fp8" if experts.down.weight_format.allows_fp8 else "bf16"


@pytest.mark.parametrize(
    ("quantization", "wanted"),
    [
        (None, "fp8"),
        ({"moe": {"activation": None}}, "bf16"),
        ({"moe": {"activation": "mxfp8"}}, "online quantization"),
    ],
)
def test_v4_has_the_activations_that_vllm_gives_it(in_worker, quantization, wanted):
    assert in_worker(activations_of_v4, quantization) == wanted


def test_v4_with_dp_and_tp_and_a_step_of_one_token(tiny_v4, tmp_path):
    with Processes(4, become_worker, tiny_v4("flash"), tmp_path / "store", 2, 2) as workers:
        workers.run(in_bf16)


def in_tp_shards(worker):
    from vllm.model_executor.layers.fused_moe import config as moe_config
    from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory

    matrices = oracle.random_experts(4, 128, 192, "mxfp4")
    checkpoint = [(name.removesuffix("_inv"), t) for name, t in checkpoint_of(matrices)]
    x, weights, ids = oracle.random_batch(6, 128, 4, 2, BF16, device=worker.device)
    total = 0
    for rank in range(2):
        config = worker.config(OURS)
        as_rank = mock.patch.object(moe_config, "get_tensor_model_parallel_rank", return_value=rank)
        with worker.building(config), as_rank:
            runner = FusedMoEFactory(
                4, 2, 128, 192, prefix="layers.1.experts", quant_config=config.quant_config,
                custom_routing_function=route_as_given, tp_size=2,
            )  # fmt: skip
            list(runner.load_weights(checkpoint))
            layer = runner.routed_experts
            layer.quant_method.process_weights_after_loading(layer)
        assert layer.w2_weight.shape == (4, 128, 96 // 2)
        with in_a_step(config, [len(x)]):
            total += runner(x, torch.cat([weights, ids], dim=1)).float()
    oracle.assert_rows_close(total, oracle.moe(x, *matrices, weights, ids), "mxfp4")


def test_mxfp4_shards_add_up(in_worker):
    in_worker(in_tp_shards)


def clamps(worker, scale_type):
    """Every gate and up of expert e is +-48 times a token's value, with the signs of e's bits."""
    tensors = load_file(worker.model / WEIGHTS)
    for expert in range(EXPERTS):
        for name, negative, shape, scale in (
            ("w1", expert & 1, (INNER, HIDDEN), 8 / HIDDEN),
            ("w3", expert & 2, (INNER, HIDDEN), 8 / HIDDEN),
            ("w2", 0, (HIDDEN, INNER), 1 / INNER),
        ):
            prefix, (rows, cols) = f"layers.0.ffn.experts.{expert}.{name}", shape
            byte = 0xFF if negative else 0x77  # two codes of -6, or of 6
            codes = torch.full((rows, cols // 2), byte, dtype=torch.uint8)
            tensors[f"{prefix}.weight"] = codes.view(torch.int8)
            tensors[f"{prefix}.scale"] = torch.full((rows, cols // 32), scale).to(scale_type)
    tensors["layers.0.ffn.shared_experts.w2.weight"].view(torch.uint8).zero_()
    tensors["layers.0.ffn.gate.tid2eid"][:4] = torch.arange(4)[:, None]  # all slots on one expert
    config, value = worker.config(OURS), torch.tensor(50 / 48).to(BF16)
    with v4_model(worker, config, tensors) as model, in_a_step(config, [4]):
        x, tokens = value.expand(4, HIDDEN).contiguous(), torch.arange(4)
        got = model.model.layers[0].ffn(x.to(worker.device), tokens.to(worker.device))

    size = 48 * value.double()
    gate, up = torch.tensor([10, -size, 10, -size]), torch.tensor([10, 10, -10, -10])
    wanted = CONFIG["routed_scaling_factor"] * 6 * gate * gate.sigmoid() * up
    torch.testing.assert_close(got.cpu().double(), wanted[:, None].expand_as(x), rtol=0.02, atol=0)


@pytest.mark.parametrize("scale_type", [torch.float8_e8m0fnu, torch.float32], ids=str)
def test_v4_clamps_gate_above_and_up_on_both_sides(in_worker, scale_type):
    in_worker(clamps, scale_type)


def v4_refusal(worker, name, quantization, tp_size):
    from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory

    config = replace(worker, model=worker.model.with_name(name)).config(OURS)
    config.model_config.hf_config.quantization_config.update(quantization)
    with worker.building(config), pytest.raises(LoadError) as error:
        FusedMoEFactory(
            4, 2, 128, 384, prefix="layers.1.experts", quant_config=config.quant_config,
            tp_size=tp_size,
        )  # fmt: skip
    return type(error.value).__name__, str(error.value)


@pytest.mark.parametrize(
    ("name", "quantization", "tp_size", "message"),
    [
        ("flash", {}, 8, r"MXFP4 blocks of 32 into shards of 48 .* from \[1, 2, 3, 4, 6, 12\]"),
        ("base", {}, 2, r"FP8 blocks of 128 into shards of 192 .* from \[1, 3\]"),
        ("flash", {"moe_quant_algo": "nvfp4"}, 1, "storing experts as NVFP4"),
    ],
)
def test_v4_that_our_kernels_cannot_run(in_worker, name, quantization, tp_size, message):
    kind, text = in_worker(v4_refusal, name, quantization, tp_size)
    assert kind == "ForeignFormat" and '"experts": "engine"' in text
    assert re.search(message, text)


def with_mega_moe(worker, backend):
    from ep_plugin.engines.vllm.worker import state_of

    config, insisting = worker.config({}), worker.config(OURS)
    config.kernel_config.moe_backend = insisting.kernel_config.moe_backend = backend
    refused = pytest.raises(LoadError, match=f"cannot take effect.*--moe-backend {backend}")
    with refused, worker.building(insisting):
        pass
    with worker.building(config), mock.patch("ep_plugin.engines.vllm.worker.logger") as logger:
        assert state_of(config)._warm_up(lambda: "served") == "served"
    assert "serves as without the flag" in logger.warning.call_args.args[0]


@pytest.mark.parametrize("backend", ["deep_gemm_mega_moe", "aiter_mega_moe"])
def test_the_layers_that_v4_builds_past_the_plugin_serve_with_a_warning(in_worker, backend):
    in_worker(with_mega_moe, backend)


def as_gfx942(worker, mode):
    from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
    from vllm.model_executor.layers.quantization.fp8 import Fp8Config
    from vllm.model_executor.model_loader import reload
    from vllm.model_executor.model_loader.reload import direct
    from vllm.model_executor.model_loader.utils import process_weights_after_loading

    first = oracle.random_experts(4, 128, 128, "fp8")
    first[0].data.view(torch.uint8)[:, :, 3] = 0x80
    second = [ExpertMatrix(m.data, m.format, 3 * m.scales) for m in reversed(first)]
    x, weights, ids = oracle.random_batch(6, 128, 4, 2, BF16)
    config = worker.config(OURS)

    def check(matrices, ids_in_checkpoint=ids):
        assert [p.data_ptr() for p in layer.parameters()] == addresses
        assert layer.w13_weight.dtype == layer.w2_weight.dtype == torch.float8_e4m3fnuz
        with in_a_step(config, [len(x)]):
            got = runner(x, torch.cat([weights, ids], dim=1))
        oracle.assert_rows_close(got, oracle.moe(x, *matrices, weights, ids_in_checkpoint), "fp8")

    describe = mock.patch("ep_plugin.engines.stacked.describe", lambda _: Device("", "gfx942"))
    with worker.building(config), describe:
        runner = FusedMoEFactory(
            4, 2, 128, 128, prefix="layers.1.experts", custom_routing_function=route_as_given,
            quant_config=Fp8Config(weight_block_size=[128, 128]),
        )  # fmt: skip
        model, layer = torch.nn.Sequential(runner), runner.routed_experts
        addresses = [p.data_ptr() for p in layer.parameters()]
        reload.record_metadata_for_reloading(model)
        list(runner.load_weights(checkpoint_of(first)))
        direct.record_checkpoint_layout(model)
        for _ in range(2):  # the second must find nothing to convert
            process_weights_after_loading(model, config.model_config, worker.device)
        check(first)

        for rows in layer.get_expert_weights():  # as EPLB moves them
            rows.data.view(torch.uint8).copy_(rows.data.view(torch.uint8).flip(0))
        check(first, 3 - ids)

        if mode == "direct":
            direct.begin_direct_reload(model)
            list(runner.load_weights(checkpoint_of(second)))
            direct.finish_direct_reload(model, config.model_config, worker.device)
        else:
            reload.initialize_layerwise_reload(model)
            list(runner.load_weights(checkpoint_of(second)))
            reload.finalize_layerwise_reload(model, config.model_config)
        check(second)


@on_cpu
@pytest.mark.parametrize("mode", ["layerwise", "direct"])
def test_fp8_becomes_fnuz_in_place_and_again_on_a_reload(in_worker, mode):
    in_worker(as_gfx942, mode)


def aiter_baseline(worker, format, arch, installed):
    """Its error on a middle rank's experts, or why it is absent."""
    from support import aiter_stand_in

    from ep_plugin.engines.vllm.baselines import open_baselines
    from ep_plugin.tools.bench.experts.batches import draw
    from ep_plugin.tools.bench.experts.exact import Exact
    from ep_plugin.tools.bench.experts.weights import Share
    from ep_plugin.tools.workloads.models import Model
    from ep_plugin.tools.workloads.workload import Workload

    share = Share(Model("small", 256, 8, 2, 128), format, 3, 1)
    (made,) = share.make(0, worker.device, for_baselines=True)
    batch = draw(Workload(share.model), 1, 16, 0, worker.device)
    exact = Exact(share, made.experts, [batch])
    made.experts.gate.device_info = Device("", arch)
    with open_baselines(worker.device, 2, 16) as find_baselines, ExitStack() as stack:
        if installed:
            stack.enter_context(aiter_stand_in.installed())
        kernel = find_baselines(made.experts, made.stored, made.scales).get("AiterExperts")
        return (
            exact.check("it", lambda b: kernel(b.x, b.weights, b.ids))
            if callable(kernel)
            else kernel
        )


@on_cpu
@pytest.mark.parametrize("format", ["bf16", "fp8", "mxfp4"])
def test_aiter_is_a_baseline_where_it_is_installed(in_worker, format):
    assert 0 < in_worker(aiter_baseline, format, "gfx950", True) < 0.003


def reported_kernels(worker):
    """That `ep-plugin report` times, when AITER has passed its rehearsal and when it has not."""
    from support import aiter_stand_in

    from ep_plugin.errors import InputError
    from ep_plugin.tools.report import experts
    from ep_plugin.tools.report.work import Context
    from ep_plugin.tools.workloads.models import Model

    point = experts.Point(Model("small", 256, 8, 2, 128), "bf16", ranks=2, tokens=(16,))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(experts, "ON_A_CPU", (point,))
        patch.setattr(Device, "is_amd", True)
        (rehearse,) = experts.rehearsals(Context(None, frozenset()), "aiter").values()
        with pytest.raises(InputError, match="needs the aiter package"):
            rehearse()
        with aiter_stand_in.installed():
            assert rehearse().status == "passed"
            found = []
            for steps in (("experts", "aiter"), ("experts",)):
                passed = frozenset((step, str(point)) for step in steps)
                (time,) = experts.timings(Context(None, passed)).values()
                found.append([timing.kernel for timing in time().timings])
    return found


@on_cpu
def test_the_report_times_aiter_only_after_its_rehearsal(in_worker):
    assert in_worker(reported_kernels) == [["ep-plugin", "AiterExperts"], ["ep-plugin"]]


@on_cpu
def test_aiter_is_missed_only_on_rocm(in_worker):
    assert "needs the aiter package" in in_worker(aiter_baseline, "bf16", "gfx942", False)
    assert "needs gfx950" in in_worker(aiter_baseline, "mxfp4", "gfx942", True)
    assert in_worker(aiter_baseline, "bf16", "sm_90", False) is None

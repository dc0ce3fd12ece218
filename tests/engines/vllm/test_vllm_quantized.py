"""Quantizers' checkpoints on the plugin's experts, through vLLM's loader, against float64."""

import os
from dataclasses import replace
from functools import cache
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from support import oracle, quantized
from support.in_vllm import become_worker, route_as_given, without_trials
from support.processes import Processes, shared_process
from support.quantized import KINDS, ROLES

from ep_plugin import ExpertMatrix
from ep_plugin.errors import LoadError
from ep_plugin.ops.device import Device
from integration.demo.tiny_model import WEIGHTS, write_v3

pytestmark = [pytest.mark.vllm, pytest.mark.slow]
EXPERTS, TOPK, HIDDEN, INNER = 4, 2, 256, 512
BF16, OURS, PREFIX = torch.bfloat16, {"experts": "plugin"}, "model.layers.1.mlp.experts"
MOE = "vllm.model_executor.layers.fused_moe"


@pytest.fixture(scope="module")
def in_worker(tmp_path_factory):
    model = tmp_path_factory.mktemp("model")
    write_v3(
        model, hidden_size=HIDDEN, intermediate_size=128, num_hidden_layers=2, n_group=1,
        topk_group=1, n_routed_experts=EXPERTS, num_experts_per_tok=TOPK,
        num_attention_heads=2, num_key_value_heads=2,
    )  # fmt: skip

    def start():
        return Processes(1, become_worker, model, tmp_path_factory.mktemp("worker") / "store")

    with shared_process(start) as run:
        yield run


@cache
def random_layer(kind, version=0):
    return quantized.random_layer(kind, EXPERTS, HIDDEN, INNER, version)


def build(quant_config, prefix=PREFIX, **arguments):
    from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory

    return FusedMoEFactory(
        EXPERTS, TOPK, HIDDEN, INNER, prefix=prefix, quant_config=quant_config,
        custom_routing_function=route_as_given, **arguments,
    )  # fmt: skip


def result(config, layer, x, weights, ids):
    from vllm.forward_context import set_forward_context

    with set_forward_context(None, config, len(x)):
        return layer.forward_modular(x, weights, ids).float()


def assert_close(got, matrices, batch, kind):
    tolerance = "fp8" if "fp8" in kind else BF16
    oracle.assert_rows_close(got, oracle.moe(batch[0], *matrices, *batch[1:]), tolerance)


def assert_same_weights(layer, matrices):
    """FP8 activations would hide a scale that is slightly wrong. compressed-tensors unpacks NVFP4
    to BF16."""
    experts = layer.quant_method._experts(layer)
    for own, exact in zip((experts.gate, experts.up, experts.down), matrices, strict=True):
        got = torch.stack([own.dequantize(expert) for expert in range(own.num_experts)])
        rtol = 2**-7 if own.format == "nvfp4" else 1e-6
        torch.testing.assert_close(got.cpu(), exact.data, rtol=rtol, atol=0)


def through_its_life(worker, kind, mode, arch=None):
    from vllm.model_executor.model_loader import reload
    from vllm.model_executor.model_loader.reload import direct
    from vllm.model_executor.model_loader.utils import process_weights_after_loading

    (checkpoint, first), (update, second) = random_layer(kind), random_layer(kind, 1)
    config, device = worker.config(OURS), worker.device
    batches = [oracle.random_batch(n, HIDDEN, EXPERTS, TOPK, BF16, device=device) for n in (3, 40)]

    def check(matrices):
        assert [p.data_ptr() for p in layer.parameters()] == addresses
        assert_same_weights(layer, matrices)
        for batch in batches:
            assert_close(result(config, layer, *batch), matrices, batch, kind)

    describe = mock.patch(
        "ep_plugin.engines.vllm.converted.describe", lambda _: Device("", arch or "cpu")
    )
    with worker.building(config), describe:
        runner = build(KINDS[kind].quant_config())
        model, layer = torch.nn.Sequential(runner), runner.routed_experts
        reload.record_metadata_for_reloading(model)
        list(runner.load_weights(checkpoint))
        with mock.patch.dict(os.environ, VLLM_RELOAD_MODE=mode):
            process_weights_after_loading(model, config.model_config, device)
    addresses, experts = (
        [p.data_ptr() for p in layer.parameters()],
        layer.quant_method._experts(layer),
    )
    assert experts.format == KINDS[kind].format
    assert (experts.down.data.dtype == torch.float8_e4m3fnuz) == bool(arch)
    check(first)

    moved = [rows.data.view(torch.uint8) for rows in layer.get_expert_weights()]
    assert len(moved) == 4
    for rows in moved:  # as EPLB moves them
        rows.copy_(rows.flip(0))
    check([ExpertMatrix(matrix.data.flip(0)) for matrix in first])

    with worker.building(config), describe:
        if mode == "direct":
            direct.begin_direct_reload(model)
            list(runner.load_weights(update))
            direct.finish_direct_reload(model, config.model_config, device)
        else:
            reload.initialize_layerwise_reload(model)
            list(runner.load_weights(update))
            reload.finalize_layerwise_reload(model, config.model_config)
    check(second)


# One of each way in which a conversion changes the sizes of the parameters.
LAYERWISE = ("w4a16-asym", "awq", "gptq", "nvfp4", "modelopt-nvfp4", "quark-fp8-tensor")


@pytest.mark.parametrize(
    ("kind", "mode"),
    [(kind, "direct") for kind in KINDS] + [(kind, "layerwise") for kind in LAYERWISE],
)
def test_a_layer_is_right_when_loaded_moved_and_reloaded(in_worker, kind, mode):
    in_worker(through_its_life, kind, mode)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the CPU stands for an AMD GPU")
@pytest.mark.parametrize(("kind", "mode"), [("fp8-channel", "direct"), ("fp8-static", "layerwise")])
def test_fp8_becomes_fnuz_for_gfx942(in_worker, kind, mode):
    in_worker(through_its_life, kind, mode, "gfx942")


def offloaded(worker, kind):
    """The parameters that vLLM will offload again, and those that have left their memory."""
    with worker.building(worker.config(OURS)):
        layer = build(KINDS[kind].quant_config()).routed_experts
        list(layer.load_weights(random_layer(kind)[0]))
        before = {name: p.data for name, p in layer.named_parameters()}
        for parameter in layer.parameters():
            parameter._vllm_is_uva_offloaded = True
        layer.quant_method.process_weights_after_loading(layer)
    now = dict(layer.named_parameters())
    unmarked = {name for name, p in now.items() if not hasattr(p, "_vllm_is_uva_offloaded")}
    return unmarked, {name for name, p in now.items() if p.data_ptr() != before[name].data_ptr()}


@pytest.mark.parametrize(("kind", "count"), [("w4a16", 0), ("awq", 2), ("nvfp4", 2)])
def test_scales_that_outgrow_their_offloaded_memory_are_offloaded_again(in_worker, kind, count):
    unmarked, moved = in_worker(offloaded, kind)
    assert unmarked == moved and len(moved) == count


def variants_checked(worker):
    from ep_plugin.runtime.runtime import Runtime

    config, counts = worker.config(OURS), []
    with worker.building(config), mock.patch.object(Runtime, "_prove", return_value=()) as prove:
        for index, kind in enumerate(("w4a16", "gptq", "awq", "w4a16-asym")):
            quant_config, prefix = KINDS[kind].quant_config(), PREFIX.replace("1", str(index))
            layer = build(quant_config, prefix).routed_experts
            layer.quant_method.process_weights_after_loading(layer)
            counts.append(prove.call_count)
    return counts


def test_each_variant_of_int4_in_a_model_is_checked_once(in_worker):
    assert in_worker(variants_checked) == [1, 2, 3, 3]


def in_shares(worker, kind, expert_parallel):
    checkpoint, matrices = random_layer(kind)
    batch, total = oracle.random_batch(9, HIDDEN, EXPERTS, TOPK, BF16, device=worker.device), 0
    for rank in range(2):
        config = worker.config(OURS)
        config.parallel_config.enable_expert_parallel = expert_parallel
        as_rank = mock.patch(f"{MOE}.config.get_tensor_model_parallel_rank", return_value=rank)
        with worker.building(config), as_rank:
            runner = build(KINDS[kind].quant_config(), tp_size=2)
            list(runner.load_weights(checkpoint))
            layer = runner.routed_experts
            layer.quant_method.process_weights_after_loading(layer)
        shape = [EXPERTS // 2, INNER, HIDDEN] if expert_parallel else [EXPERTS, INNER // 2, HIDDEN]
        assert layer.quant_method._experts(layer).gate.shape == shape
        total += result(config, layer, *batch)
    assert_close(total, matrices, batch, kind)


@pytest.mark.parametrize("expert_parallel", [False, True], ids=["tp", "ep"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_shares_of_two_ranks_add_up(in_worker, kind, expert_parallel):
    in_worker(in_shares, kind, expert_parallel)


def awq_where_marlin_cannot_run(worker):
    """As on ROCm, where vLLM turns to a method whose loader ignores the expert map."""
    from vllm.platforms.interface import DeviceCapability

    folder = "vllm.model_executor.layers.quantization"
    capability = f"{folder}.moe_wna16.current_platform.get_device_capability"
    with (
        mock.patch(f"{folder}.auto_awq.check_moe_marlin_supports_layer", return_value=False),
        mock.patch(capability, return_value=DeviceCapability(9, 4)),
    ):
        in_shares(worker, "awq", True)


def test_awq_loads_where_marlin_cannot_run(in_worker):
    in_worker(awq_where_marlin_cannot_run)


def from_files(worker, kind, folder, load_format):
    from vllm.model_executor.model_loader import get_model

    from ep_plugin.engines.vllm.reloads import ReloadGuard

    if not folder.exists():
        quantized.write_model(kind, worker.model, folder, folder / "exact")
    config = replace(worker, model=folder).config(OURS, load_format=load_format)
    with worker.building(config), mock.patch("torch.accelerator.empty_cache"):  # none on a CPU
        layer = get_model(vllm_config=config).model.layers[1].mlp.experts.routed_experts
    assert layer.quant_method._experts(layer).format == KINDS[kind].format
    if load_format != "dummy":
        exact, count = load_file(folder / "exact" / WEIGHTS), layer.global_num_experts
        names = ([f"{PREFIX}.{e}.{role}_proj.weight" for e in range(count)] for role in ROLES)
        assert_same_weights(
            layer, [ExpertMatrix(torch.stack([exact[n] for n in own])) for own in names]
        )
    server = mock.Mock(vllm_config=config, **{"save_sharded_state.return_value": "saved"})
    ReloadGuard(server)
    try:
        return server.save_sharded_state("nowhere")
    except LoadError as error:
        return str(error)


@pytest.mark.parametrize("kind", ["w4a16", "awq", "gptq", "nvfp4", "modelopt-nvfp4", "quark-mxfp4"])
def test_a_model_loads_from_its_files(in_worker, tmp_path, kind):
    for load_format in ("auto", "dummy"):
        saved = in_worker(from_files, kind, tmp_path / kind, load_format)
    assert (
        "saved" if kind == "quark-mxfp4" else "saving experts that the plugin has conv"
    ) in saved


def chosen(
    worker,
    kind,
    changes,
    experts="auto",
    arch="sm_90",
    variables=(),
    load="auto",
    exports=False,
    **arguments,
):
    """The reason for vLLM's experts, or our format, or the refusal."""
    fields = KINDS[kind].config
    if "config_groups" in fields and "ignore" not in changes:
        scheme = fields["config_groups"]["group_0"]
        changes = {"config_groups": {"group_0": scheme | {"weights": scheme["weights"] | changes}}}

    def theirs(self, prefix, quant_config, moe_config):
        raise LoadError(self.why_kept)

    config = worker.config({"experts": experts})
    config.load_config.load_format = load
    if exports:
        config.model_share_config = mock.Mock(export=True)
    with (
        worker.building(config),
        mock.patch("ep_plugin.engines.vllm.formats.describe", lambda _: Device("", arch)),
        mock.patch(f"{MOE}.routed_experts.RoutedExperts._get_quant_method", theirs),
        mock.patch.dict(os.environ, variables),
        without_trials(),
    ):
        try:
            quant_config = KINDS[kind]._replace(config=fields | changes).quant_config()
            return build(quant_config, **arguments).routed_experts.quant_method._format
        except LoadError as error:
            return error.args[0]


def chosen_with(worker, kind, changes, circumstances):
    return chosen(worker, kind, changes, **circumstances)


STRICT = {"variables": {"VLLM_STRICT_QUANT_SCHEME": "1"}}


@pytest.mark.parametrize(
    ("kind", "changes", "circumstances", "outcome"),
    [
        ("quark-mxfp4", {}, {}, "mxfp4"),
        ("w4a16", {}, {}, "int4"),
        ("nvfp4", {}, {}, "nvfp4"),
        ("fp8-channel", {}, {}, "fp8_channel"),
        ("quark-fp8-channel", {}, {}, "fp8_channel"),
        ("fp8-tensor", {}, {}, "trial: the plugin's fp8_tensor has not been measured to be faster"),
        ("awq", {}, {}, "trial: the plugin's int4_g128_zp has not been measured to be faster"),
        ("gptq", {"group_size": 32}, {}, "a GPTQ file may have expert biases"),
        ("gptq", {"group_size": 32}, {"experts": "plugin"}, "int4"),
        ("fp8-channel", {}, {"load": "ipc_cache"}, "--load-format ipc_cache"),
        ("nvfp4", {}, {"load": "model_share"}, "--load-format model_share"),
        ("nvfp4", {}, {"exports": True}, "--model-share-config"),
        ("w4a16", {}, {"arch": "cpu"}, "the plugin's int4 has not been measured to be faster"),
        ("nvfp4", {}, {"arch": "sm_100"}, "trial: the plugin's are not measured on Blackwell"),
        ("nvfp4", {}, {"arch": "sm_100", "experts": "plugin"}, "nvfp4"),
        ("w4a16", {"ignore": ["re:.*experts.*"]}, {}, "dense"),
        ("w4a16", {"num_bits": 8}, {}, "INT8 is not supported by the plugin's experts"),
        ("w4a16", {"group_size": 16}, {}, "INT4 with a group_size of 16 is not"),
        ("w4a16", {"strategy": "channel", "group_size": None}, {}, "this kind of quantization"),
        ("gptq", {"dynamic": {r"+:.*\.1\..*": {"bits": 8}}}, {}, "INT8 is not"),
        ("gptq", {"dynamic": {r"-:.*\.1\..*": {}}}, {}, "dense"),
        ("gptq", {"bits": 8}, {"experts": "plugin"}, "INT8 is not supported"),
        ("awq", {"zero_point": False}, {}, "AWQ without zero points is not"),
        ("w4a16-asym", {}, {"tp_size": 8}, "cutting INT4 blocks of 128 into shards of 64"),
        ("fp8-channel", {}, {"arch": "sm_80", "experts": "plugin"}, "FP8 needs sm_89 or later"),
        ("modelopt-nvfp4", {}, STRICT, "VLLM_STRICT_QUANT_SCHEME with this checkpoint's"),
        ("modelopt-nvfp4", {"quant_algo": "W4A16_NVFP4"}, STRICT, "nvfp4"),
    ],
)  # fmt: skip
def test_whose_experts_run_a_checkpoint(in_worker, kind, changes, circumstances, outcome):
    assert in_worker(chosen_with, kind, changes, circumstances).startswith(outcome)


def with_a_bias(worker):
    checkpoint = dict(random_layer("gptq")[0]) | {"2.up_proj.bias": torch.ones(INNER)}
    with worker.building(worker.config(OURS)):
        layer = build(KINDS["gptq"].quant_config()).routed_experts
        list(layer.load_weights(checkpoint.items()))
        with pytest.raises(LoadError, match=r'has expert biases.* Set "experts": "engine"'):
            layer.quant_method.process_weights_after_loading(layer)


def test_a_bias_that_only_the_checkpoint_knows_of_stops_the_load(in_worker):
    in_worker(with_a_bias)

"""What stops a load, and what the flag leaves alone, as real vLLM builds a real model."""

import os
import re
from functools import reduce
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from support.in_vllm import balance, become_worker, without_trials
from support.processes import Processes

from ep_plugin.engines.vllm import versions
from ep_plugin.errors import LoadError
from ep_plugin.ops.device import Device

pytestmark = pytest.mark.vllm
ROUTED = "vllm.model_executor.layers.fused_moe.routed_experts.RoutedExperts"


def methods(model):
    """The module of each MoE layer's method."""
    layers = [m for m in model.modules() if type(m).__name__ == "RoutedExperts"]
    return [type(layer.quant_method).__module__.split(".")[0] for layer in layers]


def refusal(worker, config):
    with pytest.raises(LoadError) as error:
        worker.build_model(config)
    return str(error.value)


def off_on_off(worker):
    from vllm.model_executor.custom_op import op_registry_oot

    for off in (None, False, {"enabled": False}):
        assert methods(worker.build_model(worker.config(off))) == ["vllm"] * 2
        assert "RoutedExperts" not in op_registry_oot
    assert methods(worker.build_model(worker.config(True))) == ["ep_plugin"] * 2
    assert methods(worker.build_model(worker.config(None))) == ["vllm"] * 2
    on, off, again = (worker.config(flag).compile_factors() for flag in ({}, None, {}))
    assert on == again != off  # the key of vLLM's compile cache


def test_only_the_flag_makes_the_plugin_touch_vllm(tiny, tmp_path):
    with Processes(1, become_worker, tiny("v3"), tmp_path / "store") as worker:
        worker.run(off_on_off)


def started_with(worker, flag, settings):
    """The start-up line of a model whose weights are left as they were allocated."""
    from vllm.model_executor.model_loader.utils import process_weights_after_loading

    config = worker.config(flag)
    for path, value in settings.items():
        *parents, name = path.split(".")
        setattr(reduce(getattr, parents, config), name, value)
    with mock.patch("ep_plugin.runtime.runtime.logger") as logger:
        try:
            model = worker.build_model(config)
        except LoadError as error:
            return str(error)
        assert methods(model) == ["vllm"] * 2
        with worker.building(config):
            process_weights_after_loading(model, config.model_config, worker.device)
    ((_, line, _),) = (call.args for call in logger.info.call_args_list)
    return line


@pytest.mark.parametrize(
    ("path", "reason"),
    [
        ("parallel_config.enable_dbo", "dual-batch overlap"),
        ("parallel_config.enable_elastic_ep", "elastic EP"),
        ("parallel_config.enable_fault_tolerance", "fault tolerance"),
        ("kernel_config.monokernel", "--monokernel"),
    ],
)
def test_a_setting_keeps_the_layers_on_vllms_path_unless_an_option_insists(in_worker, path, reason):
    line = in_worker(started_with, {}, {path: True})
    assert line.startswith("transport=local (nothing is dispatched) experts=engine (")
    assert line.endswith(f"16 of 16 on each rank; {reason}) path=vLLM")
    assert in_worker(started_with, {"experts": "plugin"}, {path: True}) == (
        'ep-plugin: "experts": "plugin" cannot take effect, as the MoE layers stay on vLLM\'s own '
        f"path ({reason}). Leave that out of the plugin's options."
    )


def decided(worker, flag, nvidia_hosts, backend, parallel):
    from ep_plugin.engines.vllm import parts
    from ep_plugin.runtime.flag import read_options

    config = worker.config(flag)
    config.kernel_config.moe_backend = backend
    for name, value in parallel.items():
        setattr(config.parallel_config, name, value)
    options = read_options(config.additional_config)
    return parts.why_model_is_kept(config, options) or parts.why_vllm_gathers(
        config, options, nvidia_hosts
    )


WIDE = {"data_parallel_size": 16, "enable_expert_parallel": True}
DEEPEP, ONE_SIDED = (
    {"all2all_backend": name} for name in ("deepep_low_latency", "flashinfer_nvlink_one_sided")
)


@pytest.mark.parametrize(
    ("flag", "nvidia_hosts", "backend", "parallel", "reason"),
    [
        ({}, 1, "auto", WIDE, None),
        ({}, 2, "auto", WIDE, "the plugin has no faster transport between NVIDIA hosts"),
        ({"transport": "collective"}, 2, "auto", WIDE, None),
        ({}, 1, "auto", {"data_parallel_size": 8}, "without EP every rank needs every token"),
        ({}, 2, "auto", WIDE | DEEPEP, "--all2all-backend deepep_low_latency"),
        ({}, 1, "auto", DEEPEP, None),  # which vLLM does not use without DP
        ({}, 1, "auto", WIDE | ONE_SIDED, "--all2all-backend flashinfer_nvlink_one_sided"),
        ({"transport": "peer"}, 1, "auto", WIDE | ONE_SIDED, None),
        (
            {},
            1,
            "auto",
            {"eplb_config": SimpleNamespace(initial_placement="a.json")},
            "EPLB's initial_placement",
        ),
        ({"experts": "plugin"}, 2, "auto", WIDE | ONE_SIDED, None),
        ({"geometry": {"combine": {"blocks": 8}}}, 2, "auto", WIDE, None),
        ({}, 1, "batched_triton", {}, "--moe-backend batched_triton"),
        ({}, 1, "deep_gemm_mega_moe", {}, "--moe-backend deep_gemm_mega_moe"),
        ({}, 1, "auto", {"prefill_context_parallel_size": 2}, "prefill context parallelism"),
    ],
)
def test_when_the_transport_stays_vllms(in_worker, flag, nvidia_hosts, backend, parallel, reason):
    assert in_worker(decided, flag, nvidia_hosts, backend, parallel) == reason


def with_layer(worker, arguments, quantization, arch):
    from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
    from vllm.model_executor.layers.quantization.fp8 import Fp8Config

    quant_config = None if quantization is None else Fp8Config(**quantization)
    describe = mock.patch("ep_plugin.engines.vllm.formats.describe", lambda _: Device("", arch))
    with worker.building(worker.config({"experts": "plugin"})), describe:
        try:
            layer = FusedMoEFactory(
                4, 2, 128, 1408, prefix="layers.1.experts", quant_config=quant_config, **arguments
            )
        except LoadError as error:
            return str(error)
    return str(layer.routed_experts.w2_weight.dtype)


BLOCKS = {"weight_block_size": [128, 128]}


@pytest.mark.parametrize(
    ("arguments", "quantization", "arch", "outcome"),
    [
        ({"activation": "gelu"}, None, "sm_90", "activation gelu with the plugin's experts is not"),
        ({"has_bias": True}, None, "sm_90", "an expert bias with the plugin's experts is not"),
        ({"apply_router_weight_on_input": True}, None, "sm_90", "a router weight on the input"),
        ({}, {"weight_block_size": [64, 64]}, "sm_90", "FP8 with weight_block_size [64, 64] is"),
        ({"tp_size": 2}, BLOCKS, "sm_90", "--enable-expert-parallel, or choose -tp from [1, 11]"),
        ({}, BLOCKS, "sm_80", "FP8 needs sm_89 or later"),
        ({}, BLOCKS, "gfx950", "float8_e4m3fn"),
        ({}, BLOCKS | {"ignored_layers": ["layers.1.experts"]}, "sm_80", "bfloat16"),
    ],
)
def test_layers_and_formats_of_the_plugins_experts(
    in_worker, arguments, quantization, arch, outcome
):
    assert outcome in in_worker(with_layer, arguments, quantization, arch)


def chosen(worker, experts, circumstance):
    """The reason for vLLM's experts, or "ours", or the refusal."""
    from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
    from vllm.model_executor.layers.quantization.fp8 import Fp8Config

    config = worker.config({"experts": experts})
    arguments = {
        "small-blocks": {"quant_config": Fp8Config(weight_block_size=[64, 64])},
        "gelu": {"activation": "gelu"},
        "fused": {"n_shared_experts": 1, "fuse_shared_experts": True},
        "gguf": {"quant_config": mock.Mock(get_name=lambda: "ep_plugin_gguf")},
    }.get(circumstance, {})
    if circumstance == "backend":
        config.kernel_config.moe_backend = "triton"
    if circumstance == "invariant-eplb":
        balance(config, redundant=0)
    moe = "vllm.model_executor.layers.fused_moe"
    arch = {"b200": "sm_100", "a100": "sm_80", "rocm": "gfx942"}.get(circumstance, "sm_90")
    inner = 704 if circumstance == "narrow" else 128  # as V2-Lite has on two TP ranks
    with (
        without_trials(),
        mock.patch("ep_plugin.engines.vllm.formats.describe", lambda _: Device("", arch)),
        mock.patch.dict(os.environ, VLLM_BATCH_INVARIANT=str(int("invariant" in circumstance))),
        mock.patch(f"{moe}.expert_map_manager.init_aiter_topK_meta_data"),  # which needs a GPU
        mock.patch(f"{ROUTED}._get_quant_method", autospec=True) as theirs,
    ):
        theirs.side_effect = lambda layer, *_: _raise(LoadError(layer.why_kept))
        try:
            with worker.building(config):
                FusedMoEFactory(4, 2, 256, inner, prefix="layers.1.experts", **arguments)
        except LoadError as error:
            return error.args[0]
    return "ours"


def _raise(error):
    raise error


@pytest.mark.parametrize(
    ("experts", "circumstance", "outcome"),
    [
        ("auto", "", "ours"),
        ("engine", "", "requested"),
        ("auto", "small-blocks", "FP8 with weight_block_size .* is not .* plugin's experts"),
        ("auto", "gelu", "the plugin's lack activation gelu"),
        ("auto", "rocm", "trial: the plugin's are not measured on ROCm"),
        ("plugin", "rocm", "ours"),
        ("auto", "b200", "trial: the plugin's are not measured on Blackwell"),
        ("plugin", "b200", "ours"),
        ("auto", "a100", "trial: the plugin's are not measured on sm_80"),
        ("auto", "narrow", "trial: the Hopper kernel does not take this layer, as it needs mul.*"),
        ("plugin", "narrow", "ours"),
        ("auto", "backend", "--moe-backend triton"),
        ("plugin", "backend", "--moe-backend triton with the plugin's experts is not supported.*"),
        ("auto", "invariant", "VLLM_BATCH_INVARIANT"),
        ("plugin", "invariant", "VLLM_BATCH_INVARIANT with the plugin's experts, which choose.*"),
        ("auto", "invariant-eplb", "VLLM_BATCH_INVARIANT with EPLB"),
        ("engine", "gguf", '"experts": "engine" with a GGUF is not supported.*'),
        ("engine", "fused", "shared experts fused into the routed ones"),
    ],
)
def test_whose_experts_run_and_why(in_worker, experts, circumstance, outcome):
    assert re.fullmatch(outcome, in_worker(chosen, experts, circumstance))


def workspace_for_r1(worker):
    """By the sizes that vLLM's own Triton and Marlin experts ask for."""
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import MarlinExperts
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts

    from ep_plugin.experts import engine

    rows = engine.row_counts(16, 8192, engine.rows_within_scratch(7168, 2048, 8, 2))[0]
    for kind, inner in ((TritonExperts, 4096), (MarlinExperts, 2048)):
        kernels = SimpleNamespace(adjust_N_for_activation=kind.adjust_N_for_activation)
        arguments = (rows, inner, 7168, 8, 256, 16, None, MoEActivation.SILU)
        shapes = kind.workspace_shapes(kernels, *arguments)
        assert 1e9 < 2 * sum(torch.Size(shape).numel() for shape in shapes) < 1.5e9


def test_vllms_workspace_for_r1_on_16_ranks_is_bounded(in_worker):
    in_worker(workspace_for_r1)


def eplb_with_offloading(worker):
    for offloader, setting in (("uva", "cpu_offload_gb"), ("prefetch", "offload_group_size")):
        config = balance(worker.config({}), redundant=0)
        setattr(getattr(config.offload_config, offloader), setting, 1)
        assert "EPLB with offloaded weights is not supported" in refusal(worker, config)


def eplb_with_some_layers_in_fp8(worker):
    from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
    from vllm.model_executor.layers.quantization.fp8 import Fp8Config

    def build(unquantized):
        """Layers 1 and 2 are the target's, and layer 3 is a draft's."""
        quant_config = Fp8Config(**BLOCKS, ignored_layers=[f"layers.{unquantized}.experts"])
        with worker.building(balance(worker.config({}), redundant=0)):
            layers = [
                FusedMoEFactory(
                    4, 2, 128, 128, prefix=f"layers.{index}.experts", quant_config=quant_config
                )
                for index in (1, 2, 3)
            ]
        return [layer.routed_experts.w2_weight.itemsize for layer in layers]

    assert build(unquantized=3) == [1, 1, 2]
    for unquantized in (1, 2):
        with pytest.raises(LoadError, match=r"only one of layers.1.experts and layers.2.experts"):
            build(unquantized)


@pytest.mark.parametrize("case", [eplb_with_offloading, eplb_with_some_layers_in_fp8])
def test_weights_that_eplb_would_damage_are_refused(in_worker, case):
    in_worker(case)


def untested_version(worker):
    with mock.patch("vllm.__version__", "0.99.0"):
        assert methods(worker.build_model(worker.config({}))) == ["ep_plugin"] * 2
    with mock.patch("vllm.__version__", "0.34.0"):
        assert "vLLM 0.34.0 is untested" in refusal(worker, worker.config({}))
        allowed = worker.config({"allow_untested": True})
        assert methods(worker.build_model(allowed)) == ["ep_plugin"] * 2
        assert methods(worker.build_model(worker.config(None))) == ["vllm"] * 2


def changed_interface(worker):
    from pkgutil import resolve_name

    original = resolve_name(ROUTED)._get_quant_method

    def changed(self, name, quant_config, moe_config):
        return original(self, name, quant_config, moe_config)

    with mock.patch(f"{ROUTED}._get_quant_method", changed):
        message = refusal(worker, worker.config({"allow_untested": True}))
        assert "has changed the interface" in message
        assert "_get_quant_method now takes (self, name," in message
        assert methods(worker.build_model(worker.config(None))) == ["vllm"] * 2


def no_moe_layer(worker):
    config = worker.config({})
    with mock.patch.object(type(config.model_config), "get_num_experts", return_value=0):
        assert "this model has no MoE layer" in refusal(worker, config)


def eager_sequence_parallelism(worker):
    from ep_plugin.engines.vllm import support

    config = worker.config({})
    parallel = config.parallel_config
    parallel.data_parallel_size = parallel.tensor_parallel_size = 2
    parallel.enable_expert_parallel = True
    with mock.patch.object(versions, "guesses_sequence_parallelism", return_value=True):
        assert "gets a step of one token wrong" in refusal(worker, config)
    with mock.patch.object(versions, "guesses_sequence_parallelism", return_value=False):
        support.check_engine(config)


def three_stages_without_async_scheduling(worker):
    config = worker.config({}, async_scheduling=False)
    config.parallel_config.pipeline_parallel_size = 3
    assert "no async scheduling, vLLM gives wrong tokens" in refusal(worker, config)


def another_plugin(worker):
    from vllm.model_executor.custom_op import op_registry_oot

    with mock.patch.dict(op_registry_oot, RoutedExperts=torch.nn.Identity):
        assert "has replaced vLLM's RoutedExperts already" in refusal(worker, worker.config({}))


def gpu_without_the_extension(worker):
    from ep_plugin.engines.vllm import support

    config = worker.config({})
    config.device_config.device_type = "cuda"
    with (
        mock.patch("ep_plugin.ops.extension._module", None),
        mock.patch.dict("sys.modules", {"ep_plugin._C": None}),
        pytest.raises(LoadError, match="a GPU needs the extension"),
    ):
        support.check_engine(config)


@pytest.mark.parametrize(
    "case",
    [
        untested_version,
        changed_interface,
        no_moe_layer,
        eager_sequence_parallelism,
        three_stages_without_async_scheduling,
        another_plugin,
        gpu_without_the_extension,
    ],
)
def test_a_flag_that_cannot_take_effect_stops_the_load(in_worker, case):
    in_worker(case)

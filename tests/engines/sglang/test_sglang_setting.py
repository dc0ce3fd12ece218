"""The variable as users type it, and which parts of a recipe are the plugin's. No SGLang runs."""

from types import SimpleNamespace

import pytest

from ep_plugin.engines.sglang import division, register
from ep_plugin.engines.sglang.division import Division, divide
from ep_plugin.engines.sglang.setting import read_setting
from ep_plugin.options import Options


@pytest.mark.parametrize("text", ["1", "true", "True", " on ", "yes", "{}", "'{}'", '"1"'])
def test_these_switch_it_on(text):
    assert read_setting("EP_PLUGIN", text) == Options()


@pytest.mark.parametrize("text", ["", " ", "''", "0", "false", "OFF", "no", '{"enabled": false}'])
def test_these_leave_it_off(text, monkeypatch):
    assert read_setting("EP_PLUGIN", text) is None
    monkeypatch.setenv("EP_PLUGIN", text)
    assert register() is None  # which would fail here if it imported SGLang


@pytest.mark.parametrize(
    "text", ['{"timeout_s": 60}', """'{"timeout_s": 60}'""", '{"ep_plugin": {"timeout_s": 60}}']
)
def test_options_are_read_also_inside_quotes_and_in_vllms_form(text):
    assert read_setting("EP_PLUGIN", text) == Options(timeout_s=60)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{timeout_s:60}", "EP_PLUGIN={timeout_s:60} is not JSON .* inside single quotes"),
        ("enabled", "EP_PLUGIN=enabled is not JSON .* Write EP_PLUGIN=1"),
        ("2", "EP_PLUGIN=2 is not an object of options"),
        ("null", "EP_PLUGIN=null is not an object of options"),
        ('{"timeout": 60}', 'ep_plugin has no key "timeout"'),
        ('{"experts": "ours"}', 'ep_plugin.experts = "ours" is not valid'),
    ],
)
def test_a_bad_setting_raises_what_sglangs_loader_does_not_swallow(text, message, monkeypatch):
    monkeypatch.setenv("EP_PLUGIN", text)
    with pytest.raises(SystemExit, match=f"^ep-plugin: {message}"):
        register()


def divided(
    experts="auto",
    gpu="hopper",
    model="DeepseekV3ForCausalLM",
    quantization="fp8",
    prefill="disabled",
    transport="auto",
    **given,
):
    """Of `--tp-size 8 --ep-size 8 --attn-dp-size 8`, and the arguments that are given."""
    args = dict.fromkeys([*division._BUILT_IN, *division._NEED_GATHERING]) | dict(
        tp_size=8, ep_size=8, attn_dp_size=8, pp_size=1, attn_cp_size=1, moe_dp_size=1, dwdp_size=1,
        device="cuda", moe_a2a_backend="none", moe_runner_backend="auto", load_format="auto",
        _moe_runner_backend_explicitly_set=False, offload_group_size=-1, weight_cache_mode="off",
        startup_weight_load_mode="serial", init_expert_location="trivial", dcp_size=1,
        cuda_graph_config=SimpleNamespace(prefill=SimpleNamespace(backend=prefill)),
    )  # fmt: skip
    assert given.keys() <= args.keys()
    config = SimpleNamespace(architectures=[model], model_type=model.lower())
    described = SimpleNamespace(hf_config=config, quantization=quantization)
    arguments = SimpleNamespace(**args | given)
    return divide(
        arguments,
        described,
        Options(experts=experts, transport=transport),
        gpu == "amd",
        {"hopper": 90, "blackwell": 100}.get(gpu, 0),
    )


def test_only_dp_attention_with_ep_dispatches():
    assert divided() == divided(moe_a2a_backend="customized") == Division("", "", True)
    assert divided(prefill="breakable", transport="peer").dispatches
    assert divided(attn_dp_size=1) == Division("", "", False)
    assert divided(ep_size=4) == Division("", "--ep-size is not --tp-size", False)


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        (dict(moe_a2a_backend="deepep"), "--moe-a2a-backend deepep"),
        (dict(moe_a2a_backend="mori", enable_two_batch_overlap=True), "--moe-a2a-backend mori"),
        (dict(enable_two_batch_overlap=True), "--enable-two-batch-overlap"),
        (dict(cuda_graph_persistence="load"), "--cuda-graph-persistence"),
        (dict(lora_paths=["adapter"]), "--lora-paths"),
        (dict(load_format="remote_instance"), "--load-format remote_instance"),
        (dict(model="Qwen3MoeForCausalLM"), "the plugin's layer is not for qwen3moeforcausallm"),
    ],
)
def test_these_leave_the_whole_layer_to_sglang(given, reason):
    found = divided(**given)
    assert (found.why_experts, found.dispatches) == (reason, False)


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        (dict(enable_eplb=True), "--enable-eplb"),
        (dict(pp_size=2), "--pp-size"),
        (dict(dcp_size=2), "--dcp-size"),
        (
            dict(prefill="breakable"),
            "it would turn its prefill graphs off for a plugin's transport",
        ),
        (dict(speculative_algorithm="EAGLE"), "--speculative-algorithm"),
        (dict(enforce_shared_experts_fusion=True), "--enforce-shared-experts-fusion"),
        (dict(quantization="modelopt_fp4"), "quantization modelopt_fp4"),
    ],
)
def test_these_leave_the_tokens_to_sglang(given, reason):
    assert divided(**given) == Division("", reason, False)


def test_sglangs_kernels_run_behind_the_transport_only_if_they_take_plain_rows():
    assert divided(gpu="amd") == Division("the plugin's are not measured on ROCm", "", True)
    assert divided("plugin", gpu="amd") == Division("", "", True)
    assert divided("engine") == Division("requested", "", True)
    named = dict(_moe_runner_backend_explicitly_set=True)
    assert divided(moe_runner_backend="triton", **named).dispatches
    assert not divided(moe_runner_backend="deep_gemm", **named).dispatches
    on_blackwell = divided(gpu="blackwell", moe_runner_backend="flashinfer_trtllm")
    assert "Blackwell" in on_blackwell.why_experts and not on_blackwell.dispatches
    assert on_blackwell.why_gathered == "--moe-runner-backend flashinfer_trtllm"

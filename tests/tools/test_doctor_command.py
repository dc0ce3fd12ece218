"""`ep-plugin doctor -- vllm serve ...`: how it reads a command, and what it says of one."""

import json
import logging
import os
import re
import shlex
from logging.handlers import BufferingHandler
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from support.commands import run

from ep_plugin.errors import InputError, LoadError
from ep_plugin.options import Options
from ep_plugin.tools.doctor import runner
from ep_plugin.tools.doctor.checks import checks_for
from ep_plugin.tools.doctor.command import read_command
from ep_plugin.tools.doctor.findings import DoctorRequest, Facts, GpuInfo
from ep_plugin.tools.doctor.hosts import Layout, check_hosts, lay_out
from ep_plugin.tools.workloads.models import PRESETS
from ep_plugin.transports.facts import ALONE
from ep_plugin.tuning.gpus import Gpu

H200, MI300X = Gpu("H200", "sm_90", 132), Gpu("MI300X", "gfx942", 304)
GATHER, AITER = "allgather_reducescatter", "VLLM_ROCM_USE_AITER=1"
on_the_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs vLLM's CPU platform")


def flag(**options):
    return f"--additional-config {shlex.quote(json.dumps({'ep_plugin': options}))}"


@pytest.mark.parametrize(
    "words",
    [
        ["A=1", "vllm", "serve", "m", "-tp", "2"],
        ["env", "A=1", "nohup", "/opt/bin/vllm", "serve", "m", "\\", " -tp", "2"],
        ["A=1", "python3", "-m", "vllm.entrypoints.cli.main", "serve", "m", "-tp", "2"],
        ["A=1 vllm serve 'm' \\\n  -tp 2 > log 2>&1 &"],
        ["# it's ours\nexport A=1; vllm serve $M \\ \r\n  -tp 2 | tee log # A=2"],
        ["docker run --gpus all -e A=1 image vllm serve ${M} -tp 2; echo done"],
    ],
)
def test_the_ways_to_paste_a_command(words, monkeypatch):
    monkeypatch.setenv("M", "m")
    command = read_command(words)
    assert (command.arguments, command.variables) == (["serve", "m", "-tp", "2"], {"A": "1"})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sglang serve --model-path m", "reads only vLLM's commands; for SGLang, the plugin's"),
        ("A=1 python -m sglang.launch_server --model-path m", "start-up line"),
        ("vllm bench serve", "starts no vLLM server"),
        ("vllm serve 'm", "Check its quotes"),
        ("vllm serve $(touch ran)", "needs a shell"),
        ("vllm serve $NOT_EXPORTED", "needs a shell"),
    ],
)
def test_what_is_not_read(text, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=re.escape(message)):
        read_command([text])
    assert not list(tmp_path.iterdir())


def test_a_quoted_tag_is_no_redirection():
    assert read_command(["vllm serve m --a '</think>' -tp 2 </dev/null"]).arguments[-1] == "2"


def test_secrets_are_hidden_and_nothing_else():
    line = "HF_TOKEN=s1 A_TOKEN_THRESHOLD=256 vllm serve m --api_key s2 s3 -tp 2 --hf-tok=s4 "
    line += '--x.secret_key s5 --y {"password":"s6"} --tokenizer t --max-num-batched-tokens 9'
    command = read_command(line.split())
    text = "s1 's2' s3, =s4 s5 s6 http://a:s7@host 256 m 2 t 9 s11"
    assert command.redact(text) == "*** '***' ***, =*** *** *** http://***@host 256 m 2 t 9 s11"
    assert "s1" not in repr(command)


@pytest.mark.parametrize(
    ("sizes", "hosts", "of_each_rank", "is_assumed"),
    [
        ({"dp": 2, "tp": 2}, 1, "0000", False),
        ({"dp": 4, "local": 2}, 1, "0011", False),
        ({"tp": 4, "pp": 2, "nnodes": 2}, 1, "0000", False),
        ({"dp": 2, "tp": 2, "pp": 2, "nnodes": 2}, 1, "0011", False),
        ({"dp": 6, "ray": True}, 1, "000111", True),
        ({"dp": 6, "ray": True}, 3, "001122", False),
    ],
)
def test_where_the_ranks_of_a_stage_are(sizes, hosts, of_each_rank, is_assumed):
    dp = sizes.get("dp", 1)
    parallel = SimpleNamespace(
        data_parallel_size=dp, data_parallel_size_local=sizes.get("local", dp),
        tensor_parallel_size=sizes.get("tp", 1), pipeline_parallel_size=sizes.get("pp", 1),
        prefill_context_parallel_size=1, nnodes=sizes.get("nnodes", 1),
        use_ray=sizes.get("ray", False), data_parallel_backend="mp",
        distributed_executor_backend="mp", data_parallel_external_lb=False,
    )  # fmt: skip
    layout = lay_out(parallel, hosts, gpus_per_host=4, on_cpu=False)
    assert ("".join(layout.stage.hosts), layout.is_assumed) == (of_each_rank, is_assumed)


def any_attention():
    """The slim build refuses gpt-oss's, which it cannot run. No step is run here."""
    from slim_cpu.attention import Attention

    return mock.patch.object(Attention, "__init__", Attention.__base__.__init__)


def ask(worker, line, gpu):
    """The findings and the facts. Only the first rank answers."""
    if worker.rank:
        return None
    from vllm._aiter_ops import rocm_aiter_ops

    command, facts = read_command([line]), Facts()
    request = DoctorRequest(PRESETS["r1"], None, 1, 1, "auto", False, "auto", command, gpu)
    try:
        with mock.patch.dict(os.environ, command.variables, HF_HUB_OFFLINE="1"), any_attention():
            rocm_aiter_ops.refresh_env_variables()  # which the command reads as vLLM is imported
            return list(runner._findings(checks_for(request)[-1], request, facts)), facts
    finally:
        rocm_aiter_ops.refresh_env_variables()


@pytest.fixture
def doctor(vllm_ranks, tiny):
    def call(arguments, gpu=None, before="", model="v3", program="vllm serve"):
        line = f"{before} {program} {tiny(model)} {arguments}"
        return vllm_ranks(1, 2).run(ask, line, gpu)[0]

    return call


def texts(findings, status):
    return [f"{found.text} / {found.fix}" for found in findings if found.status == status]


def assert_each_once(found, *fragments):
    assert [sum(part in text for text in found) for part in fragments] == [1] * len(fragments), (
        found
    )
    assert len(found) == len(fragments), found


FUSED = f"{AITER} VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS=1"
R1 = """--hf-overrides '{"moe_intermediate_size": 2048}'"""
WIDE = "-dp 16 -dpl 8 -ep"
DEEP_EP, MORI = "deepep_low_latency", "mori_low_latency"


@on_the_cpu
@pytest.mark.vllm
@pytest.mark.parametrize(
    ("gpu", "before", "arguments", "parts", "reason"),
    [
        (H200, "", "-dp 8 -ep --enable-sleep-mode", "peer plugin plugin", "on one GPU host"),
        (H200, "", f"-pp 2 -tp 8 --nnodes 2 {R1}", "local plugin plugin", "nothing is dispatched"),
        (H200, "", "-tp 8", "local measured engine", "the Hopper kernel does not take this layer"),
        (H200, "", f"-dp 8 {R1}", f"{GATHER} plugin plugin", "without EP every rank needs"),
        (H200, "", WIDE, f"{GATHER} plugin plugin", "between NVIDIA hosts"),
        (H200, "", f"{WIDE} --moe-backend triton", f"{GATHER} engine engine", "--moe-backend"),
        (H200, "", "-tp 2 --enable-lora", "local engine engine", "LoRA"),
        (H200, "", f"{WIDE} --all2all-backend {DEEP_EP} --enable-dbo", f"{DEEP_EP} engine engine",
         "dual-batch overlap"),
        (MI300X, "", "-dp 8", f"{GATHER} measured engine", "not measured on ROCm"),
        (MI300X, "", f"{WIDE} --enable-eplb", "mori measured plugin", "on 2 hosts"),
        (MI300X, FUSED, "-dp 8 -ep", f"{GATHER} engine engine", "shared experts fused"),
        (MI300X, AITER, f"{WIDE} --all2all-backend {MORI}", f"{MORI} engine engine", MORI),
    ],
)  # fmt: skip
def test_the_recipes_that_people_deploy(doctor, gpu, before, arguments, parts, reason):
    findings, facts = doctor(f"{arguments} {flag()}", gpu, before)
    assert texts(findings, "failed") == []
    assert facts.layers, findings
    (layers,) = facts.layers
    assert [layers.transport, layers.experts, layers.path] == parts.split()
    assert layers.indices == [1, 2] and reason in layers.transport_reason + layers.experts_reason
    assert reason in " ".join(texts(findings, "ok"))


@on_the_cpu
@pytest.mark.vllm
def test_other_models(doctor, tiny, tiny_v4, tiny_gguf):
    (v4,) = doctor("-dp 2 -ep --kv-cache-dtype fp8", H200, model=tiny_v4("flash"))[1].layers
    assert (v4.transport, v4.experts) == ("peer", "plugin")
    (cut,) = doctor("-tp 4", H200, model="fp8")[1].layers
    assert cut.path == "engine" and "into shards of 64" in cut.experts_reason
    gguf = tiny_gguf("small") / "model.gguf"
    assert {each.experts for each in doctor("", MI300X, model=gguf)[1].layers} == {"plugin"}
    with_floats = doctor("-dp 2 -ep", H200, model=tiny_gguf("granitemoe") / "model.gguf")[1]
    assert {each.experts for each in with_floats.layers} == {"plugin"}
    assert_each_once(texts(doctor("--enable-lora", model=gguf)[0], "failed"), "work with LoRA")
    for name in ("deepseek32", "deepseek4"):
        layers = doctor("-dp 2 -ep", H200, model=tiny_gguf(name) / "model.gguf")[1].layers
        assert {(each.transport, each.experts) for each in layers} == {("peer", "plugin")}
    missing = doctor(flag(wire="x"), model="missing")[0]
    assert_each_once(texts(missing, "failed"), "ep_plugin.wire", str(tiny("missing")))


@on_the_cpu
@pytest.mark.vllm
@pytest.mark.parametrize("kind", ["w4a16", "modelopt-nvfp4", "quark-mxfp4"])
def test_quantized_models_are_told_from_their_configuration(doctor, tiny, tmp_path, kind):
    from support.quantized import KINDS

    fields = json.loads((tiny("v3") / "config.json").read_text())
    fields["quantization_config"] = KINDS[kind].config
    (tmp_path / "config.json").write_text(json.dumps(fields))
    findings, facts = doctor(flag(experts="plugin"), H200, model=tmp_path)
    assert [each.experts for each in facts.layers] == ["plugin"], findings
    assert f"the plugin's ({KINDS[kind].format})" in " ".join(texts(findings, "ok"))


@on_the_cpu
@pytest.mark.vllm
def test_every_problem_at_once(doctor):
    options = flag(family="x", wirre="fp8", profile="none.json", experts="plugin", transport="peer")
    recipe = "-dp 2 -ep --enable-eplb --cpu-offload-gb 1 --all2all-backend deepep_low_latency"
    findings, facts = doctor(f"--port x --enforce_eagre {recipe} {options}", H200)
    assert_each_once(
        texts(findings, "failed"),
        *("--port: invalid int", "but it has --enforce-eager", "ep_plugin.family", '"wirre"'),
        *("none.json", "EPLB with offloaded", '"plugin" and "transport": "peer" cannot take'),
    )
    assert facts.plan.path == "engine"


@on_the_cpu
@pytest.mark.vllm
def test_a_command_without_the_flag_is_told_how_to_add_it(doctor):
    def advice(arguments):
        findings, facts = doctor(f"--enforce-eager {arguments}")
        assert facts.flag is False and facts.plan.experts == "plugin"
        return " ".join(found.fix for found in findings if found.check == "options")

    assert advice("") == "Add --additional-config '{\"ep_plugin\": {}}'."
    assert 'that it has, beside "theirs"' in advice("--additional-config.theirs 1")
    assert "Remove the false" in advice(flag(enabled=False))
    assert "Put all keys into one" in advice(f"{flag()} --additional-config.theirs 1")


@on_the_cpu
@pytest.mark.vllm
def test_arguments_mean_what_they_mean_to_vllm(doctor, tmp_path):
    (tmp_path / "a.yaml").write_text("data_parallel_size: 4\napi-key: hush\nport: hush\n")
    line = f"--config {tmp_path}/a.yaml --enable-expert-par --additional_config.ep_plugin.wire fp8"
    for program in ("vllm serve", "python -m vllm.entrypoints.openai.api_server --model"):
        findings, facts = doctor(f"{line} --max-num-batched-tokens 1k", H200, program=program)
        assert (facts.buffers.ranks, facts.buffers.capacity, facts.plan.wire) == (4, 1000, "fp8")
        assert_each_once(texts(findings, "failed"), "invalid int value: '***'")


@on_the_cpu
@pytest.mark.vllm
def test_the_cpus_answer_is_not_given_as_a_gpus(doctor):
    findings, facts = doctor("--enforce-eager --enable-dbo")
    assert facts.device == "cpu"
    assert all("on the CPU:" in found.text for found in findings if found.check == "plan")
    assert any("dual-batch overlap" in t and "--gpu" in t for t in texts(findings, "warning"))
    assert_each_once(texts(doctor("--enable-sleep-mode")[0], "failed"), "--gpu")


def test_a_host_with_too_few_gpus_is_warned_of():
    facts = Facts({"cuda": "13"}, [GpuInfo(0, "NVIDIA H200", "sm_90", 132, 1 << 37)])
    request = DoctorRequest(PRESETS["r1"], None, 1, 1, "auto", False)
    layout = Layout(16, 2, ALONE, is_assumed=False)
    (found,) = check_hosts(checks_for(request)[0], request, facts, layout, Options())
    assert found.status == "warning" and "needs 8 GPUs, and this one has 1" in found.text


def load(worker, model, options, ep, arguments):
    """The start-up line of a real load, or its refusal."""
    from vllm.model_executor.model_loader import get_model

    config = type(worker)(worker.rank, model, worker.dp, worker.tp).config(options, **arguments)
    config.parallel_config.enable_expert_parallel = ep
    log, logger = BufferingHandler(1000), logging.getLogger("ep_plugin.runtime.runtime")
    no_cache = mock.patch("torch.accelerator.empty_cache")  # as in vLLM's worker for the CPU
    with (
        mock.patch.object(logger, "handlers", [log]),
        no_cache,
        any_attention(),
        worker.building(config),
    ):
        logger.setLevel(logging.INFO)
        try:
            get_model(vllm_config=config)
        except (LoadError, ValueError) as error:  # the second is vLLM's own
            return error.args[0]
    return " ".join(record.getMessage() for record in log.buffer)


@on_the_cpu
@pytest.mark.vllm
@pytest.mark.parametrize(
    ("model", "options", "ep", "arguments"),
    [
        ("v3", {"wire": "fp8"}, True, {}),
        ("v3", {"experts": "engine"}, True, {}),
        ("v3", {}, False, {}),
        ("v3", {"experts": "engine"}, False, {}),
        ("v3", {}, True, {"enable_lora": True}),
        ("v3", {"transport": "peer"}, True, {}),
        ("gpt-oss", {}, False, {}),
        ("gpt-oss", {}, True, {}),
    ],
)
def test_the_answer_is_what_a_real_load_does(
    doctor, vllm_ranks, tiny, made_once, model, options, ep, arguments
):
    from support.recipe_models import write_gpt_oss

    folder = made_once("doctor-gpt-oss", write_gpt_oss) if model == "gpt-oss" else tiny(model)
    line = f"-dp 2 --enforce-eager {'-ep' * ep} {'--enable-lora' * bool(arguments)}"
    line += f" --max-model-len 256 --max-num-batched-tokens 256 {flag(**options)}"
    findings, facts = doctor(line, model=folder)
    said = vllm_ranks(1, 2).run(load, folder, options, ep, arguments)[0]
    if "transport=" not in said:
        assert_each_once([f"{f.text}. {f.fix}" for f in findings if f.status == "failed"], said)
        return
    (layers,) = facts.layers
    assert texts(findings, "failed") == []
    assert f"transport={layers.transport} (" in said and f"experts={layers.experts} (" in said
    assert ("path=vLLM" in said) == (layers.path == "engine")
    assert layers.experts == "plugin" or f"; {layers.experts_reason})" in said
    if layers.path == "plugin":
        assert f"{layers.transport_reason}) wire={layers.wire}" in said
        assert f"capacity={facts.buffers.capacity} " in said


@pytest.mark.vllm
def test_the_whole_command(tiny, tmp_path):
    words = f"HF_TOKEN=hush1 {FUSED} vllm serve {tiny('v3')} -dp 8 -ep --api-key hush2 "
    words += f"--apikey hush3 --port hush1 {flag(metrics={'port': 1})}"
    outcome = run(
        "doctor", "--json", "--gpu=MI300X", "--", *shlex.split(words), TMPDIR=str(tmp_path)
    )
    assert outcome.error(status=1) == "fix command before serving with the plugin."
    assert "hush" not in outcome.stdout + outcome.stderr
    report = outcome.document
    assert (report["flag"], report["device"], report["plan"]["path"]) == (True, "MI300X", "engine")
    assert "shared experts fused" in report["layers"][0]["experts_reason"]
    assert not list(tmp_path.glob("ep-plugin-*"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--ranks=2 -- vllm serve m", "Leave those out"),
        ("--gpu=Z9 -- vllm serve m", "no known card"),
        ("-- sglang serve m", "reads only vLLM's"),
    ],
)
def test_bad_uses_exit_with_2(words, message):
    assert message in run("doctor", "--json", *words.split()).error(status=2)

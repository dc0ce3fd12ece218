"""Recipes that people deploy, served with the flag and without it, against transformers."""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import support
import torch
from support import recipe_models, scrapes, serving
from support.scrapes import totals
from support.serving import disagreements, parallel

from integration.demo import latency
from integration.demo.agreement import MEDIAN_LIMIT, measure_agreement
from integration.demo.server import plugin_flag
from integration.demo.tiny_model import write_v3

pytestmark = [pytest.mark.vllm, pytest.mark.serve]
gpu = pytest.mark.gpu
ON_GPU = torch.cuda.is_available()
ONE_API_SERVER = ["--api-server-count=1"]
ALL_PHASES = {"dispatch", "experts", "combine"}


def observe(server, reference, **request):
    asked = SimpleNamespace(complete=partial(server.complete, **request))
    gaps = measure_agreement(asked, reference)
    samples = scrapes.samples(latency.settled(server.get))
    log = server.log.read_text()
    lines = re.findall("ep-plugin: (transport=.*)", log)
    return SimpleNamespace(gaps=gaps, samples=samples, log=log, lines=lines)


def beside_stock(model, reference, arguments, folder, look=observe, **variables):
    """The run with the flag, once it is found as close to transformers as the one without."""

    def run(name, flag):
        with serving.start(model, arguments + flag, folder / name, **variables) as server:
            seen = look(server, reference)
            serving.stop_and_see_no_directory_left(server)
        return seen

    with ThreadPoolExecutor(2 if ON_GPU else 1) as pool:
        stock, ours = pool.map(run, ("stock", "ours"), ([], plugin_flag()))
    print(stock.gaps, ours.gaps, ours.lines)
    assert not stock.lines and not disagreements(ours.gaps, stock.gaps)
    return ours


def assert_measured(run, ranks, phases, transport):
    everyone = [str(rank) for rank in range(ranks)]
    assert sorted(totals(run.samples, "info", transport=transport, ranks=str(ranks))) == everyone
    calls = totals(run.samples, "layer_duration_seconds_count")
    assert all(calls.values())
    for rank in everyone:
        timed = totals(run.samples, "phase_duration_seconds_count", by="phase", ep_rank=rank)
        assert timed == dict.fromkeys(phases, calls[rank])
    assert all(totals(run.samples, "phase_duration_seconds_sum", by="phase").values())
    for name in ("invalid_ids_total", "nonfinite_outputs_total", "timeouts_total"):
        assert totals(run.samples, name) == dict.fromkeys(everyone, 0), name


def tokens_through_a_layer(run):
    """By vLLM's own count. An answer's last token goes through none."""
    prompts, answers, requests = (
        sum(s.value for s in run.samples if s.name == f"vllm:{name}_total")
        for name in ("prompt_tokens", "generation_tokens", "request_success")
    )
    return prompts + answers - requests


def assert_tokens_are_counted(run):
    assert sum(totals(run.samples, "tokens_total").values()) == 2 * tokens_through_a_layer(run)


@pytest.mark.parametrize("dp", [1, pytest.param(2, marks=gpu)])
def test_pipeline_stages_each_have_the_plugins_layers(tiny, tmp_path, dp):
    arguments = [*parallel(dp=dp, ep=dp > 1, pp=2), *ONE_API_SERVER]
    run = beside_stock(tiny("v3"), tiny("v3"), arguments, tmp_path)
    transport, phases = ("local", {"experts"}) if dp == 1 else ("peer", ALL_PHASES)
    assert [line.split()[0] for line in run.lines] == [f"transport={transport}"] * 2
    assert all("experts=plugin" in line for line in run.lines)
    assert_measured(run, 2 * dp, phases, transport)
    assert_tokens_are_counted(run)
    for rank in range(2 * dp):  # vLLM numbers an engine's stages in a row
        load = totals(run.samples, "expert_tokens_total", by="layer", ep_rank=str(rank))
        blamed = totals(run.samples, "peer_wait_seconds_total", by="peer", ep_rank=str(rank))
        assert list(load) == [str(1 + rank % 2)]
        own = [s.labels for s in run.samples if s.labels.get("ep_rank") == str(rank)]
        assert {labels["pp_stage"] for labels in own} == {str(rank % 2)}
        assert list(blamed) == [str(rank ^ 2)] * (dp > 1)


@gpu
def test_dp_without_ep_has_our_experts_between_vllms_collectives(tiny, tmp_path):
    arguments = parallel(dp=2, ep=False) + ONE_API_SERVER
    run = beside_stock(tiny("v3"), tiny("v3"), arguments, tmp_path)
    (line,) = run.lines
    assert re.match(
        r"transport=allgather_reducescatter \(vLLM's; without EP.* experts=plugin", line
    )
    assert_measured(run, 2, ALL_PHASES, "allgather_reducescatter")
    assert_tokens_are_counted(run)


@gpu
def test_deepep_with_dual_batch_overlap_stays_vllms(tmp_path):
    write_v3(model := tmp_path / "model", hidden_size=2048)  # the least that DeepEP takes
    arguments = [*parallel(dp=2), *ONE_API_SERVER, "--max-num-batched-tokens=64"]
    arguments += ["--all2all-backend=deepep_low_latency", "--enable-dbo"]
    arguments += ["--dbo-decode-token-threshold=2", "--dbo-prefill-token-threshold=8"]
    stand_in = Path(support.__file__).with_name("deep_ep_stand_in")
    path = f"{serving.environment(tmp_path)['PYTHONPATH']}{os.pathsep}{stand_in}"
    run = beside_stock(model, model, arguments, tmp_path, PYTHONPATH=path)
    (line,) = run.lines
    assert re.match(r"transport=deepep_low_latency \(vLLM's\) experts=engine \(Batched", line)
    assert "and dual-batch overlap) path=vLLM" in line
    assert "a second micro-batch is dispatched" in run.log
    assert_measured(run, 2, ALL_PHASES, "deepep_low_latency")
    assert_tokens_are_counted(run)


@gpu
def test_lora_on_the_experts_stays_vllms(tiny, tmp_path):
    recipe_models.write_lora(tiny("v3"), tmp_path)
    arguments = ["--enable-lora", f"--lora-modules=adapted={tmp_path / 'adapter'}"]
    look = partial(observe, model="adapted")
    run = beside_stock(tiny("v3"), tmp_path / "merged", arguments, tmp_path, look)
    (line,) = run.lines
    assert "; LoRA) path=vLLM" in line
    assert_measured(run, 1, {"experts"}, "local")
    assert_tokens_are_counted(run)


@gpu
def test_gpt_oss_stays_vllms(tmp_path):
    recipe_models.write_gpt_oss(model := tmp_path / "model")
    # Its chat format's vocabulary is not needed, and is not to be fetched.
    run = beside_stock(model, model, [], tmp_path, TIKTOKEN_ENCODINGS_BASE=str(tmp_path))
    (line,) = run.lines
    assert "the model has its own GptOssRoutedExperts) path=vLLM" in line
    assert_measured(run, 1, {"experts"}, "local")
    assert_tokens_are_counted(run)
    load = totals(run.samples, "expert_tokens_total", by="layer")
    assert load == dict.fromkeys("01", 4 * tokens_through_a_layer(run))


def after_sleeping(server, reference):
    """The exporter goes on reading its counters while vLLM's memory is unmapped."""
    for level in (1, 2):
        server.post(f"/sleep?level={level}")
        assert json.loads(server.get("/is_sleeping"))["is_sleeping"]
        latency.settled(server.get)  # which needs fresh figures from every rank
        server.post("/wake_up?tags=weights")
        if level == 2:
            server.post("/collective_rpc", {"method": "reload_weights"})
        server.post("/wake_up?tags=kv_cache")
        run = observe(server, reference)
        assert all(gaps.median <= MEDIAN_LIMIT for gaps in run.gaps.values())
    return run


@gpu
@pytest.mark.parametrize("dp", [1, 2])
def test_sleep_at_both_levels_and_a_reload(tiny, tmp_path, dp):
    arguments = [*parallel(dp=dp, ep=dp > 1), *ONE_API_SERVER, "--enable-sleep-mode"]
    arguments += ["--kv-cache-memory-bytes=4G"]  # vLLM asserts that the whole GPU has more free
    model = tiny("v3")
    run = beside_stock(model, model, arguments, tmp_path, after_sleeping, VLLM_SERVER_DEV_MODE="1")
    assert "experts=plugin" in run.lines[0] and "cannot export" not in run.log
    assert min(map(float, re.findall(r"sleep freed ([\d.]+) GiB", run.log))) > 0
    assert_measured(run, dp, *(({"experts"}, "local") if dp == 1 else (ALL_PHASES, "peer")))
    assert_tokens_are_counted(run)


def on_stand_ins(tiny, stock, folder, extension, arguments):
    extension = f"--worker-extension-cls=support.rocm_recipes.{extension}"
    with serving.start(
        tiny("v3"), [*arguments, extension, *plugin_flag()], folder / "ours"
    ) as server:
        run = observe(server, tiny("v3"))
    assert not disagreements(run.gaps, stock("v3").gaps)
    return run


def test_fused_shared_experts_stay_vllms(tiny, stock, tmp_path):
    run = on_stand_ins(tiny, stock, tmp_path, "FusedSharedExperts", [])
    (line,) = run.lines
    assert "; shared experts fused into the routed ones) path=vLLM" in line
    assert_measured(run, 1, {"experts"}, "local")
    assert_tokens_are_counted(run)
    load = totals(run.samples, "expert_tokens_total", by="layer")
    assert load == dict.fromkeys("12", 4 * tokens_through_a_layer(run))


def test_mori_stays_vllms(tiny, stock, tmp_path):
    arguments = [*parallel(dp=2), *ONE_API_SERVER, "--all2all-backend=mori_low_latency"]
    run = on_stand_ins(tiny, stock, tmp_path, "Mori", arguments)
    (line,) = run.lines
    assert re.match(r"transport=mori_low_latency \(vLLM's\) experts=engine \(Aiter", line)
    assert_measured(run, 2, ALL_PHASES, "mori_low_latency")
    assert_tokens_are_counted(run)
    assert not totals(run.samples, "expert_tokens_total") and not totals(
        run.samples, "sent_bytes_total"
    )


# These stand-ins are for vLLM's CPU build.
test_fused_shared_experts_stay_vllms.__test__ = test_mori_stays_vllms.__test__ = not ON_GPU

"""`vllm serve model.gguf`, for files from llama-quantize, against transformers on the weights that
the gguf package reads in them."""

from collections import Counter

import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families
from support import llama_cpp, serving
from support.serving import parallel

from ep_plugin.experts import routes
from ep_plugin.ops.device import describe
from integration.demo import latency
from integration.demo.agreement import ANSWER_TOKENS, PROMPT_LENGTHS, measure_agreement
from integration.demo.server import plugin_flag
from integration.demo.tiny_model import NUM_MOE_LAYERS

pytestmark = [pytest.mark.vllm, pytest.mark.serve]
gpu = pytest.mark.gpu
ON_GPU = torch.cuda.is_available()
DP2 = [*parallel(dp=2), "--api-server-count=1"]
MEDIAN_LIMIT = 0.1
# On the CPU all is FP32, and the experts are dequantized anew in every step.
CPU_P90_LIMIT = 1e-3
LENGTHS = PROMPT_LENGTHS if ON_GPU else (2, 17, 43, 96)


def route_counts(server):
    counts = Counter()
    for family in text_string_to_metric_families(latency.settled(server.get)):
        for sample in family.samples:
            if sample.name == "ep_plugin_expert_routes_total":
                counts[int(sample.labels["ep_rank"]), sample.labels["route"]] += sample.value
    return counts


def expected_routes(setting):
    if not ON_GPU:
        return {"reference"}
    device = describe(torch.device("cuda"))
    grouped = setting == "on" or (setting == "auto" and not device.is_amd)
    if grouped and not device.has_int8_mma:  # these batches may all be too small for Triton
        return {"grouped"}
    return {"tiled", "grouped" if grouped else "per_pair"}


def mode(name, model, ranks, arguments, /, *marks, **options):
    return pytest.param(model, ranks, arguments, options, id=name, marks=marks)


@pytest.mark.parametrize(
    ("model", "ranks", "arguments", "options"),
    [
        mode("v2-lite-one-rank", "v2-lite", 1, []),
        mode("v3-dp2-ep", "v3", 2, DP2),
        mode("v3-one-rank", "v3", 1, [], gpu),
        mode("v2-lite-dp2-ep", "v2-lite", 2, DP2, gpu),
        mode("v2-lite-tp2", "v2-lite", 2, parallel(tp=2, ep=False), gpu),
        mode("v3-legacy", "v3", 1, [], gpu, grouped_mmid="off"),
    ],
)
def test_a_gguf_agrees_with_transformers(tiny_gguf, tmp_path, model, ranks, arguments, options):
    folder = tiny_gguf(model)
    path = folder / "model.gguf"
    if model == "v3":
        shards = llama_cpp.split(path, tmp_path / "shards", 20)
        assert len(shards) == 3
        path = shards[0].parent
    with serving.start(path, arguments + plugin_flag(**options), tmp_path) as server:
        at_start = route_counts(server)
        gaps = measure_agreement(server, folder / "dequantized", LENGTHS)
        after_batch = route_counts(server)
        text = server.complete("Hi!!", ANSWER_TOKENS)
        at_end = route_counts(server)
    alone = at_end - after_batch
    print(gaps, after_batch - at_start, alone)

    for stage in gaps.values():
        assert stage.median <= MEDIAN_LIMIT
        assert ON_GPU or stage.p90 <= CPU_P90_LIMIT
    assert text["prompt_token_ids"] == [256, 39, 72, 255]  # by the file's own tokenizer

    setting = routes.resolve_setting(options.get("grouped_mmid", "auto"))
    log = server.log.read_text()
    (line,) = [line for line in log.splitlines() if "ep-plugin: transport=" in line]
    formats = {"v3": "q4_0+q4_k+q5_k+q6_k", "v2-lite": "q4_k+q5_0+q8_0"}[model]
    assert f"(gguf {formats}, grouped_mmid={setting}, " in line
    assert ("Graph capturing finished" in log) == ON_GPU

    # Under graphs these steps are replays, which must be counted too.
    for rank in range(ranks):
        ran = {route for where, route in at_end - at_start if where == rank}
        if "wgmma" in ran:  # which takes the largest batches on Hopper
            ran.add("tiled")
        assert ran >= expected_routes(setting)
        assert setting != "off" or "grouped" not in ran
        steps = sum(count for (where, _), count in alone.items() if where == rank)
        assert steps >= ANSWER_TOKENS * NUM_MOE_LAYERS


@pytest.mark.parametrize("model", ["granitemoe", "qwen3moe", "glm4moe", "kimi-k2"])
def test_another_architecture_agrees_with_transformers(tiny_gguf, tmp_path, model):
    folder = tiny_gguf(model)
    with serving.start(folder / "model.gguf", plugin_flag(), tmp_path) as server:
        gaps = measure_agreement(server, folder / "dequantized", LENGTHS)
        text = server.complete("Hi!!", 1)
    print(gaps)
    for stage in gaps.values():
        assert stage.median <= MEDIAN_LIMIT
        assert ON_GPU or stage.p90 <= CPU_P90_LIMIT
    assert text["prompt_token_ids"] == [256, 39, 72, 255]


@gpu
def test_without_vllm_gguf_plugins_extension(tiny_gguf, tmp_path, monkeypatch):
    """Its Triton kernels do not quantize activations, so the gap is that of our experts."""
    monkeypatch.setenv("VLLM_GGUF_USE_CUDA", "0")
    folder = tiny_gguf("v3")
    with serving.start(folder / "model.gguf", plugin_flag(), tmp_path) as server:
        gaps = measure_agreement(server, folder / "dequantized")
    print(gaps)
    assert all(stage.median <= MEDIAN_LIMIT for stage in gaps.values())
    assert "run on its Triton kernels" in server.log.read_text()


def test_a_dropped_rank_fails_the_limit(tiny_gguf, tmp_path):
    folder, plant = tiny_gguf("v3"), "--worker-extension-cls=support.sabotage.DropRank"
    with serving.start(folder / "model.gguf", [*DP2, plant, *plugin_flag()], tmp_path) as server:
        gaps = measure_agreement(server, folder / "dequantized", LENGTHS)
    print(gaps)
    assert all(stage.median > MEDIAN_LIMIT for stage in gaps.values())

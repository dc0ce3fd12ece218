"""Real `vllm serve` against transformers: on the GPU with graphs, or else on vLLM's CPU build."""

from unittest import mock

import pytest
import torch
from support import profiles, scrapes, serving
from support.scrapes import totals
from support.serving import disagreements, parallel

from ep_plugin.ops.device import describe
from ep_plugin.tuning import Key
from integration.demo.agreement import ANSWER_TOKENS
from integration.demo.server import ServerError, plugin_flag
from integration.demo.tiny_model import NUM_MOE_LAYERS

pytestmark = [pytest.mark.vllm, pytest.mark.serve]
gpu = pytest.mark.gpu
ON_GPU = torch.cuda.is_available()
DISPATCHING = "peer" if ON_GPU else "collective"
CAPACITY = 512 if ON_GPU else 2048  # vLLM's CPU build sets its own
ONE_API_SERVER = ["--api-server-count=1"]
MTP = ["--speculative-config", '{"method": "mtp", "num_speculative_tokens": 2}']


@pytest.mark.parametrize(
    "model", ["v3", pytest.param("fp8", marks=gpu), pytest.param("v2-lite", marks=gpu)]
)
def test_without_the_flag_the_plugin_is_inert(stock, model):
    run = stock(model)
    assert "ep_plugin_" not in run.scrape
    assert "vllm:generation_tokens_total" in run.scrape
    assert "ep-plugin:" not in run.log


def write_profile(path):
    """For dp2-ep: its ll matches, and its ht is for other capacities."""
    gpus = min(2, torch.cuda.device_count() or 2)
    name, wire = (describe(torch.device("cuda")).names[0], "bf16") if ON_GPU else ("cpu", "fp32")
    parts = [profiles.tiled(16, 256, "dense", (1, 8, profiles.TILES))]
    parts += [profiles.launches(1, 8, 6)] * ON_GPU
    keys = [
        Key(name, DISPATCHING, 2, gpus, 1024, 4, 8, wire, family, capacity, 2 // gpus)
        for family, capacity in (("ll", 64), ("ht", 256), ("ht", 4096))
    ]
    return profiles.write(path, *(profiles.entry(key, *parts) for key in keys))


def assert_a_hit_and_a_miss(log, statuses):
    (hit,), (miss,) = (
        [line for line in log.splitlines() if f"ep-plugin: profile={outcome} " in line]
        for outcome in ("hit", "miss")
    )
    on_hopper = ON_GPU and describe(torch.device("cuda")).sm == 90
    assert "family=ll capacity=64 settings=profile" in hit
    assert ("run the Hopper kernels" if on_hopper else "tiles for 1-8 tokens") in hit
    assert "WARNING" in miss and f"not {CAPACITY}; capacities on offer: 256, 4096" in miss
    names = ("ep_rank", "family", "profile", "outcome", "source", "differing", "capacities")
    assert sorted(tuple(map(labels.get, names)) for labels in statuses) == [
        (rank, *rest)
        for rank in "01"
        for rest in (
            ("ht", "mine", "miss", "table" if ON_GPU else "default", "capacity", "256,4096"),
            ("ll", "mine", "hit", "profile", "", "64"),
        )
    ]


def assert_all_work_is_counted(run, samples, ranks, transport, drafts):
    """Against vLLM's own count of tokens, of which each answer's last goes through no layer."""
    everyone = [str(rank) for rank in range(ranks)]
    at_first = totals(scrapes.samples(run.first_scrape), "layer_duration_seconds_count")
    assert not any(at_first.values())
    calls = totals(samples, "layer_duration_seconds_count")
    assert calls == totals(samples, "expert_routes_total") == dict.fromkeys(everyone, calls["0"])
    for name in ("invalid_ids_total", "nonfinite_outputs_total", "timeouts_total", "stall_seconds"):
        assert totals(samples, name) == dict.fromkeys(everyone, 0), name
    assert totals(samples, "info", transport=transport, ranks=str(ranks)).keys() == calls.keys()
    assert all(totals(samples, "buffer_bytes").values()) == (transport == "peer")
    blames = transport == DISPATCHING
    assert list(totals(samples, "peer_wait_seconds_total")) == everyone * blames
    if not drafts:
        names = ("prompt_tokens", "generation_tokens", "request_success")
        prompts, answers, requests = (
            sum(s.value for s in samples if s.name == f"vllm:{name}_total") for name in names
        )
        tokens = (prompts + answers - requests) * NUM_MOE_LAYERS
        brought = list(totals(samples, "tokens_total").values())
        if transport == "local":
            assert brought == [tokens] * ranks
        else:
            assert sum(brought) == tokens


def mode(name, model, ranks, transport, arguments, /, *marks, **options):
    return pytest.param(model, ranks, transport, arguments, options, id=name, marks=marks)


@pytest.mark.parametrize(
    ("model", "ranks", "transport", "arguments", "options"),
    [
        mode("one-rank", "v3", 1, "local", []),
        # With two API servers.
        mode("dp2-ep", "v3", 2, DISPATCHING, parallel(dp=2), ll_max_tokens=64, profile=True),
        mode("tp2-ep", "v3", 2, "local", parallel(tp=2)),
        mode("fp8-one-rank", "fp8", 1, "local", [], gpu),
        mode("fp8-dp2-ep", "fp8", 2, "peer", parallel(dp=2) + ONE_API_SERVER, gpu, ll_max_tokens=4),
        mode("fp8-tp2", "fp8", 2, "local", parallel(tp=2, ep=False), gpu),
        mode(
            "dp2-tp2-ep", "v3", 4, DISPATCHING, parallel(dp=2, tp=2) + ONE_API_SERVER,
            ll_max_tokens=16,
        ),
        mode("mtp-one-rank", "mtp", 1, "local", MTP, gpu),
        mode("mtp-dp2-ep", "mtp", 2, "peer", parallel(dp=2) + ONE_API_SERVER + MTP, gpu),
        mode("v2-lite-dp2-ep", "v2-lite", 2, "peer", parallel(dp=2) + ONE_API_SERVER, gpu),
        mode(
            "collective-dp2-ep", "v3", 2, "collective", parallel(dp=2) + ONE_API_SERVER, gpu,
            transport="collective",
        ),
    ],
)  # fmt: skip
def test_serving_agrees_with_transformers(
    served, stock, tmp_path, model, ranks, transport, arguments, options
):
    if "profile" in options:
        options = options | {"profile": write_profile(tmp_path / "mine.json")}
    run = served(model, arguments + plugin_flag(**options), many_lengths=ON_GPU)
    baseline = stock("v3" if model == "mtp" else model).gaps
    assert not disagreements(run.gaps, baseline, fp8=model == "fp8")
    assert run.lone.median <= max(baseline["decode"].p90, 1e-4)  # too few tokens for a close limit

    (line,) = [line for line in run.log.splitlines() if "ep-plugin: transport=" in line]
    assert f"transport={transport} " in line
    assert ("fp8_block" if model == "fp8" else "dense") in line
    assert ("wire=fp8" in line) == (model == "fp8" and transport != "local")
    assert ("family=ht" in line) == ("ll_max_tokens" in options and transport == "peer")
    assert ("Graph capturing finished" in run.log) == ON_GPU
    if ON_GPU:  # serving.run() has seen that it reported no kernel of ours
        assert "Kernel JIT monitor activated" in run.log

    # One request keeps one engine busy, yet every rank takes part in each of its steps.
    phases = ["experts"] if transport == "local" else ["dispatch", "experts", "combine"]
    assert set(run.decode_counts) == {(rank, phase) for rank in range(ranks) for phase in phases}
    (count,) = set(run.decode_counts.values())
    assert count >= ANSWER_TOKENS * NUM_MOE_LAYERS
    if transport == "local" and model != "mtp":
        assert count == ANSWER_TOKENS * NUM_MOE_LAYERS

    samples = scrapes.samples(run.scrape)
    assert_all_work_is_counted(run, samples, ranks, transport, drafts=model == "mtp")
    ours = [s.labels for s in samples if s.name == "ep_plugin_phase_duration_seconds_count"]
    assert all(set(row) == {"model_name", "engine", "ep_rank", "phase", "batch"} for row in ours)
    engines = [s.labels for s in samples if s.name == "vllm:generation_tokens_total"]
    assert {(row["model_name"], row["engine"]) for row in ours} == {
        (row["model_name"], row["engine"]) for row in engines
    }
    statuses = [s.labels for s in samples if s.name == "ep_plugin_profile_status" and s.value == 1]
    if "profile" in options:
        assert_a_hit_and_a_miss(run.log, statuses)
    else:
        found = {(int(labels["ep_rank"]), labels["outcome"]) for labels in statuses}
        assert found == {(rank, "none") for rank in range(ranks)}
    if model == "mtp":
        assert sum(s.value for s in samples if s.name == "vllm:spec_decode_num_drafts_total") > 0


@pytest.mark.parametrize(
    ("fault", "arguments"), [("Halve", []), ("DropRank", parallel(dp=2) + ONE_API_SERVER)],
    ids=["halved", "rank-dropped"],
)  # fmt: skip
def test_a_planted_fault_fails_every_limit(served, stock, fault, arguments):
    plant = f"--worker-extension-cls=support.sabotage.{fault}"
    run = served("v3", [*arguments, plant, *plugin_flag()])
    assert len(disagreements(run.gaps, stock("v3").gaps)) == 4


def test_a_kernel_of_ours_that_compiles_late_is_found_in_the_log():
    from vllm.utils import jit_monitor

    log = []
    with mock.patch.object(jit_monitor, "logger") as logger:
        logger.warning_once = lambda message, *values: log.append(message % values)
        for name in ("grouped_matmul_kernel", "fused_moe_kernel"):
            jit_monitor._log_triton_jit_compile(name, {})
    assert serving.compiled_while_serving("\n".join(log)) == {"grouped_matmul_kernel"}


def test_a_bad_option_stops_the_server(tiny, tmp_path):
    with (
        pytest.raises(ServerError, match=r'ep-plugin: ep_plugin has no key "transprot"'),
        serving.start(tiny("v3"), plugin_flag(transprot="peer"), tmp_path),
    ):
        pass

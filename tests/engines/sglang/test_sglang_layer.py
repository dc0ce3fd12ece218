"""SGLang's own MoE block and weight loader with the plugin, against float64."""

import pytest
from support.scrapes import samples, totals
from support.sglang_runs import case, need_sglang, results_in, run_cases

pytestmark = pytest.mark.slow

# Of a row's L2 norm. FP8 experts also round their activations.
TOLERANCES = {"bf16": 0.015, "fp8": 0.07, "mxfp4": 0.015}
PHASES = ("dispatch", "experts", "combine")

TP, EP = "--tp-size=2", "--tp-size=2 --ep-size=2"
DP_EP = f"{EP} --attn-dp-size=2"
ENGINE = '{"experts": "engine"}'
# An idle rank, unequal ranks, and a step of over twice the capacity, which is 32.
UNEVEN = [[3, 0], [1, 1], [5, 30], [70, 9]]


def served(device):
    """Each case, the transport of its start-up line, and the experts."""
    ours = "collective" if device == "cpu" else "peer"
    cases = {}
    for format, name in (("bf16", "dense"), ("fp8", "fp8_block"), ("mxfp4", "mxfp4")):
        experts = f"plugin ({name},"
        cases[f"one-{format}"] = case("", format, device=device), "local", experts
        cases[f"dp-ep-{format}"] = case(DP_EP, format, steps=UNEVEN, device=device), ours, experts
    fused = case("--enforce-shared-experts-fusion", device=device)
    engine = case(DP_EP, setting=ENGINE, steps=UNEVEN, device=device)
    return cases | {
        "fused-shared": (fused, "local", "plugin (dense, 17 of 17"),
        "dp-ep-engine": (engine, ours, "engine ("),
        "one-engine": (case(setting=ENGINE, device=device), "local", "engine ("),
    }


ON_CPU = served("cpu") | {
    "tp-fp8": (case(TP, "fp8"), "local", "plugin (fp8_block, 16 of 16"),
    "tp-mxfp4": (case(TP, "mxfp4"), "local", "plugin (mxfp4, 16 of 16"),
    "ep": (case(EP), "local", "plugin (dense, 8 of 16"),
    "dp-tp-ep": (
        case("--tp-size=4 --ep-size=4 --attn-dp-size=2", steps=[[4, 0], [2, 80]]),
        "collective",
        "plugin (dense, 4 of 16",
    ),
    "dp-without-ep": (
        case(f"{TP} --attn-dp-size=2"),
        "local",
        "SGLang gathers the tokens: --ep-size",
    ),
    "dp-lm-head": (
        case(f"{DP_EP} --moe-dense-tp-size=1 --enable-dp-lm-head"),
        "collective",
        "plugin (dense,",
    ),
    "runner": (case("--moe-runner-backend=triton"), "local", "; --moe-runner-backend triton)"),
    "draft": (case(change="draft"), "local", "; a speculative draft) path=SGLang"),
    "newer": (case(change="newer release"), "local", "plugin (dense,"),
}
REFUSED = {
    "bad JSON": (case(setting="{timeout_s: 60}"), "SystemExit: ep-plugin: EP_PLUGIN={timeout_s"),
    "dense model": (case(change="dense model"), "it has reached no MoE layer"),
    "older release": (case(change="older release"), "SGLang 0.5.9 is untested"),
    "new parameter": (case(change="new parameter"), "FusedMoE.forward_impl now takes (self, x,"),
    "function gone": (case(change="function gone"), "_block_until_follower_schedulers_exit"),
    "new layer argument": (case(change="new layer argument"), "FusedMoE is now given with_bias"),
    "Ray": (case("--use-ray"), "SGLang loads no plugin in the ranks that --use-ray starts"),
    "later node": (case(change="killed on a later node"), "this node has lost a rank"),
    "insisting": (
        case("--moe-runner-backend=triton", setting='{"experts": "plugin"}'),
        '"experts": "plugin" cannot take effect',
    ),
}
OTHERS = {
    "unset": case(setting=None),
    "pipeline": case("--pp-size=2"),
    "off": case(setting="0"),
    "two batches": case(setting=ENGINE, change="two batches"),
}


@pytest.fixture(scope="module")
def results(made_once):
    need_sglang()
    cases = {name: row[0] for name, row in (ON_CPU | REFUSED).items()} | OTHERS
    return results_in(made_once("sglang-layers", lambda folder: run_cases(cases, folder)))


def judge(ranks, given, transport, experts):
    assert not [rank["trace"] for rank in ranks if "failure" in rank]
    (line,) = (line for line in ranks[0]["log"] if " experts=" in line)
    assert f"transport={transport} " in line and experts in line
    phases = PHASES if transport != "local" else ["experts"]
    for rank in ranks:
        errors = rank["errors"] + rank["replays"] + rank["updated"]
        assert max(errors) < TOLERANCES[given["format"]], errors
        counts = totals(samples(rank["scrape"]), "phase_duration_seconds_count", by="phase")
        assert counts.keys() == {*phases} and min(counts.values()) > len(given["steps"])
    return line


@pytest.mark.parametrize("name", ON_CPU)
def test_a_block_is_right_before_and_after_an_update_of_its_weights(results, name):
    judge(results[name], *ON_CPU[name])


@pytest.mark.gpu
@pytest.mark.parametrize("name", served("cuda"))
def test_a_block_is_right_on_the_gpu_and_from_a_graph(tmp_path, name, record_property):
    given, *expected = served("cuda")[name]
    run_cases({name: given}, tmp_path)
    ranks = results_in(tmp_path)[name]
    line = judge(ranks, given, *expected)
    assert all(len(rank["replays"]) == 2 for rank in ranks)
    worst = max(max(rank["errors"] + rank["replays"] + rank["updated"]) for rank in ranks)
    record_property("summary", f"SGLang, {name}: off by at most {worst:.4f}; {line}")


def test_ranks_share_their_counts_where_sglang_alone_would_not(results):
    assert all(rank["shares_counts"] for rank in results["dp-lm-head"])


def test_a_pipelines_first_stage_needs_no_moe_layer(results):
    first, last = results["pipeline"]
    assert "failure" not in first, first
    judge([last], OTHERS["pipeline"], "local", "plugin (dense,")
    assert totals(samples(last["scrape"]), "info", ranks="2") == {"1": 1}


def test_it_warns_where_nothing_serves_the_metrics(results):
    assert any("no /metrics without --enable-metrics" in line for line in results["ep"][0]["log"])


def test_a_newer_release_loads_with_a_warning(results):
    assert any("SGLang 1.1.0 is untested" in line for line in results["newer"][0]["log"])


@pytest.mark.parametrize("name", REFUSED)
def test_a_load_stops_with_the_cause(results, name):
    (rank,) = results[name]
    assert REFUSED[name][1] in rank.get("failure", ""), rank
    assert rank["failure"].startswith(("LoadError: ep-plugin: ", "SystemExit: ep-plugin: "))


def test_without_the_setting_the_layer_is_sglangs(results):
    for (rank,) in (results["unset"], results["off"]):
        assert (rank["method"], rank["log"], rank["scrape"]) == (
            "UnquantizedFusedMoEMethod",
            [],
            None,
        )
        assert max(rank["errors"]) < TOLERANCES["bf16"]
        assert not [name for name in rank["modules"] if "seam" in name or "experts" in name]
    assert results["unset"][0]["modules"] == [
        *("ep_plugin", "ep_plugin.engines", "ep_plugin.engines.sglang")
    ]


def test_each_of_two_overlapping_batches_is_timed_by_phase(results):
    (rank,) = results["two batches"]
    assert max(rank.get("errors", [1])) < TOLERANCES["bf16"], rank
    found = samples(rank["scrape"])
    assert totals(found, "phase_duration_seconds_count", by="phase") == dict.fromkeys(PHASES, 8)
    # Each of four steps sleeps for 0.05 s in its first dispatch, and its second lasts for two.
    assert totals(found, "phase_duration_seconds_sum", by="phase")["dispatch"] >= 4 * 3 * 0.05

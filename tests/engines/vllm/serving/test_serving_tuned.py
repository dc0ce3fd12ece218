"""From `ep-plugin tune` to real `vllm serve`, with two ranks."""

import json

import pytest
from prometheus_client.parser import text_string_to_metric_families
from support import commands, serving
from support.serving import parallel

from integration.demo.agreement import MEDIAN_LIMIT

pytestmark = [pytest.mark.gpu, pytest.mark.vllm, pytest.mark.serve]
CAPACITY = 2048

# Any candidate beats this, so the verdicts do not hang on the GPU's speed.
CRAWLING = {phase: {"blocks": 1, "warps": 1} for phase in ("dispatch", "combine")}


@pytest.fixture
def profile(tiny, made_once):
    def tune(folder):
        options = (f"--model={tiny('v3')}", "--ranks=2", f"--tokens=256,{CAPACITY}", "--name=mine")
        outcome = commands.run(
            "tune", *options, f"--geometry={json.dumps(CRAWLING)}", f"--out={folder}"
        )
        assert outcome.status == 0, outcome.stderr

    return made_once("tuned-on-gpu", tune) / "profile.json"


def serve(model, profile, folder, *changes):
    """With the flags that `profiles export` gives. Returns the log, and each gauge's labels."""
    flags = commands.run("profiles", "export", profile, "--json").document["arguments"]
    run = serving.run(model, model, [*parallel(dp=2), *flags, *changes], folder)
    assert max(gap.median for gap in run.gaps.values()) <= MEDIAN_LIMIT
    samples = [s for family in text_string_to_metric_families(run.scrape) for s in family.samples]
    gauges = [s.labels for s in samples if s.name == "ep_plugin_profile_status"]
    names = ("ep_rank", "family", "outcome", "source", "differing", "capacities")
    return run.log, sorted(tuple(map(labels.get, names)) for labels in gauges)


def test_the_server_picks_up_a_tuned_profile(tiny, profile, tmp_path):
    log, gauges = serve(tiny("v3"), profile, tmp_path)
    assert "profile=hit family=ll capacity=512 settings=profile" in log
    assert f"profile=hit family=ht capacity={CAPACITY} settings=profile" in log
    assert gauges == [
        (rank, family, "hit", "profile", "", str(capacity))
        for rank in "01"
        for family, capacity in (("ht", CAPACITY), ("ll", 512))
    ]


def test_with_another_capacity_it_falls_back_and_says_why(tiny, profile, tmp_path):
    log, gauges = serve(tiny("v3"), profile, tmp_path, "--max-num-batched-tokens=384")
    assert "profile=miss family=ll capacity=384 settings=table" in log
    assert "has capacity 512, not 384; capacities on offer: 512" in log
    assert gauges == [(rank, "ll", "miss", "table", "capacity", "512") for rank in "01"]

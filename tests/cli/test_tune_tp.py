"""`ep-plugin tune --tp`: the search for tiles, its faults, and the choice of experts."""

import json
import shutil

import pytest
import torch
from support import commands, simulated_tiles
from support.commands import small_model

from ep_plugin.experts.backends import Batch
from ep_plugin.experts.backends.tiled import tiles_for
from ep_plugin.runtime.profiles.files import load_profile
from ep_plugin.tools.bench.experts.weights import Share
from ep_plugin.tools.tuner.descent import TileSpace
from ep_plugin.tools.workloads.models import Model
from ep_plugin.tuning.gpus import Gpu

pytestmark = pytest.mark.slow

FAULTS = {
    "aborts the compiler": "was ended by SIGKILL",
    "crashes": "was ended by SIGKILL",
    "hangs": "hung (--timeout 3)",
    "is wrong": "is off FP32",
    "does not compile": "PassManager::run failed",
    "is too large": "out of resource: shared memory",
    "spills": "it spills 3 register(s)",
}


def answer(outcome):
    assert outcome.status == 0, outcome.stderr
    return outcome.document


def shape(folder):
    return f"--model={small_model(folder)}", "--tp=2", "--capacity=4"


def tune(folder, *more, **plan):
    return simulated_tiles.run("tune", *shape(folder), f"--out={folder / 'mine'}", *more, **plan)


def exported(folder):
    path = folder / "mine" / "profile.json"
    config = answer(commands.run("profiles", "export", path, "--json"))["config"]
    return config, config.pop("additional-config")["ep_plugin"]


@pytest.fixture(scope="module")
def faulty():
    """Candidates of the first sweep, each of which would seem the fastest."""
    experts = Share(Model("slice", 256, 8, 2, 64), "bf16", 1).one(0, torch.device("cpu")).experts
    near = TileSpace(Gpu("cpu", "cpu"), "dense", 256, 64).neighbours(
        tiles_for(experts, Batch(4, 2, 8), torch.bfloat16)
    )
    others = (str(tiles) for tiles in near if tiles.down.warps != simulated_tiles.BEST_WARPS)
    return dict(zip(others, FAULTS, strict=False))


@pytest.fixture(scope="module")
def tuned(faulty, made_once):
    def make(folder):
        report = answer(tune(folder, "--timeout=3", faults=faulty, engine_us=88))
        (folder / "report").write_text(json.dumps(report))

    return made_once("tuned-for-tp", make)


def test_no_fault_of_a_candidate_ends_the_run_or_wins(tuned, faulty):
    (study,) = json.loads((tuned / "mine" / "samples.json").read_text())["studies"]
    assert len(faulty) == len(FAULTS) and study["dropped"].keys() == faulty.keys()
    for tiles, fault in faulty.items():
        assert FAULTS[fault] in study["dropped"][tiles]
    assert len({trial["pid"] for trial in study["trials"]}) == 3
    (point,) = json.loads((tuned / "report").read_text())["points"]
    assert point["accepted"] and point["gain_percent"] == pytest.approx(20)


def test_ours_win_only_with_the_tuned_tiles_and_export_pins_them(tuned):
    choice = json.loads((tuned / "report").read_text())["choice"]
    assert choice["timings"] == [{"rows": n, "plugin_us": 80, "engine_us": 88} for n in (1, 4)]
    config, options = exported(tuned)
    assert config == {"max-num-batched-tokens": 4, "tensor-parallel-size": 2}
    assert options["experts"] == choice["experts"] == "plugin"
    shown = commands.run("profiles", "show", tuned / "mine" / "profile.json").stdout
    assert "-tp 2" in shown and "experts=plugin (the plugin's measured 1.10x" in shown


def test_resolve_audit_and_compare_take_its_files(tuned):
    profile = f"--profile={tuned / 'mine' / 'profile.json'}"
    for more, outcome in (((), "hit"), (("--ep",), "miss"), (("--tp=4",), "miss")):
        args = ("profiles", "resolve", profile, "--gpu=cpu", *shape(tuned), *more, "--json")
        assert answer(commands.run(*args))["outcome"] == outcome
    audit = commands.run("profiles", "audit", tuned / "mine" / "expert_trials.csv", "--json")
    assert answer(audit)["accepted"] == 1
    compared = answer(simulated_tiles.run("compare", *shape(tuned), profile, "--tokens=2"))
    assert compared["accepted"] == 1 and compared["choice"] is None


def resumed(tuned, folder, change, *more, **plan):
    """From the samples of `tuned`, as if it had been interrupted before the choice."""
    document = json.loads((tuned / "mine" / "samples.json").read_text())
    document.update(awaits_choice=True, choice=None)
    change(document["studies"][0])
    (folder / "mine").mkdir()
    (folder / "mine" / "samples.json").write_text(json.dumps(document))
    return tune(folder, *more, **plan)


@pytest.mark.parametrize(
    ("plan", "experts", "text"),
    [
        ({"engine_us": 72}, "engine", "0.90x the speed of vLLM's StandIn"),
        ({"engine_us": "crashes"}, None, "none are chosen: the GPU's process was ended"),
        ({"engine_us": "is wrong"}, None, "none are chosen: StandIn (default): in bf16"),
        ({"engine_us": 90, "faults": {"*": "is wrong"}}, "engine", "the plugin's fail: "),
    ],
)
def test_the_other_outcomes_of_the_choice(tuned, tmp_path, plan, experts, text):
    report = answer(resumed(tuned, tmp_path, lambda study: None, **plan))
    assert text in (report["choice"]["reason"] if experts else " ".join(report["notes"]))
    assert exported(tmp_path)[1].get("experts") == experts


def test_a_candidate_that_fails_in_a_trial_gives_way_to_the_next(tuned, tmp_path):
    (point,) = json.loads((tuned / "report").read_text())["points"]
    tiles = point["candidate"]["tiles"].values()
    faults = {"/".join("x".join(map(str, tile.values())) for tile in tiles): "crashes"}
    outcome = resumed(tuned, tmp_path, lambda s: s["trials"].pop(), faults=faults, engine_us=90)
    (second,) = answer(outcome)["points"]
    assert second["candidate"] != point["candidate"] and len(second["trials"]) == 3


def test_if_the_tables_tiles_fail_the_engines_experts_are_kept_unless_ours_are_asked_for(tmp_path):
    plan = {"faults": {"*": "does not compile"}, "engine_us": 90}
    report = answer(tune(tmp_path, "--ep", **plan))
    assert not report["points"] and "PassManager" in report["choice"]["reason"]
    config, options = exported(tmp_path)
    assert config["enable-expert-parallel"] and options["experts"] == "engine"
    (entry,) = load_profile(tmp_path / "mine" / "profile.json").entries
    assert (entry.key.experts_per_rank, entry.experts[0].intermediate) == (4, 128)
    shutil.rmtree(tmp_path / "mine")
    assert "PassManager" in tune(tmp_path, "--experts=plugin", **plan).error(1)


@pytest.mark.parametrize(
    ("fault", "text"),
    [
        ("runs out of memory", "out of memory"),
        ("crashes", "SIGKILL before it finished. Memory may have run out."),
        ("hangs", "hung (--startup-timeout 5). If the machine is only slow, raise that option."),
    ],
)
def test_a_full_or_slow_machine_stops_the_run_and_pins_no_experts(tmp_path, fault, text):
    limit = ["--startup-timeout=5"] * (fault == "hangs")
    outcome = tune(tmp_path, *limit, faults={"*": fault}, engine_us=90)
    assert text in outcome.error(1)
    assert not (tmp_path / "mine" / "profile.json").exists()
    if limit:  # which the same run may now leave out
        assert answer(tune(tmp_path, engine_us=90))["choice"]["experts"] == "plugin"


@pytest.mark.parametrize(
    ("args", "text"),
    [
        (["tune", "--ep"], "--ep goes with --tp"),
        (["tune", "--tp=2", "--ranks=2"], "Give one of them"),
        (["tune", "--tp=2", "--search=qp"], "only tiles are tuned"),
        (["tune", "--tp=2", "--wire=fp8"], "Leave --transport and --wire out"),
        (["tune", "--tp=32", "--model=r1"], "Add --ep, or choose --tp from [1, 2, 4, 8, 16]"),
        (["compare", "--tp=2", "--candidate={}"], "With --tp, give --profile"),
    ],
)
def test_bad_input_is_refused(args, text, tmp_path):
    assert text in commands.run(*args, f"--out={tmp_path}", "--json").error(2)


@pytest.mark.gpu
@pytest.mark.vllm
def test_on_a_gpu_that_counts_as_unmeasured(tmp_path):
    model = small_model(tmp_path, hidden_size=1024, moe_intermediate_size=1024)
    args = (f"--model={model}", "--tp=4", "--tokens=256", f"--out={tmp_path / 'mine'}", "--json")
    report = answer(commands.run("tune", *args, EP_PLUGIN_HOPPER="0"))
    assert [point["part"] for point in report["points"]] == ["experts"]
    assert [timing["rows"] for timing in report["choice"]["timings"]] == [1, 4, 16, 64, 256]
    (study,) = json.loads((tmp_path / "mine" / "samples.json").read_text())["studies"]
    assert len(study["searched"]) >= 8 and "off FP32" not in str(study["dropped"])
    assert exported(tmp_path)[1]["experts"] == report["choice"]["experts"]

"""`ep-plugin tune` and `compare` as a user runs them: on the stand-in for MORI with a simulated
clock, and on a GPU."""

import json
import os
import shutil
from itertools import groupby
from unittest import mock

import msgspec
import pytest
from support import commands, simulated
from support.commands import finish, on_hosts, small_model, started
from support.mori_stand_in import VARIABLE
from support.profiles import MI308X

from ep_plugin.errors import InputError
from ep_plugin.options import Options
from ep_plugin.runtime.profiles.files import load_profile
from ep_plugin.tools.ranks import world as worlds
from ep_plugin.tools.tuner.evidence import Evidence
from ep_plugin.tools.tuner.expert_tiles import ExpertTiles
from ep_plugin.tools.tuner.folder import Folder
from ep_plugin.tools.tuner.outcome import judged
from ep_plugin.tools.workloads.models import PRESETS
from ep_plugin.tuning import Launch, resolve

pytestmark = pytest.mark.slow

gpu = pytest.mark.gpu
QUICK = ("--device=cpu", "--warmup=1", "--rounds=2", "--json")
MORIS_DEFAULT = {"blocks": 96, "rdma_blocks": 64, "warps": 8}
SMALL = {"blocks": 32, "rdma_blocks": 16, "warps": 8}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    if not os.environ.get(VARIABLE):
        pytest.skip("no amd-mori wheel; integration/toolchains/mori.sh unpacks it")
    return f"--model={small_model(tmp_path_factory.mktemp('model'))}"


def run(*args, variables=(), **plan):
    planted = json.dumps(plan, default=str)
    with started(*simulated.SCRIPT, *args, *QUICK, PLANTED=planted, **dict(variables)) as process:
        return finish(process)


def answer(outcome):
    assert outcome.status == 0, outcome.stderr
    return outcome.document


def launches(log):
    return [json.loads(line) for line in log.read_text().splitlines()]


# Fewer blocks gain 10% at 4 tokens, and nothing at 16. The grid's first candidate is the slowest.
RULES = [({"blocks": 32, "tokens": 4, "phase": "dispatch"}, 0.8), ({"blocks": 64}, 3)]
GRID = '--grid={"dispatch": {"blocks": [64, 32], "rdma_blocks": 16}}'


@pytest.fixture(scope="module")
def tuned(model, made_once):
    """A run of two points that is interrupted in its search, and then resumed."""

    def make(folder):
        args = ("tune", model, "--capacity=16", GRID, f"--out={folder / 'mine'}")
        stopped = run(*args, rules=RULES, stop_at={"tokens": 4})
        assert stopped.error(130) == "stopped by SIGINT."
        assert [path.name for path in (folder / "mine").iterdir()] == ["samples.json"]
        resumed = run(*args, rules=RULES, log=folder / "log")
        answer(resumed)
        (folder / "stdout").write_text(resumed.stdout)
        (folder / "stderr").write_text(resumed.stderr)

    return made_once("tuned", make)


def test_the_reference_is_what_was_built_when_the_shape_misses_the_table(tuned):
    decode, prefill = json.loads((tuned / "stdout").read_text())["points"]
    for point in (decode, prefill):
        assert point["reference"] == {
            "dispatch": MORIS_DEFAULT,
            "combine": MORIS_DEFAULT,
            "num_qp": 2,
        }
        assert point["reference_source"] == "default"
        assert point["reference_us"] == pytest.approx(
            200, rel=0.02
        )  # the first candidate takes 400
        assert point["candidate"]["dispatch"] == SMALL
    assert decode["accepted"] and decode["gain_percent"] == pytest.approx(10, abs=1.5)
    assert not prefill["accepted"] and "paired" in prefill["failed_gates"]


def test_a_rejected_range_keeps_the_lookup_and_an_accepted_one_stays_in_its_range(tuned):
    profile = load_profile(str(tuned / "mine" / "profile.json"))
    (entry,) = profile.entries
    settings, lookup = resolve(entry.key, [], profile).settings, resolve(entry.key, []).settings
    assert (profile.name, entry.key.capacity) == ("mine", 16)
    assert settings.bucket(1).dispatch == settings.bucket(4).dispatch == Launch(**SMALL)
    assert settings.bucket(5) == settings.bucket(16) == lookup.bucket(16)


def test_a_resumed_run_repeats_no_finished_point_and_says_how_long_is_left(tuned):
    first_candidate = {e["tokens"] for e in launches(tuned / "log") if e["blocks"] == 64}
    assert first_candidate - {0} == {4}
    stderr = (tuned / "stderr").read_text()
    assert "is resumed" in stderr and " left: trial " in stderr


def test_each_trial_has_a_fresh_process_alternating_pairs_and_then_one_op_alive(tuned):
    seen = [e for e in launches(tuned / "log") if e["phase"] == "dispatch" and e["tokens"] == 4]
    _, *trials = [list(own) for _, own in groupby(seen, key=lambda launch: launch["pid"])]
    assert len(trials) == 3
    orders = []
    for own in trials:
        # Building a side makes three rounds of checks, and a run has three rounds.
        blocks, alive = ([launch[name] for launch in own[::3]] for name in ("blocks", "alive"))
        first, second = blocks[2:4]
        assert blocks[2:12] == ([first, second, second, first] * 3)[:10] and first != second
        assert blocks[12:] == [second, second, first, first]
        assert alive[2:] == [2] * 10 + [1] * 4
        orders.append(first)
    assert orders == [96, 32, 96]


def test_the_files_agree_with_an_audit(tuned):
    folder, report = tuned / "mine", json.loads((tuned / "stdout").read_text())
    names = {"samples.json", "provenance.json", "trials.csv", "profile.json", "plot.png"}
    assert {path.name for path in folder.iterdir()} == names
    audit = answer(commands.run("profiles", "audit", folder / "trials.csv", "--json"))
    fields = ("tokens", "accepted", "failed_gates", "gain_percent")
    for ours, theirs in zip(report["points"], audit["points"], strict=True):
        assert [ours[name] for name in fields] == [theirs[name] for name in fields]
    where = json.loads((folder / "provenance.json").read_text())["provenance"]
    assert (where["gpu"], where["mori"], where["seeds"]) == ("stand-in", "1.2.4", [0])
    assert where["fabric"].startswith("RDMA, 2 host")


@pytest.mark.parametrize(
    ("args", "variables", "text"),
    [
        (["--seed=1"], {}, "--seed 0, not 1"),
        ([], {"MORI_EP_COMB_GEOM": "8,4,4"}, "holds a run with the reference 96(64 RDMA)x8/96"),
    ],
)
def test_a_finished_folder_is_not_taken_over(tuned, model, tmp_path, args, variables, text):
    folder = shutil.copytree(tuned / "mine", tmp_path / "mine")
    (folder / "profile.json").write_text("edited")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    args = ("tune", model, "--capacity=16", GRID, *args, f"--out={folder}")
    assert text in run(*args, variables=variables).error(2)
    assert before == {path: path.read_bytes() for path in folder.iterdir()}


def test_a_profile_that_differs_from_a_finished_runs_is_kept_and_named(tuned, model, tmp_path):
    """An earlier version may have drawn wider ranges from the same evidence."""
    path = shutil.copytree(tuned / "mine", tmp_path / "mine") / "profile.json"
    path.write_text(edited := path.read_text().replace('"min_tokens": 1,', '"min_tokens": 2,'))
    outcome = run("tune", model, "--capacity=16", GRID, f"--out={path.parent}")
    assert outcome.status == 0 and path.read_text() == edited
    assert "profile.json is not what this run would write" in " ".join(outcome.document["notes"])


@pytest.mark.parametrize(
    ("name", "content", "text"),
    [
        ("profile.json", "{}", "would be overwritten"),
        ("samples.json", '{"format_version": 1, "ask', "cannot be resumed"),
        ("samples.json", '{"format_version": 2}', "Upgrade"),
    ],
)
def test_files_that_cannot_be_resumed_are_kept(tmp_path, name, content, text):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=text):
        Folder(tmp_path).resume(None, print)
    assert (tmp_path / name).read_text() == content


def test_one_run_at_a_time(tmp_path):
    folder = Folder(tmp_path / "new")
    with folder.claimed(), pytest.raises(InputError, match="another run"), folder.claimed():
        pass


def test_overrides_are_the_reference_and_outlive_a_rejection(model, tmp_path):
    """MORI's variable would also win over the candidate, if it were left set."""
    args = ("tune", model, "--tokens=4", "--capacity=8", "--format=fp8", f"--out={tmp_path}")
    args += ('--geometry={"num_qp": 4}', '--grid={"combine": {"warps": 4}}', "--experts=plugin")
    variables = {"MORI_EP_COMB_GEOM": "32,16,8"}
    (point,) = answer(run(*args, variables=variables, rules=[({"warps": 4}, 1.5)]))["points"]
    assert point["reference"] == {"dispatch": MORIS_DEFAULT, "combine": SMALL, "num_qp": 4}
    assert point["reference_source"] == "override"
    assert point["gain_percent"] == pytest.approx(-25, abs=3) and not point["accepted"]
    profile = load_profile(str(tmp_path / "profile.json"))
    assert profile.provenance.experts == "plugin"
    (bucket,) = resolve(profile.entries[0].key, [], profile).settings.buckets
    assert (bucket.combine, bucket.num_qp, profile.entries[0].key.wire) == (
        Launch(**SMALL),
        4,
        "fp8",
    )


def test_the_qp_count_alone_on_two_hosts_under_torchrun(model, tmp_path):
    rules = json.dumps({"rules": [({"num_qp": 4}, 0.8), ({"num_qp": 8}, 0.798)]})
    args = ("tune", model, "--capacity=4", "--search=qp", f"--out={tmp_path}", *QUICK)
    first, second = on_hosts(2, 1, *args, planted=rules, script=simulated.SCRIPT)
    assert (second.status, second.stdout) == (0, ""), second.stderr
    (point,) = answer(first)["points"]
    assert point["accepted"] and point["candidate"] == point["reference"] | {"num_qp": 4}


def test_a_verdict_does_not_reach_far_smaller_steps(tuned):
    evidence = msgspec.json.decode((tuned / "mine" / "samples.json").read_bytes(), type=Evidence)
    study = evidence.studies[0]
    for tokens, first in ((4, 1), (16, 5), (1024, 257)):
        study.point = msgspec.structs.replace(study.point, min_tokens=1, tokens=tokens)
        assert judged(study).min_tokens == first


@pytest.mark.parametrize(("experts", "ours"), [("auto", False), ("plugin", True)])
def test_on_rocm_the_wire_and_the_tiles_follow_the_experts_that_may_run(monkeypatch, experts, ours):
    monkeypatch.setenv("VLLM_ROCM_USE_AITER", "1")
    monkeypatch.setattr(worlds, "describe", lambda _: MI308X)
    monkeypatch.setattr(worlds, "connect", connect := mock.Mock())
    monkeypatch.setattr(ExpertTiles, "_bench", mock.Mock(no_tiles=None))
    local_ranks = mock.Mock()
    world, model = local_ranks.world, PRESETS["r1"]
    world.options, world.device.type, world.ranks.size = Options(experts=experts), "cuda", 2
    world.from_rank_0, local_ranks.setup.workload.model = lambda action: action(), model

    world.kernels = lambda *asked: worlds.CommWorld.kernels(world, *asked)
    worlds.CommWorld.connect(world, world.options, model, 4, [], tuple)
    assert connect.call_args.args[6] is ours  # AITER takes no FP8 wire
    assert ExpertTiles(None, local_ranks, "fp8").why_not() is None
    world.options = Options(experts="engine")
    assert "give --experts plugin" in ExpertTiles(None, local_ranks, "fp8").why_not()


def test_compare_takes_its_candidate_from_a_profile(tuned, model):
    args = ("compare", model, "--capacity=16", f"--profile={tuned / 'mine' / 'profile.json'}")
    (point,) = answer(run(*args, "--tokens=4", rules=RULES))["points"]
    assert point["accepted"] and point["candidate"]["dispatch"] == SMALL


def test_any_transport_can_be_compared_with_itself():
    (point,) = answer(commands.run("compare", "--candidate={}", "--tokens=1", *QUICK))["points"]
    assert point["candidate"] == point["reference"] and len(point["trials"]) == 3


@pytest.mark.parametrize(
    ("args", "text"),
    [
        (["compare", '--candidate={"dispatch": {"blocks": 81}}'], "80 blocks at most"),
        (["compare", '--candidate={"combine": {"blocks": 32}}'], "rdma_blocks (64) must be under"),
        (["compare", "--profile=mi308x-thor2-ep16"], "no candidate for 64 tokens"),
    ],
)
def test_a_candidate_that_cannot_be_tried_is_refused(model, args, text):
    assert text in run(*args, model).error(2)


@pytest.mark.parametrize(
    ("args", "text"),
    [
        (["compare"], "either --candidate or --profile"),
        (["compare", '--candidate={"num_qp": [1, 2]}'], "has a list"),
        (["tune", '--grid={"block": 4}'], "unknown field `block`"),
        (["tune", "--grid={}", "--search=qp"], "Give one of them"),
        (["tune", "--grid={}", "--format=int3"], "--format 'int3' is unknown"),
        (["tune", "--capacity=4"], "the collective transport has no launch settings"),
    ],
)
def test_bad_input_is_refused(args, text, tmp_path):
    assert text in commands.run(*args, f"--out={tmp_path}", *QUICK).error(2)


@gpu
def test_tuning_on_a_gpu_gives_a_profile_that_loads(tmp_path):
    # Hopper's own kernels, which have no tiles, need a multiple of 256.
    shape = (f"--model={small_model(tmp_path, hidden_size=1152)}", "--ranks=2", "--capacity=64")
    out = tmp_path / "tuned"
    args = ("--tokens=64", "--experts=plugin", f"--out={out}", "--json")
    report = answer(commands.run("tune", *shape, *args))
    assert [point["part"] for point in report["points"]] == ["transport", "experts"]
    studies = json.loads((out / "samples.json").read_text())["studies"]
    tried = [each["choice"] for each in studies[0]["searched"]]
    assert (
        max(choice[phase]["blocks"] for choice in tried for phase in ("dispatch", "combine")) <= 80
    )
    assert len({trial["pid"] for trial in studies[0]["trials"]}) == 3
    bench = ("bench", "dispatch", *shape, "--tokens=64", f"--profile={out / 'profile.json'}")
    (row,) = answer(commands.run(*bench, "--json"))["rows"]
    assert (row["source"] == "profile") == report["points"][0]["accepted"]

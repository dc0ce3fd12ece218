"""The folder of a tuning run: what the user has changed in it, and what release 0.1.0 stored.

`data/tuned_by_0_1_0` was written by that release, on the stand-in for MORI, with the command in
the last test.
"""

import json
import os
import shutil
from pathlib import Path

import msgspec
import pytest
import torch
from msgspec.structs import replace
from support import simulated
from support.commands import finish, small_model, started
from support.mori_stand_in import VARIABLE

from ep_plugin.errors import InputError
from ep_plugin.runtime.profiles.files import load_profile
from ep_plugin.tools.files import write_atomically
from ep_plugin.tools.tuner import folder as module
from ep_plugin.tools.tuner.evidence import Evidence, KernelConfig
from ep_plugin.tools.tuner.folder import Folder
from ep_plugin.tools.tuner.gates import judge
from ep_plugin.tools.tuner.trials import read_trials
from ep_plugin.tuning import environment
from ep_plugin.tuning.settings import Tile, Tiles
from ep_plugin.version import version_of

STORED = Path(__file__).parents[1] / "data" / "tuned_by_0_1_0"
RESULTS = ("trials.csv", "provenance.json", "profile.json", "plot.png")


def stored():
    return msgspec.json.decode((STORED / "samples.json").read_bytes(), type=Evidence)


def planned():
    """What a later version plans for the same command."""
    evidence = stored()
    evidence.provenance = replace(
        evidence.provenance, ep_plugin="9.0", commit=None, experts="plugin"
    )
    (study,) = evidence.studies
    study.point = replace(study.point, key=replace(study.point.key, gpu="a better name"))
    evidence.asked |= {"--new": 1, "--model": evidence.asked["--model"] | {"new": 1}}
    return evidence


def contents(path):
    return {file.name: file.read_bytes() for file in path.iterdir()}


def change_samples(path, change):
    document = json.loads((path / "samples.json").read_text())
    change(document)
    (path / "samples.json").write_text(json.dumps(document))


def run_again(path):
    evidence = Folder(path).resume(planned(), lambda _: None)
    return Folder(path).publish(evidence, "small", load_profile(STORED / "profile.json"))


@pytest.fixture
def finished(tmp_path):
    path = shutil.copytree(STORED, tmp_path / "released")
    (path / "plot.png").write_bytes(b"drawn on")
    return path


@pytest.fixture
def interrupted(tmp_path):
    (path := tmp_path / "released").mkdir()
    shutil.copy(STORED / "samples.json", path)
    change_samples(path, lambda document: document["studies"][0]["trials"].pop())
    return path


def test_a_stored_run_audits_to_the_verdict_of_its_samples():
    (trials,) = read_trials(STORED / "trials.csv").values()
    assert judge(trials) == judge(stored().studies[0].times())
    assert judge(trials).accepted and round(judge(trials).gain_percent, 1) == 9.8


@pytest.mark.parametrize("name", [None, *RESULTS])
def test_only_what_is_missing_is_written(finished, name):
    before = contents(finished)
    if name:
        (finished / name).unlink()
    files, changed = run_again(finished)
    assert {file.name for file in files} == before.keys() and not changed
    after = contents(finished)
    assert after.pop("plot.png").startswith(b"\x89PNG" if name == "plot.png" else b"drawn on")
    if name == "profile.json":  # the release laid it out otherwise
        assert json.loads(after.pop(name)) == json.loads(before[name])
    assert after.items() <= before.items()


def test_every_edit_of_a_finished_run_is_kept(finished):
    table, provenance = finished / "trials.csv", finished / "provenance.json"
    table.write_text(table.read_text().replace("\n", ",remark\n"))
    provenance.write_text(provenance.read_text().replace("stand-in", "rack 7's"))
    change_samples(finished, lambda document: document.update(remark="mine"))
    for path in (finished / "samples.json", finished / "profile.json"):  # as Notepad saves them
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    before = contents(finished)
    assert run_again(finished)[1] == [provenance, table]
    assert contents(finished) == before
    assert read_trials(table) == read_trials(STORED / "trials.csv")


@pytest.mark.parametrize("name", RESULTS)
def test_a_file_in_the_way_of_an_unfinished_run_is_named_before_it_measures(interrupted, name):
    (interrupted / name).write_text("mine")
    with pytest.raises(InputError, match=f"{name} would be overwritten"):
        run_again(interrupted)


def test_a_key_that_resuming_would_lose_is_named(interrupted):
    change_samples(interrupted, lambda document: document["studies"][0].update(remark="mine"))
    with pytest.raises(InputError, match="the key 'remark', which resuming would lose"):
        run_again(interrupted)


def test_another_version_resumes_and_says_so_but_another_system_does_not(interrupted):
    folder = Folder(interrupted)
    for _ in range(2):
        folder.save(evidence := folder.resume(planned(), print))
    assert evidence.studies[0].trials == stored().studies[0].trials[:2]
    (note,) = evidence.notes
    assert "begun by ep-plugin 0.1.0 (bdd3d8cf1632), and resumed by 9.0" in note
    change_samples(interrupted, lambda document: document["provenance"].update(torch="\x1b[2J\n"))
    with pytest.raises(InputError, match=r"holds a run with torch \\x1b\[2J\\n, not"):
        folder.resume(planned(), print)


def test_a_gpu_may_get_a_better_name_only_from_another_version(interrupted):
    change_samples(interrupted, lambda d: d["provenance"].update(gpu="AMD Radeon Graphics"))
    folder = Folder(interrupted)
    folder.save(evidence := folder.resume(planned(), print))
    assert evidence.studies[0].point.key.gpu == "a better name"
    change_samples(interrupted, lambda d: _study(d)["point"]["key"].update(gpu="a partition"))
    with pytest.raises(InputError, match="other hosts, GPUs or points"):
        folder.resume(planned(), print)


def with_tiles(evidence, tile, **fields):
    """Its study once more, as one of the tiles."""
    (study,), choice = evidence.studies, KernelConfig(tiles=Tiles(tile, tile))
    point = replace(study.point, part="experts", reference=choice)
    tiles = replace(study, **{"point": point, "searched": [], "candidate": choice} | fields)
    return replace(evidence, studies=[study, tiles], expert_format="fp8_block")


@pytest.mark.parametrize("trials", [3, 1])
def test_a_run_opens_although_the_built_in_tiles_have_changed(tmp_path, trials):
    folder, done = Folder(tmp_path), stored().studies[0].trials
    folder.save(saved := with_tiles(stored(), Tile(64, 64, 128, 8, 2), trials=done[:trials]))
    plan = with_tiles(planned(), Tile(32, 64, 128, 4, 2), trials=[], candidate=None)
    evidence = folder.resume(plan, print)
    if trials == 3:
        assert evidence == saved
    else:
        assert evidence.of("transport")[0].trials == done
        assert evidence.of("experts") == plan.of("experts")
        assert "the tiles are tuned again" in evidence.notes[0]


def test_tiles_that_are_no_longer_tuned_by_default_are_named(interrupted):
    change_samples(interrupted, lambda document: document.update(expert_format="dense"))
    with pytest.raises(InputError, match="--experts plugin"):
        run_again(interrupted)


def test_a_run_without_tiles_is_resumed_by_a_version_that_would_tune_them(interrupted):
    evidence = planned()
    (study,) = evidence.studies
    evidence.studies = [study, replace(study, point=replace(study.point, part="experts"))]
    evidence.expert_format, evidence.awaits_choice = "dense", True
    resumed = Folder(interrupted).resume(evidence, print)
    assert not resumed.awaits_choice and [len(each.trials) for each in resumed.studies] == [2]


def _study(document):
    return document["studies"][0]


def _alone(document):
    return _study(document)["trials"][1]["alone"]


@pytest.mark.parametrize(
    ("change", "text"),
    [
        (lambda d: d["studies"].clear(), "no studies"),
        (lambda d: _study(d).update(candidate=None), "trials of no candidate"),
        (lambda d: _study(d)["candidate"].pop("combine"), "only one of dispatch and combine"),
        (lambda d: _study(d)["point"].update(part="experts"), "no expert_format"),
        (lambda d: _study(d)["trials"][0]["pairs"].clear(), "runs or rounds are missing"),
        (lambda d: _alone(d)["candidate"].clear(), "trial 2 of transport at 4 tokens, runs or"),
        (lambda d: _alone(d)["candidate"][0].pop(), "runs or rounds are missing"),
        (lambda d: _alone(d).update(candidate=[[1, -1], [1, 1]]), "an impossible time"),
        (lambda d: _alone(d).update(candidate=[[1e308] * 2] * 2), "an impossible time"),
        (lambda d: _alone(d).update(reference=[[0, 0]] * 2), "reference_total_us is impossible"),
    ],
)
def test_samples_that_no_run_can_have_measured_are_refused(finished, change, text):
    change_samples(finished, change)
    with pytest.raises(InputError, match=rf"samples\.json cannot be resumed \(.*{text}"):
        run_again(finished)


def _zeros(path):
    with path.open("wb") as file:
        file.truncate(4 * module.MAX_BYTES)


def _nested(path):
    path.write_text('{"format_version": 1, "asked": {"a": ' + "[" * 100_000)


@pytest.mark.parametrize(
    ("name", "make", "text"),
    [
        ("samples.json", _zeros, "too large, at over 1 GB"),
        ("samples.json", os.mkfifo, "not a regular file"),
        ("samples.json", _nested, "cannot be resumed"),
        *[("profile.json", make, None) for make in (_zeros, os.mkfifo, Path.mkdir)],
        *[("trials.csv", make, None) for make in (_zeros, os.mkfifo, Path.mkdir)],
    ],
)
def test_no_file_is_read_without_end(finished, name, make, text):
    (finished / name).unlink()
    make(finished / name)
    if text is None:
        assert run_again(finished)[1] == [finished / name]
    else:
        with pytest.raises(InputError, match=text):
            run_again(finished)


def test_a_link_and_the_permissions_outlive_a_write(tmp_path):
    link, target = tmp_path / "link", tmp_path / "target"
    target.touch(0o600)
    link.symlink_to(target)
    write_atomically(link, b"new")
    assert link.is_symlink() and target.stat().st_mode & 0o777 == 0o600
    assert contents(tmp_path) == {"link": b"new", "target": b"new"}
    with pytest.raises(InputError, match="cannot be written"):
        write_atomically(tmp_path / ("x" * 300), b"")


def test_tune_finishes_the_run_that_the_release_began(interrupted, tmp_path):
    if not os.environ.get(VARIABLE):
        pytest.skip("no amd-mori wheel; integration/toolchains/mori.sh unpacks it")

    def as_if_on_this_system(document):
        triton = version_of("triton", "triton-rocm", "pytorch-triton-rocm", "pytorch-triton")
        document["provenance"].update(torch=str(torch.__version__), triton=triton)
        document["provenance"].update(cuda=torch.version.cuda, rocm=environment.rocm_version())
        document["notes"].append("\x1b[2J")

    change_samples(interrupted, as_if_on_this_system)
    model = small_model(tmp_path).rename(tmp_path / "=1+1")
    args = ("tune", f"--model={model}", "--capacity=4", f"--out={interrupted}", "--device=cpu")
    args += ('--grid={"dispatch": {"blocks": 32, "rdma_blocks": 16}}', "--warmup=1", "--rounds=2")
    rules = json.dumps({"rules": [({"blocks": 32, "phase": "dispatch"}, 0.8)]})
    with started(*simulated.SCRIPT, *args, PLANTED=rules) as process:
        outcome = finish(process)
    assert outcome.status == 0, outcome.stderr
    assert "1 of 1 accepted" in outcome.stdout and r"note: \x1b[2J" in outcome.stdout
    assert "\n'=1+1," in (interrupted / "trials.csv").read_text()
    ((point, trials),) = read_trials(interrupted / "trials.csv").items()
    (before,) = read_trials(STORED / "trials.csv").values()
    assert (point.model, trials[:2], len(trials)) == ("=1+1", before[:2], 3)

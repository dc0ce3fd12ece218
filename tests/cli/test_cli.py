"""`ep-plugin` as a user runs it: exit status, streams, torchrun, and ranks that fail."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support.commands import COMMAND, finish, on_hosts, run, started, wait_for_line

from ep_plugin.options import Options
from ep_plugin.tools.check.strict import default_tokens

QUICK = ("check", "--device=cpu", "--tokens=9", "--json")
NO_GPU = {"CUDA_VISIBLE_DEVICES": "-1", "HIP_VISIBLE_DEVICES": "-1"}
TORCHRUN = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "4"}
TORCHRUN |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}


def passed(outcome):
    assert outcome.status == 0, outcome.stderr
    report = outcome.document
    assert report["ok"] is True and report["error"] is None
    assert all(row["steps"] == 8 * report["rounds"] for row in report["rows"])
    return report


@pytest.mark.parametrize(
    ("args", "status", "text"),
    [
        (["--version"], 0, "ep-plugin 0."),
        ([], 0, "check"),
        (["check", "--help"], 0, "ranks"),
        (["check"], 2, "needs torch 2.11"),
    ],
)
def test_without_torch(args, status, text):
    script = "import sys; sys.modules['torch'] = None; import ep_plugin.__main__"
    with started("-c", script, *args) as process:
        outcome = finish(process)
    assert outcome.status == status and text in outcome.stdout + outcome.stderr


def test_the_installed_script_with_no_option():
    script = Path(sys.executable).with_name("ep-plugin")
    done = subprocess.run(
        [script, "check"], env=os.environ | NO_GPU, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[-1].startswith("ok: collective with bf16, v2-lite on 2 rank(s)")
    assert "transport=collective (the ranks are on CPUs)" in done.stderr


def test_one_rank_checks_local():
    report = passed(run(*QUICK, "--ranks=1", "--rounds=2"))
    assert (report["transport"], report["experts_per_rank"]) == ("local", [64])


def test_default_tokens_reach_both_families_and_fill_a_given_capacity():
    assert {100, 101} < set(default_tokens(Options(ll_max_tokens=100), None, on_gpus=True))
    assert default_tokens(Options(), 64, on_gpus=True) == (1, 7, 64)


@pytest.mark.parametrize(
    ("args", "variables", "text"),
    [
        (["--model=r2"], {}, "Give a preset (v2-lite, r1, v4-flash, v4-pro)"),
        (["--ranks=0"], {}, "--ranks 0 cannot be started. Give 1 to"),
        (["--ranks=65"], {}, "more than the model's 64 experts"),
        (["--ranks=2"], TORCHRUN, "--ranks 2, but torchrun started 4. Leave --ranks out."),
        (["--ranks=2", "--transport=local"], {}, "local needs one rank, not 2"),
        (["--ranks=1", "--transport=peer"], {}, "peer needs two ranks or more, not 1"),
        (["--wire=fp2"], {}, "'fp8'"),
        (["--tokens=4,-1"], {}, "An example: --tokens 1,64,513"),
        (["--tokens=0"], {}, "would send nothing"),
        (["--tokens=9", "--capacity=8"], {}, "--tokens 9 is over --capacity 8"),
        (["--timeout=0"], {}, "timeout_s"),
        (["--geometry=32"], {}, "geometry"),
        (['--geometry={"dispatch": {"block": 1}}'], {}, "Its keys are blocks, warps, rdma_blocks"),
        (["--device=cuda"], NO_GPU, "sees no GPU"),
    ],
)
def test_bad_input_is_refused(args, variables, text):
    assert text in run("check", "--json", *args, **variables).error(status=2)


def test_a_transport_that_does_not_fit_is_refused():
    error = run(*QUICK, "--transport=peer").error(status=1)
    assert 'the ranks are on CPUs. Use "auto".' in error


def test_a_wrong_scale_fails_the_command():
    outcome = run(*QUICK, "--wire=fp8", "--ranks=3", planted="wrong_scale")
    assert "dispatch is wrong on rank 1: scales[1] of token" in outcome.error(status=1)
    mismatch = outcome.document["mismatch"]
    assert mismatch["case"] == {"tokens": 9, "round": 0, "routing": "own-node", "experts": "scaled"}
    assert (mismatch["receiver"], mismatch["source"], mismatch["field"]) == (1, 0, "scales")


@pytest.mark.parametrize(
    ("fault", "args", "text"),
    [
        ("dies", [], "rank 1 was ended by SIGKILL"),
        ("raises", [], "rank 1 failed with KeyError at planted.py"),
        ("stops", ["--timeout=3"], "No word came from rank 1."),
        ("hangs", ["--timeout=1", "--ranks=1"], "rank 0 hung (--timeout 1)"),
    ],
)
@pytest.mark.slow
def test_a_lost_rank_ends_the_command(fault, args, text):
    assert text in run(*QUICK, *args, planted=fault).error(status=1)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_leaves_no_rank_behind(number):
    with started(*COMMAND, *QUICK, "--rounds=10000") as process:
        wait_for_line(process, "[1/")
        start = time.monotonic()
        (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)
        outcome = finish(process)
    assert time.monotonic() - start < 20
    if number == signal.SIGINT:
        assert outcome.error(status=130) == "stopped by SIGINT."


def test_two_hosts_under_torchrun():
    first, second = on_hosts(2, 2, *QUICK, "--model", "r1", "--ranks", "4")
    report = passed(first)
    assert (second.status, second.stdout) == (0, "")
    assert (report["ranks"], report["hosts"], report["wire"]) == (4, 2, "fp8")
    assert report["transport"] == "collective"
    assert report["reason"].startswith("the ranks are on 2 hosts, and ")
    assert report["connection"] in first.stderr


def test_a_fault_on_the_second_host_fails_both():
    first, second = on_hosts(2, 1, *QUICK, planted="swapped_return")
    assert first.status and second.status and second.stdout == ""
    assert first.document["ok"] is False and first.document["mismatch"]["phase"] == "combine"
    assert first.messages == second.messages == [f"ep-plugin: {first.document['error']}"]


@pytest.mark.gpu
@pytest.mark.parametrize("wire", ["bf16", "fp8"])
def test_peer_on_eight_ranks(wire):
    report = passed(run("check", "--model=r1", "--ranks=8", f"--wire={wire}", "--json"))
    assert (report["transport"], report["wire"]) == ("peer", wire)
    families = {row["tokens"]: row["family"] for row in report["rows"]}
    assert (families[512], families[513], families[2048]) == ("ll", "ht", "ht")


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "wire"), [("ll", "fp8"), ("ht", "bf16")])
def test_peer_in_one_family_at_every_size(family, wire):
    args = ["--model=v4-pro", "--ranks=3", "--transport=peer", "--tokens=0,1,1025", "--json"]
    report = passed(run("check", *args, f"--family={family}", f"--wire={wire}"))
    assert [row["family"] for row in report["rows"]] == [family] * 3


@pytest.mark.gpu
@pytest.mark.parametrize("wire", ["bf16", "fp8"])
def test_collective_on_gpus(wire):
    args = ["--model=r1", "--ranks=2", "--transport=collective", "--tokens=1,513", "--json"]
    report = passed(run("check", *args, f"--wire={wire}"))
    assert report["transport"] == "collective" and report["device"] != "cpu"


@pytest.mark.gpu
def test_a_flipped_bit_is_caught_on_gpus():
    outcome = run("check", "--ranks=4", "--tokens=65", "--json", planted="flipped_bit")
    assert "dispatch is wrong on rank 1: payload[200] of token" in outcome.error(status=1)

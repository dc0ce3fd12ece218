"""`ep-plugin report` as a user runs it: faults, deadlines, signals, privacy and MORI."""

import json
import os
import signal
import socket
import time
from pathlib import Path

import psutil
import pytest
from support import planted_report
from support.commands import finish, on_hosts, run, started
from support.mori_stand_in import VARIABLE
from support.planted_report import PRIVATE

from ep_plugin.tools.report import privacy


def planted(folder, *args, **plan):
    plan = json.dumps(plan | {"folder": str(folder)})
    args = ("report", "--json", f"--out={folder / 'report.txt'}", *args)
    return started(*planted_report.SCRIPT, *args, PLANTED=plan)


def statuses(document):
    return {f"{r['step']}, {r['case']}": r["status"] for r in document["results"]}


def assert_nothing_is_left(folder):
    *pids, scratch = (folder / "pids").read_text().split()
    deadline = time.monotonic() + 5
    while any(map(is_running, map(int, pids))):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert not Path(scratch).exists()


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_cpu_checks_and_times_what_it_has(tmp_path):
    out = tmp_path / "report.txt"
    outcome = run("report", "--jobs=1", "--only=pairs,collective", f"--out={out}")
    assert outcome.status == 0 and outcome.stdout.startswith("ok: "), outcome.stderr
    text = out.read_text()
    assert "passed  collective, bf16 wire" in text and "4 tokens: collective " in text
    assert "it needs a GPU and the extension: pairs" in text and "torch: 2." in text


def test_a_crash_a_hang_and_an_error_lose_nothing_else_and_show_nothing_private(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("PLANTED_KEY", "kernel")  # a secret that is also a word
    faults = {"_sort": "crash", "_clock": "hang", "_sum": "leak", "patience": 3}
    args = ("--only=pairs,timers,wires", "--jobs=2", "--time-limit=24")
    with planted(tmp_path, *args, **faults) as process:
        outcome = finish(process)
    assert outcome.status == 1 and "attach the report" in outcome.messages[0]
    assert statuses(outcome.document) == {
        **{"pairs, sort": "crashed", "pairs, sum": "failed", "timers, clock": "hung"},
        **dict.fromkeys(("doctor, machine", "versions, versions", "timers, counters"), "passed"),
        **dict.fromkeys(("wires, fp8", "wires, fp4"), "passed"),
    }
    assert {result["gpu"] for result in outcome.document["results"]} == {None, 0, 1}
    assert not (tmp_path / "lock").exists()
    assert_nothing_is_left(tmp_path)

    text = (tmp_path / "report.txt").read_text()
    assert "its process crashed (Aborted)" in text and "Memory access fault by GPU ***" in text
    assert "OSError at worker.py:" in text and ": illegal instruction: *** '***'" in text
    assert "torch: 2.11.0+rocm7.2.git1a2b3c4\n" in text
    for private in (*PRIVATE, socket.gethostname(), str(tmp_path), "alice", "acme", "hunter2"):
        assert private not in text + outcome.stdout
    assert all(private in outcome.stderr for private in PRIVATE)


def test_a_full_gpu_leaves_a_case_out_and_fails_nothing(tmp_path):
    with planted(tmp_path, "--only=pairs", _sum="fill") as process:
        outcome = finish(process)
    assert outcome.status == 0 and outcome.document["summary"] == "incomplete: 3 passed, 1 left out"
    assert "HIP error: out of memory: pairs, sum\n" in (tmp_path / "report.txt").read_text()


def test_the_time_limit_holds_against_a_case_that_ignores_signals(tmp_path):
    args = ("--only=pairs,timers", "--jobs=1", "--time-limit=10")
    with planted(tmp_path, *args, _sum="hang", deaf=True) as process:
        outcome = finish(process)
    assert outcome.status == 0 and outcome.document["seconds"] <= 10
    assert outcome.document["summary"] == "incomplete: 3 passed, 2 left out"
    text = (tmp_path / "report.txt").read_text()
    assert " s: pairs, sum\n" in text and "not begun: timers\n" in text
    assert_nothing_is_left(tmp_path)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP, signal.SIGKILL])
def test_a_signal_keeps_what_was_done(tmp_path, number):
    with planted(tmp_path, "--only=pairs", "--jobs=1", _sum="hang") as process:
        while not ((tmp_path / "pids").exists() and (tmp_path / "pids").read_text()):
            assert process.poll() is None
            time.sleep(0.05)
        os.killpg(process.pid, number)
        outcome = finish(process)
    text = (tmp_path / "report.txt").read_text()
    assert "passed  pairs, sort" in text and ": pairs, sum\n" in text
    if number != signal.SIGKILL:
        assert outcome.error(status=128 + number) == f"stopped by {number.name}."
        assert_nothing_is_left(tmp_path)
    else:  # nothing can clean up after this one
        _, compiler, scratch = (tmp_path / "pids").read_text().split()
        os.kill(int(compiler), signal.SIGKILL)
        Path(scratch).rmdir()


@pytest.mark.parametrize(
    ("argument", "text"),
    [
        ("--only=fp9", "'fp9' is unknown. Use software, kernels"),
        ("--out=/no/such/folder/report.txt", "cannot be written"),
        ("--out=/dev/null", "is no regular file"),
        ("--time-limit=0", "--time-limit"),
    ],
)
def test_bad_input_is_refused(argument, text):
    assert text in run("report", "--json", argument).error(status=2)


@pytest.mark.parametrize(
    "text",
    [
        "dispatch is wrong on rank 1: scales[1] of token 7 from rank 0 is 1.5e-05, expected nan.",
        "HSA_STATUS_ERROR_MEMORY_APERTURE_VIOLATION on gfx942, at matmul.py:12",
        "OutOfResources: out of resource: shared memory, Required: 81920, Hardware limit: 65536.",
        "RuntimeError: HIP error: no kernel image is available for execution on the device",
    ],
)
def test_what_explains_a_fault_is_kept(text):
    assert privacy.public(text) == text


@pytest.mark.parametrize("private", [*PRIVATE, "127.0.0.1", "0.0.0.0:9400", "/opt/rocm", "[::1]"])
def test_no_known_word_carries_a_private_one_through(private):
    for text in (private, f"rank={private},", f"(see '{private}'.)", f"rank: {private}"):
        assert set(privacy.public(text).replace("rank", "").replace("see", "")) <= set(
            "*=,:()'. []"
        )


@pytest.fixture
def with_mori():
    if not os.environ.get(VARIABLE):
        pytest.skip("no amd-mori wheel; integration/toolchains/mori.sh unpacks it")


def timed(outcome):
    assert outcome.status == 0, outcome.stderr
    timings = [(r["case"], t) for r in outcome.document["results"] for t in r["timings"]]
    assert all(timing["mean_us"] >= timing["min_us"] > 0 for _, timing in timings)
    return {(case, timing["kernel"]) for case, timing in timings}


def test_one_host_times_moris_own_kernels(tmp_path, with_mori):
    with planted(tmp_path, "--only=mori-one-host,mori", mori=True) as process:
        assert timed(finish(process)) == {("time bf16 wire", "mori-one-host")}
    assert "it needs torchrun on two hosts: mori\n" in (tmp_path / "report.txt").read_text()


def test_two_hosts_check_and_time_mori(tmp_path, with_mori):
    args = ("report", "--json", f"--out={tmp_path / 'report.txt'}", "--only=mori,pairs")
    first, second = on_hosts(2, 1, *args, planted='{"mori": 1}', script=planted_report.SCRIPT)
    assert (second.status, second.stdout) == (0, ""), second.stderr
    assert timed(first) == {("time bf16 wire", "mori"), ("time fp8 wire", "mori")}
    assert statuses(first.document)["pairs, "] == "skipped"


@pytest.mark.gpu
def test_on_a_gpu(tmp_path):
    outcome = run("report", "--json", f"--out={tmp_path / 'report.txt'}", "--only=router,q4_k")
    assert outcome.status == 0, outcome.stderr
    assert set(statuses(outcome.document).values()) == {"passed"}

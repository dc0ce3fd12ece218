"""Real `vllm serve` with default options. A late worker must be named and waited for. A lost one
must end the server, with an error status and no wrong token."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psutil
import pytest
import torch
from support import mishap, serving
from support.running import is_running
from support.scrapes import samples

from integration.demo.latency import settled
from integration.demo.server import ENVIRONMENT, ServerError, free_port, plugin_flag, small_engine

pytestmark = [pytest.mark.vllm, pytest.mark.serve]
gpu = pytest.mark.gpu
ON_GPU = torch.cuda.is_available()

HOLD_S = int(os.environ.get("EP_PLUGIN_TEST_HOLD_S", 36))  # past timeout_s
GIVE_UP_S = 60  # after which a server that should have ended is taken to hang
PROMPT, NUM_TOKENS = [5, 17, 101, 33, 250, 8], 2 * mishap.STEPS
# On a GPU, work that rank 1 had queued may be what is left undone.
PHASE = r"(dispatch|combine) of layer [12]" if ON_GPU else "dispatch of layer 1"
STOPPED = r"CRITICAL.*rank 1 is lost: its process \(pid \d+\) has been stopped for timeout_s"
SHOWN = re.compile(r"ep-plugin: |\[shutdown\]|Error: (?!Too many)")


def plan(folder, what):
    (folder / "struck").unlink(missing_ok=True)
    (folder / "draft").write_text(what)
    (folder / "draft").rename(folder / "plan")


class Replica:
    def __init__(self, server, folder, note):
        self.server, self.folder, self.note = server, folder, note
        self.right_tokens = list(self.ask())
        assert len(self.right_tokens) == NUM_TOKENS
        self.top = psutil.Process(server.process.pid)
        self.processes = [self.top, *self.top.children(recursive=True)]
        self.workers = [psutil.Process(int((folder / f"pid{i}").read_text())) for i in (0, 1)]

    def ask(self):
        return self.server.stream(PROMPT, NUM_TOKENS, engine=0, temperature=0)

    def since_struck_s(self):
        return time.time() - (self.folder / "struck").stat().st_mtime

    def strike(self, action):
        (self.folder / "struck").touch()
        action()

    def is_held_up(self, how, warning, place=None):
        """`place` is what the gauge and `top` must show."""
        plan(self.folder, f"{how} {HOLD_S}")
        start = len(self.log())
        with ThreadPoolExecutor() as pool:
            answer = pool.submit(lambda: list(self.ask()))

            def wait_for(shown):
                while not shown():
                    assert not answer.done(), answer.result()
                    time.sleep(0.2)
                return self.since_struck_s()

            line = rf"WARNING.*no progress for \d+ s: rank 1 is late in {warning}"
            seen = f"warned after {wait_for(lambda: re.search(line, self.log()[start:])):.0f} s"
            if place is not None:
                seen += f", gauge after {wait_for(lambda: self.late() == {('1', place)}):.0f} s"
                assert self.top_shows() == [(1, place)]
            assert answer.result() == self.right_tokens
        assert self.since_struck_s() >= HOLD_S and "CRITICAL" not in self.log()
        self.note(f"held up for {HOLD_S} s ({how}): {seen}, and the tokens were right")

    def late(self):
        found = samples(self.server.get("/metrics"))
        late = (sample.labels for sample in found if sample.name == "ep_plugin_late_seconds")
        return {(labels["peer"], labels["place"]) for labels in late}

    def top_shows(self):
        command = [sys.executable, "-m", "ep_plugin", "top", f"127.0.0.1:{self.server.port}"]
        view = json.loads(subprocess.check_output([*command, "--json", "--interval=1"]))
        return [(one["rank"], one["place"]) for one in view["held_up_by"]]

    def tokens_before_the_error(self):
        tokens = []
        with pytest.raises(ServerError, match=r"^(ep-plugin: .*rank 1|Worker proc .* died)"):
            for token in self.ask():
                tokens.append(token)
        assert tokens == self.right_tokens[: len(tokens)]
        return len(tokens)

    def is_lost_in_a_step(self, how):
        plan(self.folder, how)
        assert 0 < self.tokens_before_the_error() <= mishap.STEPS + 1
        self.ends(how)

    def ends(self, how):
        """Every process of the server goes, a stopped one too."""
        status = self.server.process.wait(GIVE_UP_S)
        seconds = self.since_struck_s()
        while left := list(filter(is_running, self.processes)):
            assert self.since_struck_s() < seconds + GIVE_UP_S, f"these are left: {left}"
            time.sleep(0.1)
        self.note(
            f"{how}: status {status} after {seconds:.1f} s, and no process left after "
            f"{self.since_struck_s():.1f} s"
        )
        assert status == 1 and not serving.directories_of(self.top)

    def log(self):
        return self.server.log.read_text(errors="replace")

    def logged(self, pattern):
        return re.search(pattern, self.log())


@pytest.fixture
def launch(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv(mishap.FOLDER, str(tmp_path))

    @contextmanager
    def start(flags, wait=True, **options):
        flags = [*flags, *plugin_flag(**options), "--worker-extension-cls=support.mishap.Mishap"]
        with serving.start(tiny("v3"), flags, tmp_path, wait) as server:
            try:
                yield server
            finally:
                lines = server.log.read_text(errors="replace").splitlines()
                print(*(line for line in lines if SHOWN.search(line)), sep="\n")

    return start


@pytest.fixture
def replica(launch, tmp_path, request, record_property):
    def note(text):
        record_property("summary", f"{request.node.name}: {text}")

    @contextmanager
    def start(api_servers=1, dp=2, tp=1, ep=True, flags=(), **options):
        flags = [*serving.parallel(dp, tp, ep), f"--api-server-count={api_servers}", *flags]
        with launch(flags, **options) as server:
            running = Replica(server, tmp_path, note)
            transport = options.get("transport", "peer" if ON_GPU else "collective")
            assert running.logged(f"ep-plugin: transport={transport if dp > 1 else 'local'} ")
            yield running

    return start


@pytest.mark.parametrize("transport", [None, pytest.param("collective", marks=gpu)])
def test_a_late_worker_is_waited_for_and_a_killed_one_is_not(replica, transport):
    with replica(**{"transport": transport} if transport else {}) as server:
        step = "vLLM's execute_dummy_batch"
        server.is_held_up("outside", rf"{step} at step .*; rank 0 is in {PHASE}\.", step)
        server.is_held_up("inside", r"vLLM's .*; rank 0 is in combine of layer [12]\.")
        server.is_lost_in_a_step("SIGKILL")
    assert server.logged("ep-plugin: rank 0 (saw|lost) rank 1")


def test_so_is_one_that_holds_the_gil_with_metrics_off_and_a_stopped_one_is_not(replica):
    with replica(api_servers=2, metrics=False) as server:
        server.is_held_up("gil", "code that holds Python's GIL")
        server.is_lost_in_a_step("SIGSTOP")
    assert server.logged(STOPPED)


def test_under_tp_alone_a_late_worker_is_waited_for_and_a_stopped_one_is_not(replica):
    with replica(dp=1, tp=2) as server:
        server.is_held_up("gil", "code that holds Python's GIL", "code that holds Python's GIL")
        server.is_lost_in_a_step("SIGSTOP")
    assert server.logged(STOPPED)


def test_under_tp_without_ep_a_worker_is_killed(replica):
    with replica(dp=1, tp=2, ep=False) as server:
        server.is_lost_in_a_step("SIGKILL")
    assert server.logged("ep-plugin: rank 0 (saw|lost) rank 1")


@gpu
@pytest.mark.parametrize("how", ["SIGKILL", "SIGSTOP"])
def test_a_worker_that_runs_in_its_engine_core_is_lost(replica, how):
    with replica(flags=["--distributed-executor-backend=uni"]) as server:
        server.is_lost_in_a_step(how)


def test_an_idle_server_with_two_api_servers_ends_with_a_core_that_exits_cleanly(replica):
    with replica(api_servers=2) as server:
        settled(server.server.get)
        server.strike(server.workers[1].parent().terminate)
        server.ends("SIGTERM to a core")


def test_a_signal_to_all_its_processes_is_no_failure_even_if_the_api_server_is_busy(launch):
    with launch(["--middleware=support.mishap.block_the_loop"]) as server:
        with ThreadPoolExecutor() as pool:
            pool.submit(server.get, "/block")
            time.sleep(1)
            os.killpg(server.process.pid, signal.SIGTERM)
        assert server.process.wait(GIVE_UP_S) == 0


def test_a_worker_stops_while_the_other_engine_waits_in_the_all_reduce_of_the_cores(replica):
    """The cores meet after the first step of a wave, and see no worker die while they do."""
    with replica(timeout_s=8) as server:
        settled(server.server.get)
        plan(server.folder, "after")
        assert server.tokens_before_the_error() <= 1
        server.ends("SIGSTOP between steps, with timeout_s = 8")
    assert server.logged(STOPPED)


def test_a_hang_during_warm_up_is_named_and_ends_the_load_at_the_users_deadline(launch, tmp_path):
    plan(tmp_path, "warm-up 3600")
    flags = [*serving.parallel(dp=2), "--api-server-count=1"]
    with launch(flags, wait=False, startup_timeout_s=240 if ON_GPU else 40) as server:
        assert server.process.wait(900) == 1
    late = r"rank 1 is late in vLLM's compile_or_warm_up_model at warm_up"
    log = server.log.read_text()
    assert re.search(rf"WARNING.*no progress for \d+ s: {late}", log)
    assert re.search(rf"CRITICAL.*gave up waiting \(startup_timeout_s = \d+ s\): {late}", log)


def test_both_hosts_of_a_group_exit_with_an_error(tiny, tmp_path, launch):
    """The head loses its engine core, so the idle headless host has only the heartbeat's word."""
    flags = [*serving.parallel(dp=2), "--data-parallel-size-local=1"]
    flags += ["--data-parallel-address=127.0.0.1", f"--data-parallel-rpc-port={free_port()}"]
    second = [*flags, *plugin_flag(), "--headless", "--data-parallel-start-rank=1"]
    (tmp_path / "headless").mkdir()
    with (
        serving.start(
            tiny("v3"),
            [*second, "--worker-extension-cls=support.mishap.Mishap"],
            tmp_path / "headless",
            wait=False,
        ) as headless,
        launch([*flags, "--api-server-count=1"]) as head,
    ):
        psutil.Process(int((tmp_path / "pid0").read_text())).parent().kill()
        assert [server.process.wait(GIVE_UP_S) for server in (head, headless)] == [1, 1]
    assert re.search("CRITICAL.*(rank 0 is lost|lost rank 0)", headless.log.read_text())


def test_offline_ranks_may_call_generate_far_apart(tiny, tmp_path):
    flags = [f"--model={tiny('v3')}", *small_engine(), *plugin_flag()]
    flags += [flag for flag in serving.parallel(dp=2) if not flag.startswith("--data-parallel")]
    variables = os.environ | ENVIRONMENT | serving.environment(tmp_path) | {"VLLM_DP_SIZE": "2"}
    variables |= {"VLLM_DP_MASTER_IP": "127.0.0.1", "VLLM_DP_MASTER_PORT": str(free_port())}
    with (tmp_path / "log").open("w") as log:
        ranks = [
            serving.popen(
                [sys.executable, "-m", "support.offline_dp", str(rank * HOLD_S), out, *flags],
                env=variables | {"VLLM_DP_RANK": str(rank), "VLLM_DP_RANK_LOCAL": str(rank)},
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            for rank, out in enumerate([tmp_path / "0.json", tmp_path / "1.json"])
        ]
    try:
        assert [rank.wait(900) for rank in ranks] == [0, 0], (tmp_path / "log").read_text()[-9000:]
    finally:
        for rank in ranks:
            with suppress(ProcessLookupError):
                os.killpg(rank.pid, signal.SIGKILL)
    answers = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1)]
    assert answers == [[answers[0][0]] * 2] * 2
    assert "rank 1 is late in no step" in (tmp_path / "log").read_text()

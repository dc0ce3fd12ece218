"""Real `vllm serve` with DP=2 loses a worker: the server must end, and return no wrong token."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psutil
import pytest
import torch
from support import mishap, serving
from support.scrapes import samples, totals

from ep_plugin.transports.liveness import MARGIN_S
from integration.demo.server import ServerError, plugin_flag

pytestmark = [pytest.mark.vllm, pytest.mark.serve]
gpu = pytest.mark.gpu
ON_GPU = torch.cuda.is_available()

TIMEOUT_S = 20 if ON_GPU else 10  # a first request may compile, on a GPU that other servers share
LIMIT_S = TIMEOUT_S + 30
PROMPT, NUM_TOKENS = [5, 17, 101, 33, 250, 8], 2 * mishap.STEPS
DEADLINE = rf"\(timeout_s = {TIMEOUT_S} s\)"
# On a GPU, work that rank 1 had queued may be what is left undone.
PHASE = r"(dispatch|combine) of layer [12]" if ON_GPU else "dispatch of layer 1"
SHOWN = re.compile(r"ep-plugin: |\[shutdown\]|Error: (?!Too many)")


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Replica:
    def __init__(self, server, folder):
        self.server, self.folder = server, folder
        self.right_tokens = list(self.ask())
        assert len(self.right_tokens) == NUM_TOKENS
        top = psutil.Process(server.process.pid)
        self.processes = {process.pid: process for process in [top, *top.children(recursive=True)]}
        self.workers = [self.processes[int((folder / f"pid{i}").read_text())] for i in (0, 1)]

    def ask(self):
        return self.server.stream(PROMPT, NUM_TOKENS, engine=0, temperature=0)

    def plan(self, what):
        (self.folder / "draft").write_text(what)
        (self.folder / "draft").rename(self.folder / "plan")

    def stop(self, process):
        process.suspend()
        (self.folder / "struck").touch()

    def tokens_before_the_error(self):
        tokens = []
        with pytest.raises(ServerError):
            for token in self.ask():
                tokens.append(token)
        assert tokens == self.right_tokens[: len(tokens)]
        return len(tokens)

    def see_the_hang_in_the_metrics(self):
        """Rank 1 is stopped, after a rest. If no stall ever shows, a scrape fails at the end."""
        while totals(found := samples(self.server.get("/metrics")), "stall_seconds")["0"] < 3:
            time.sleep(0.2)
        written = totals(found, "last_export_timestamp_seconds")
        progress = totals(found, "last_progress_timestamp_seconds")
        assert written["0"] - written["1"] >= 2 and written["0"] - progress["0"] > TIMEOUT_S

    def seconds_to_the_end(self):
        """From the fault until every process of the server is gone, a stopped one too."""
        struck = (self.folder / "struck").stat().st_mtime
        while (left := list(filter(is_running, self.processes.values()))) and (
            time.time() - struck < LIMIT_S
        ):
            time.sleep(0.1)
        seconds = time.time() - struck
        assert not left and seconds <= LIMIT_S, f"after {seconds:.0f} s, these are left: {left}"
        return seconds

    def exit_status(self, rank):
        """None if a signal or an exception ended the worker."""
        path = self.folder / f"status{rank}"
        return int(path.read_text()) if path.exists() else None

    def logged(self, pattern):
        return re.search(pattern, self.server.log.read_text(errors="replace"))


@pytest.fixture
def replica(tiny, tmp_path, monkeypatch, request, record_property):
    """Leaving `with replica(...)` checks that the server ends in time."""
    monkeypatch.setenv(mishap.FOLDER, str(tmp_path))

    @contextmanager
    def start(api_servers, transport="auto", flags=()):
        arguments = serving.parallel(dp=2) + plugin_flag(timeout_s=TIMEOUT_S, transport=transport)
        arguments += [f"--api-server-count={api_servers}", *flags]
        arguments += ["--worker-extension-cls=support.mishap.Mishap"]
        with serving.start(tiny("v3"), arguments, tmp_path) as server:
            try:
                running = Replica(server, tmp_path)
                chosen = "peer" if ON_GPU and transport == "auto" else "collective"
                assert running.logged(f"ep-plugin: transport={chosen} ")
                yield running
                seconds, status = running.seconds_to_the_end(), server.process.wait()
            finally:
                lines = server.log.read_text(errors="replace").splitlines()
                print(*(line for line in lines if SHOWN.search(line)), sep="\n")
        record_property(
            "summary",
            f"{request.node.name}: with timeout_s = {TIMEOUT_S} and {api_servers} API server(s), "
            f"vllm serve ended after {seconds:.0f} s with status {status}",
        )

    return start


@pytest.mark.parametrize("transport", ["auto", pytest.param("collective", marks=gpu)])
def test_a_worker_stops_within_a_step(replica, transport):
    with replica(api_servers=2, transport=transport) as server:
        server.plan("SIGSTOP")
        assert 0 < server.tokens_before_the_error() <= mishap.STEPS + 1
    assert server.logged(f"CRITICAL.*rank 0 gave up waiting for rank 1 in {PHASE} {DEADLINE}")
    if ON_GPU and transport == "auto" and server.exit_status(0) is None:  # the kernel's trap
        assert server.logged("EngineCore encountered a fatal error|died unexpectedly")
    else:
        assert server.exit_status(0) == 1


def test_a_worker_stops_between_steps_after_a_long_rest(replica):
    with replica(api_servers=1) as server:
        time.sleep(TIMEOUT_S + MARGIN_S + 5)
        assert not server.logged("(CRITICAL|WARNING).*ep-plugin: rank")
        assert all(map(is_running, server.workers))
        server.server.get("/health")
        server.stop(server.workers[1])
        with ThreadPoolExecutor() as pool:
            request = pool.submit(server.tokens_before_the_error)
            server.see_the_hang_in_the_metrics()
        assert request.result() == 0
    assert server.logged(f"CRITICAL.*rank 0 gave up waiting for rank 1 .*{DEADLINE}: no heartbeat")
    assert server.exit_status(0) == 1


def test_a_worker_stops_while_the_other_engine_waits_in_the_all_reduce_of_the_cores(replica):
    """The cores meet after the first step of a wave, and see no worker die while they do."""
    with replica(api_servers=1) as server:
        time.sleep(5)  # for the last wave to end
        (server.folder / "stop_after").touch()
        assert server.tokens_before_the_error() <= 1
    assert server.logged(f"CRITICAL.*rank 0 gave up waiting for rank 1 .*{DEADLINE}: no heartbeat")
    assert server.logged("CRITICAL.*engine 0 has lost its workers")
    assert server.exit_status(0) == 1


def test_a_worker_is_killed(replica):
    """The API server looks for dead engines every 5 s, and by default then kills all that is left.
    Whether rank 0 had the time to speak would depend on when it looks."""
    with replica(api_servers=1, flags=["--shutdown-timeout=10"]) as server:
        server.plan("SIGKILL")
        assert 0 < server.tokens_before_the_error() <= mishap.STEPS + 1
    assert server.logged(f"ep-plugin: rank 0 (saw|lost) rank 1 (disappear )?in {PHASE}")
    if not ON_GPU or server.exit_status(0) is not None:  # there, vLLM may kill it first
        assert server.logged(r"CRITICAL.*rank 0 lost rank 1.*: its process died")
        assert server.exit_status(0) == 1


@gpu
def test_a_worker_hangs_while_its_peer_waits_in_vllms_all_reduce(replica):
    with replica(api_servers=2) as server:
        server.plan("hang")
        assert 0 < server.tokens_before_the_error() <= mishap.STEPS
    assert server.logged(rf"CRITICAL.*rank [01] is stuck in vLLM's .*{DEADLINE}")
    assert server.logged(r"CRITICAL.*rank 1 (is stuck )?in vLLM's \w+ at wait \(threading.py")
    assert 1 in (server.exit_status(0), server.exit_status(1))

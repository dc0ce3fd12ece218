"""When the demo's server fails, the cause comes first. The server never outlives the demo."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from support import serving

from ep_plugin.metrics.catalogue import LAST_EXPORT, LAST_PROGRESS, STALL
from integration.demo import latency
from integration.demo.causes import find_cause
from integration.demo.server import ServerError, plugin_flag

HARMLESS = "Traceback (most recent call last):\nModuleNotFoundError: No module named 'torchcodec'\n"
ERROR = "(Worker_DP0_EP0 pid=7) ERROR 12-31 03:55:26 [multiproc_executor.py:9] "
DEAD = f"{ERROR}vllm.v1.engine.exceptions.EngineDeadError: EngineCore encountered an issue.\n"
LOST = "ep-plugin: rank 0 lost rank 1: its process died."
SEEN = "ep-plugin: rank 0 saw rank 1 disappear."


@pytest.mark.parametrize(
    ("log", "status", "cause"),
    [
        (
            f"{ERROR}RuntimeError: Connection reset\n{DEAD}CRITICAL 12-31 {LOST} Rank 0 exits.\n",
            1,
            LOST,
        ),
        (f"{ERROR}  File x\n{ERROR}OSError: No space left\n{DEAD}", 1, "OSError: No space left"),
        (f"{ERROR}RuntimeError: Connection closed\n{DEAD}WARNING 12-31 {SEEN}\n", 1, SEEN),
        (f"{ERROR}AssertionError\n{DEAD}", None, "AssertionError"),
        ("ValidationError: 1 error\n  too long\n", 1, "ValidationError: 1 error too long"),
        ("vllm: error: unrecognized arguments: -x\n", 2, "error: unrecognized arguments: -x"),
        ("", -9, "vLLM was ended by SIGKILL, as when memory runs out."),
        ("", None, None),
    ],
)
def test_the_cause_is_told_from_its_consequences_and_from_harmless_errors(log, status, cause):
    assert find_cause(HARMLESS + log, status) == cause


@pytest.mark.vllm
@pytest.mark.serve
def test_a_load_that_a_worker_refuses_is_explained_in_the_first_line(tiny, tmp_path):
    flags = plugin_flag(transport="peer")
    with pytest.raises(ServerError) as failed, serving.start(tiny("v3"), flags, tmp_path):
        pass
    assert str(failed.value).startswith('ep-plugin: "transport": "peer" has nothing to carry')


@pytest.mark.vllm
@pytest.mark.slow
def test_closing_the_terminal_ends_the_server_too(tmp_path):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, "-m", "integration.demo"]
    with subprocess.Popen(command, cwd=tmp_path, env=environment) as demo:
        log = tmp_path / "build/demo.log"
        while not (log.exists() and log.stat().st_size):
            assert demo.poll() is None
            time.sleep(0.1)
        (server,) = psutil.Process(demo.pid).children()
        demo.send_signal(signal.SIGHUP)
    assert demo.returncode == 128 + signal.SIGHUP and not server.is_running()


def test_a_scrape_is_taken_only_once_every_rank_is_at_rest(monkeypatch):
    def page(rank, exported, progress, stall=0):
        gauges = {LAST_EXPORT: exported, LAST_PROGRESS: progress, STALL: stall}
        return "".join(f'{m.name}{{ep_rank="{rank}"}} {value}\n' for m, value in gauges.items())

    resting = page(0, exported=110, progress=100)
    scrapes = [
        resting,  # the other rank has not exported yet
        resting + page(1, exported=99, progress=50),  # from before the call
        resting + page(1, exported=110, progress=109),  # still in dummy steps
        resting + page(1, exported=110, progress=100, stall=9),  # in a long step
        resting + page(1, exported=110, progress=100),
    ]
    monkeypatch.setattr(latency, "time", SimpleNamespace(time=lambda: 100, sleep=lambda _: None))
    remaining = iter(scrapes)
    assert latency.settled(lambda path: next(remaining), ranks=2) == scrapes[-1]

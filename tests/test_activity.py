"""What the heartbeat is told of a worker whose thread is inside functions named as vLLM's."""

import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from types import FunctionType, SimpleNamespace

import numpy as np
import psutil
import pytest
import torch

from ep_plugin.engines.vllm import activity, seam
from ep_plugin.metrics.counters import WORDS, Counters

WORKER = "vllm.v1.worker.gpu_worker:Worker"


def _call(then):
    then()


@contextmanager
def inside(*paths):
    """Another thread stays in these functions, the outermost first."""
    entered, leave = threading.Event(), threading.Event()

    def descend(paths):
        if not paths:
            entered.set()
            return leave.wait()
        module, name = paths[0].split(":")
        code = _call.__code__.replace(co_name=name.rpartition(".")[2], co_qualname=name)
        FunctionType(code, {"__name__": module})(lambda: descend(paths[1:]))

    thread = threading.Thread(target=descend, args=(paths,))
    thread.start()
    entered.wait()
    try:
        yield
    finally:
        leave.set()
        thread.join()


@pytest.fixture
def cache():
    return SimpleNamespace(num_gpu_blocks=8)


@pytest.fixture
def goodbye():
    return threading.Event()


@pytest.fixture
def worker(cache, goodbye):
    return activity.Activity(SimpleNamespace(cache_config=cache), goodbye.set)


def test_a_call_is_the_same_until_the_step_ends_or_the_gpu_gets_on(worker):
    assert worker.sample() is None
    with inside(f"{WORKER}.execute_model"):
        first = worker.sample()
        assert str(first).startswith("vLLM's execute_model at ")
        assert worker.sample() == first
    with inside(f"{WORKER}.execute_model"):
        second = worker.sample()
        assert second != first
        worker.note_counters(Counters(np.ones(WORDS, dtype=np.int64)))
        assert worker.sample() != second


def test_the_metrics_tell_one_step_from_the_next_and_leave_out_slow_calls():
    assert activity.current_step() is None
    with inside(f"{WORKER}.execute_model"):
        first = activity.current_step()
        assert first is not None and activity.current_step() == first
    with inside(f"{WORKER}.execute_model"):
        assert activity.current_step() not in (None, first)
    with inside(f"{WORKER}.execute_model", f"{WORKER}.profile"):
        assert activity.current_step() is None


def test_a_warm_up_step_has_no_deadline(worker):
    warm_up = "vllm.v1.worker.cpu_worker:CPUWorker.compile_or_warm_up_model"
    with inside(warm_up, f"{WORKER}.execute_model"):
        assert (worker.sample(), worker.is_serving()) == (None, False)
    assert (worker.sample(), worker.is_serving()) == (None, True)


@pytest.mark.parametrize(
    "slow", [f"{WORKER}.profile", "vllm.distributed.eplb.eplb_state:EplbState.rearrange"]
)
def test_a_step_that_profiles_or_moves_experts_has_the_deadline_of_start_up(worker, slow):
    with inside(f"{WORKER}.execute_model", slow):
        assert "execute_model" in str(worker.sample())
        assert not worker.is_serving()


def test_loading_and_a_running_profiler_count_as_starting(worker, cache):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
        assert (worker.sample(), worker.is_serving()) == (None, False)
    assert (worker.sample(), worker.is_serving()) == (None, True)
    cache.num_gpu_blocks = None
    assert (worker.sample(), worker.is_serving()) == (None, False)


def test_the_goodbye_is_said_as_the_worker_starts_to_shut_down(worker, goodbye):
    with inside("concurrent.futures:Worker.shutdown"):
        worker.sample()
    assert not goodbye.is_set()
    with inside(f"{WORKER}.shutdown"):
        worker.sample()
    assert goodbye.is_set()


def test_a_worker_does_not_rest_for_ever_on_a_stopped_engine_core(worker, monkeypatch):
    command = [sys.executable, "-c", "input()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as core, inside(seam.OWN_PROCESS_FRAME):
        try:
            monkeypatch.setattr(os, "getppid", lambda: core.pid)
            assert worker.sample() is None
            psutil.Process(core.pid).suspend()
            os.waitpid(core.pid, os.WUNTRACED)
            assert f"stopped engine core (pid {core.pid})" in str(worker.sample())
        finally:
            core.kill()

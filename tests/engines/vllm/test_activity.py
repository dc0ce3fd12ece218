"""What the heartbeat is told of a process whose threads are in functions named as vLLM's."""

import threading
from contextlib import contextmanager
from pkgutil import resolve_name
from types import FunctionType

import pytest

from ep_plugin.engines.vllm import activity

WORKER = "vllm.v1.worker.gpu_worker:Worker"
WARM_UP = "vllm.v1.worker.cpu_worker:CPUWorker.compile_or_warm_up_model"
REARRANGE = "vllm.distributed.eplb.eplb_state:EplbState.rearrange"
ADD_LAYER = "ep_plugin.engines.vllm.runtime:Runtime.add_layer"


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
def worker():
    return activity.Activity()


def test_a_call_gets_on_when_the_step_ends_or_its_layers_advance(worker):
    assert worker.sample() is None
    with inside(f"{WORKER}.execute_model"):
        first = worker.sample()
        assert (first.place, first.must_end, first.waits) == ("vLLM's execute_model", True, False)
        assert worker.sample().progress == first.progress and not worker.is_slow
    with inside(f"{WORKER}.execute_model"):
        second = worker.sample()
        assert first.progress != second.progress != worker.sample(work=1).progress


def test_of_two_threads_the_one_that_does_not_wait_is_reported(worker):
    output = "vllm.v1.worker.gpu.async_utils:AsyncOutput.get_output"
    with inside(output, "torch.distributed.distributed_c10d:all_reduce"):
        assert worker.sample().waits
        with inside(f"{WORKER}.sample_tokens"):
            call = worker.sample()
            assert (call.place, call.waits) == ("vLLM's sample_tokens", False)


@pytest.mark.vllm
@pytest.mark.parametrize(
    "collective",
    [
        "vllm.distributed.utils:cpu_all_reduce_",
        "vllm.distributed.utils:StatelessProcessGroup.barrier",
        "vllm.distributed.parallel_state:GroupCoordinator.all_reduce",
        "vllm.distributed.stateless_coordinator:StatelessGroupCoordinator.barrier",
        "vllm.distributed.eplb.eplb_communicator:TorchDistGlooStagedEplbCommunicator.execute",
    ],
)
def test_a_rank_in_one_of_vllms_collectives_waits_and_so_is_not_the_late_one(worker, collective):
    assert callable(resolve_name(collective))
    with inside(f"{WORKER}.execute_model", collective):
        assert worker.sample().waits


def test_the_metrics_tell_one_step_from_the_next_and_leave_out_slow_calls():
    assert activity.current_step() is None
    with inside(f"{WORKER}.execute_model"):
        first = activity.current_step()
        assert first is not None and activity.current_step() == first
    with inside(f"{WORKER}.execute_model"):
        assert activity.current_step() not in (None, first)
    with inside(f"{WORKER}.execute_model", f"{WORKER}.profile"):
        assert activity.current_step() is None


@pytest.mark.parametrize(
    ("frames", "place", "must_end"),
    [
        ([WARM_UP, f"{WORKER}.execute_model"], "vLLM's compile_or_warm_up_model", True),
        ([f"{WORKER}.load_model"], "vLLM's load_model", False),
        ([f"{WORKER}.load_model", ADD_LAYER], "the plugin's set-up", True),
        ([f"{WORKER}.profile"], "vLLM's profile", False),
        ([f"{WORKER}.execute_model", REARRANGE], "vLLM's rearrange", True),
    ],
)
def test_slow_calls_are_named_and_have_the_deadline_of_start_up(worker, frames, place, must_end):
    with inside(*frames):
        call = worker.sample()
    assert (call.place, call.must_end, worker.is_slow) == (place, must_end, True)


@pytest.mark.vllm
def test_the_plugins_own_frames_exist():
    for name in activity._SET_UP_FRAMES:
        assert callable(resolve_name(name))


def test_the_start_of_the_workers_shutdown_is_seen(worker):
    with inside("concurrent.futures:Worker.shutdown"):
        worker.sample()
    assert not worker.is_shutting_down
    with inside(f"{WORKER}.shutdown"):
        worker.sample()
    assert worker.is_shutting_down

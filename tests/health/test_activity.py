"""What the heartbeat and the metrics are told of the calls that an engine's hooks report."""

import threading
from contextlib import ExitStack, contextmanager
from types import FunctionType

import pytest

from ep_plugin.health.activity import Activity

STEP, WAIT = ("execute", "step"), ("get_output", "wait")
WARM_UP, LOAD = ("warm_up", "start-up"), ("load", "untimed")


@pytest.fixture
def activity():
    return Activity(collectives=("engine.collectives",))


def _call(then):
    then()


@contextmanager
def inside(activity, *calls, module="engine.model"):
    """Another thread stays in these calls, the outermost first, and in code of that module."""
    entered, leave = threading.Event(), threading.Event()

    def run():
        with ExitStack() as stack:
            for call in calls:
                stack.enter_context(activity.during(*call))
            FunctionType(_call.__code__, {"__name__": module})(
                lambda: (entered.set(), leave.wait())
            )

    thread = threading.Thread(target=run)
    thread.start()
    entered.wait()
    try:
        yield
    finally:
        leave.set()
        thread.join()


def test_a_call_gets_on_when_the_step_ends_or_its_layers_advance(activity):
    assert activity.current_call() is None
    with inside(activity, STEP):
        first = activity.current_call()
        assert (first.place, first.must_end, first.waits) == ("execute", True, False)
        assert "(threading.py:" in first.line
        assert activity.current_call().progress == first.progress and not activity.is_slow()
    with inside(activity, STEP):
        second = activity.current_call()
        activity.note_work()
        assert first.progress != second.progress != activity.current_call().progress


def test_of_two_threads_the_one_that_does_not_wait_is_reported(activity):
    with inside(activity, WAIT):
        assert activity.current_call().waits
        with inside(activity, STEP):
            call = activity.current_call()
            assert (call.place, call.waits) == ("execute", False)


@pytest.mark.parametrize(
    "module", ["engine.collectives.gloo", "torch.distributed.distributed_c10d", "ep_plugin.ranks"]
)
def test_a_rank_in_a_collective_waits_and_so_is_not_the_late_one(activity, module):
    with inside(activity, STEP, module=module):
        assert activity.current_call().waits


def test_the_metrics_tell_one_step_from_the_next_and_leave_out_slow_calls(activity):
    assert activity.current_step() is None
    with inside(activity, STEP):
        first = activity.current_step()
        assert first is not None and activity.current_step() == first
    with inside(activity, STEP):
        assert activity.current_step() not in (None, first)
    with inside(activity, STEP, LOAD):
        assert activity.current_step() is None


@pytest.mark.parametrize(
    ("calls", "place", "must_end"),
    [
        ([WARM_UP, STEP], "warm_up", True),
        ([LOAD], "load", False),
        ([LOAD, WARM_UP], "warm_up", True),
        ([STEP, LOAD], "load", True),
    ],
)
def test_slow_calls_are_named_and_have_the_deadline_of_start_up(activity, calls, place, must_end):
    with inside(activity, *calls):
        call = activity.current_call()
        assert (call.place, call.must_end, activity.is_slow()) == (place, must_end, True)


def test_a_call_that_raises_is_over(activity):
    with pytest.raises(ZeroDivisionError), activity.during(*LOAD):
        _ = 1 / 0
    assert not activity.is_slow() and activity.current_step() is None

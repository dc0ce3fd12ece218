"""Which ranks are late and which are lost, under the default timeouts and on a simulated clock."""

import logging
from math import inf

import msgspec
import pytest

from ep_plugin.health.liveness import Liveness
from ep_plugin.health.messages import Call, Report
from ep_plugin.health.timeouts import Timeouts
from ep_plugin.options import Options

TICK_S = 0.25
DEFAULTS = Timeouts.for_engine(Options(), step_limit_s=300, load_limit_s=600)

IDLE = Report(serving=True)
COMPILING = Report(True, Call("vLLM's sample_tokens", "communicate (subprocess.py:9)"))
IN_ALL_REDUCE = Report(True, Call("vLLM's execute_model", "all_reduce (c10d.py:1)", waits=True))
IN_DISPATCH = Report(True, Call("vLLM's execute_model"), count=5, phase="dispatch of layer 7")
LOADING = Report(False, Call("vLLM's load_model", must_end=False))
AT_THE_BARRIER = Report(False, Call("the plugin's set-up", waits=True))
WARMING_UP = Report(False, Call("vLLM's compile_or_warm_up_model"))
changed = msgspec.structs.replace


class Group:
    """A rank's report is None while its Python does not answer."""

    def __init__(self, *reports, timeouts=DEFAULTS, in_a_server=False):
        self.reports, ranks = list(reports), range(len(reports))
        self.ranks = [Liveness(rank, set(ranks) - {rank}, timeouts, in_a_server) for rank in ranks]
        self.stopped, self.cut_off = set(), set()
        self.now, self.log = 0, []

    def run(self, seconds):
        """The first fault, if there is one in that time."""
        for _ in range(round(seconds / TICK_S)):
            self.now += TICK_S
            for rank, liveness in enumerate(self.ranks):
                if rank in self.cut_off:
                    continue
                liveness.advance(TICK_S, "its process" if rank in self.stopped else None)
                if self.reports[rank] is not None and rank not in self.stopped:
                    liveness.note_report(self.reports[rank])
                for other in set(self.ranks) - {liveness}:
                    other.note_beat(rank, liveness.beat())
                self.log += [(self.now, rank, *line) for line in liveness.news()]
                if fault := liveness.fault():
                    return fault.cause
        return None

    def late(self):
        return [(one.rank, one.place) for one in self.ranks[0].late()]


@pytest.mark.parametrize(
    ("reports", "late"),
    [
        ([IN_ALL_REDUCE, COMPILING], [(1, "vLLM's sample_tokens")]),
        ([COMPILING, IDLE], [(0, "vLLM's sample_tokens")]),
        ([IN_ALL_REDUCE, IDLE], [(1, "no step")]),
        ([IN_DISPATCH, changed(COMPILING, count=4), IN_DISPATCH], [(1, "vLLM's sample_tokens")]),
        (
            [changed(IN_DISPATCH, count=0), IN_ALL_REDUCE, COMPILING],
            [(2, "vLLM's sample_tokens")],
        ),
        ([changed(IN_DISPATCH, count=0), IN_ALL_REDUCE], [(1, "vLLM's execute_model")]),
        (  # the second stage has fewer layers
            [
                changed(IN_DISPATCH, count=9),
                changed(COMPILING, count=8),
                *[changed(IDLE, count=4, stage=2)] * 2,
            ],
            [(1, "vLLM's sample_tokens")],
        ),
        ([COMPILING] * 2, [(0, "vLLM's sample_tokens"), (1, "vLLM's sample_tokens")]),
    ],
    ids=[
        "compiling",
        "tp",
        "offline",
        "behind",
        "peer-and-tp",
        "peer-and-a-slow-gpu",
        "stages",
        "all",
    ],
)
def test_a_late_rank_is_named_at_once_and_waited_for_as_long_as_gloo_would(reports, late):
    group = Group(*reports)
    assert group.run(11) is None and group.late() == late
    assert group.log and all(f"rank {late[0][0]}" in line for *_, line in group.log)
    assert group.run(1800 - 12) is None
    assert len({(rank, round(at)) for at, rank, *_ in group.log}) <= 2 * 8  # ever more rarely
    cause = group.run(3)
    assert "(stall_timeout_s = 1800 s)" in cause and f"late in {late[0][1]}" in cause


def test_the_warning_says_where_each_rank_is_and_its_end_is_logged():
    group = Group(IN_DISPATCH, changed(COMPILING, count=4), IN_DISPATCH)
    group.run(15)
    group.reports = [IDLE] * 3
    group.run(1)
    warning = (
        "no progress for 10 s: rank 1 is late in vLLM's sample_tokens at communicate "
        "(subprocess.py:9); rank 0, rank 2 are in dispatch of layer 7. All ranks are alive, so the "
        "wait goes on for up to stall_timeout_s = 1800 s."
    )
    for rank, lines in enumerate([2, 2, 0]):
        wanted = [(logging.WARNING, warning), (logging.INFO, "no rank is late any more.")]
        assert [line[2:] for line in group.log if line[1] == rank] == wanted[:lines]
    assert group.late() == []


@pytest.mark.parametrize("last_seen", [IDLE, IN_ALL_REDUCE, changed(IN_DISPATCH, count=0)])
def test_a_rank_whose_python_does_not_answer_is_late_and_not_lost(last_seen):
    group = Group(IN_ALL_REDUCE, last_seen)
    group.run(1)
    group.reports[1] = None
    assert group.run(1700) is None
    assert group.late() == [(1, "code that holds Python's GIL")]


def test_nor_does_it_end_a_group_that_has_no_work():
    group = Group(IDLE, IDLE)
    group.run(1)
    group.reports = [None, None]
    assert group.run(2000) is None


def test_rest_and_steps_that_get_on_are_no_lateness():
    group = Group(IDLE, IDLE)
    assert group.run(2000) is None
    for progress in range(300):
        group.reports = [Report(True, Call("vLLM's execute_model", progress=progress))] * 2
        assert group.run(8) is None
    assert group.log == []


@pytest.mark.parametrize("reports", [[IDLE] * 2, [IN_ALL_REDUCE, COMPILING], [LOADING] * 2])
@pytest.mark.parametrize(
    ("how", "place", "cause"),
    [
        ("stopped", "a stopped process", "rank 1 is lost: its process has been stopped for"),
        ("cut_off", "a silent host", "rank 0 gave up waiting for rank 1"),
    ],
)
def test_a_stopped_or_silent_rank_ends_the_group_after_30_s(reports, how, place, cause):
    group = Group(*reports)
    group.run(1)
    getattr(group, how).add(1)
    assert group.run(29) is None and group.late() == [(1, place)]
    assert "The group ends after timeout_s = 30 s." in group.log[0][-1]
    fault = group.run(2)
    assert cause in fault and "timeout_s = 30 s" in fault


def test_a_rank_that_is_continued_in_time_is_forgiven():
    group = Group(IDLE, IDLE)
    for _ in range(3):
        group.stopped = {1}
        assert group.run(25) is None
        group.stopped = set()
        assert group.run(1) is None


def test_a_load_may_take_hours_and_the_slow_rank_is_named():
    group = Group(LOADING, LOADING)
    assert group.run(3600) is None and group.log == []
    group.reports[0] = AT_THE_BARRIER
    assert group.run(30) is None and group.late() == [(1, "vLLM's load_model")]
    assert group.run(2 * 3600) is None


def test_a_hang_during_warm_up_is_named_and_ends_at_the_users_deadline():
    timeouts = Timeouts.for_engine(Options(startup_timeout_s=100), 300, 600)
    group = Group(WARMING_UP, WARMING_UP, timeouts=timeouts)
    assert group.run(30) is None
    assert "rank 0, rank 1 are late in vLLM's compile_or_warm_up_model" in group.log[0][-1]
    assert "(startup_timeout_s = 100 s): rank 0, rank 1 are late in vLLM's" in group.run(72)


def test_a_lowered_stall_deadline_spares_the_wait_for_a_rank_that_starts():
    timeouts = Timeouts.for_engine(Options(stall_timeout_s=20), 300, 600)
    group = Group(IN_ALL_REDUCE, WARMING_UP, timeouts=timeouts)
    assert group.run(600) is None
    group.reports[1] = COMPILING
    assert group.run(19) is None
    assert "(stall_timeout_s = 20 s)" in group.run(3)


def test_a_rank_that_has_finished_ends_only_one_that_waits_for_it():
    group = Group(COMPILING, changed(IDLE, goodbye=True))
    assert group.run(600) is None
    group.reports[0] = IN_ALL_REDUCE
    assert "rank 1 in vLLM's execute_model (timeout_s = 30 s): it has shut down" in group.run(32)


@pytest.mark.parametrize("in_a_server", [False, True])
def test_a_late_rank_that_catches_up_and_leaves_is_not_blamed_for_the_wait_before(in_a_server):
    group = Group(IN_DISPATCH, COMPILING, in_a_server=in_a_server)
    assert group.run(120) is None
    group.reports[1] = changed(IDLE, goodbye=True)
    assert group.run(29) is None and "it has shut down" in group.run(2)


def test_in_a_server_it_ends_an_idle_one_too():
    group = Group(IDLE, changed(IDLE, goodbye=True), in_a_server=True)
    group.run(1)
    group.cut_off.add(1)
    assert group.run(29) is None and "it has shut down" in group.run(2)


@pytest.mark.parametrize(
    ("peer_dies", "cause"), [(False, "rank 0 is lost: its core died"), (True, "lost rank 1")]
)
def test_a_cores_death_is_the_cause_unless_a_peer_died_too(peer_dies, cause):
    group = Group(changed(IDLE, goodbye=True), IDLE)
    group.ranks[0].note_orphaned("its core")
    assert group.run(0.5) is None and not group.ranks[0].may_leave()
    if peer_dies:
        group.cut_off.add(1)
        group.ranks[0].note_end(1)
    assert cause in group.run(2)


def test_one_rank_alone_is_warned_of_and_never_ended_for_being_late():
    group = Group(COMPILING, timeouts=Timeouts.for_engine(Options(), inf, 600))
    assert group.run(5000) is None
    assert group.log[0][-1].endswith("It is alive, so the wait goes on.")


@pytest.mark.parametrize(
    ("options", "limits", "wanted"),
    [
        ({}, (300, 600), (30, 1800, 14400)),
        ({}, (7200, 20000), (30, 7200, 20000)),
        ({}, (20000, 600), (30, 20000, 20000)),
        ({}, (1e10, 600), (30, 1e10, 1e8)),
        ({"timeout_s": 3600}, (300, 600), (3600, 3600, 14400)),
        ({"stall_timeout_s": 5, "startup_timeout_s": 60}, (inf, 20000), (30, 5, 60)),
    ],
)
def test_the_deadlines_follow_the_engines_unless_they_are_given(options, limits, wanted):
    timeouts = Timeouts.for_engine(Options(**options), *limits)
    assert (timeouts.silence_s, timeouts.stall_s, timeouts.startup_s) == wanted

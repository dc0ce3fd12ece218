"""The heartbeat across processes: what must end them, and what must not."""

import ctypes
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress

import psutil
import pytest
import torch
import torch.distributed as dist
from support import scrapes
from support.processes import share_the_gpu
from support.running import is_running
from support.watched_ranks import (
    GIVE_UP_S,
    PAST_THE_TIMEOUT_S,
    STEP,
    TIMEOUT_S,
    hang,
    hold_the_gil,
)

from ep_plugin.errors import LoadError, RankLostError
from ep_plugin.health import sockets
from ep_plugin.health.messages import Call
from ep_plugin.ranks import Ranks

pytestmark = pytest.mark.slow


def last_rank_gets(rank, number):
    rank.start()
    if rank.index == rank.ranks.size - 1:
        time.sleep(0.5)
        rank.signal_self(number)
    hang()


@pytest.mark.parametrize("size", [2, 3])
def test_a_stopped_peer_ends_all_the_others_and_is_killed(job, size):
    ranks = job(size, last_rank_gets, signal.SIGSTOP)
    pid = ranks.processes[-1].pid
    for index in range(size - 1):
        wanted = f"rank {size - 1} is lost: its process (pid {pid}) has been stopped for timeout_s"
        assert wanted in ranks.fault(index)
    assert ranks.status(size - 1) == -signal.SIGKILL
    assert scrapes.timeouts_in(ranks.folder) == [1] * (size - 1) + [0]


def host_freezes(rank):
    rank.start()
    if rank.index == 1:
        (rank.folder / "monitor").write_text(str(rank.monitor().pid))
        rank.monitor().suspend()
        rank.signal_self(signal.SIGSTOP)
    hang()


def test_a_silent_host_ends_the_others(job, tmp_path):
    try:
        line = job(2, host_freezes).fault(0)
    finally:
        os.kill(int((tmp_path / "monitor").read_text()), signal.SIGKILL)
    assert "rank 0 gave up waiting for rank 1 (timeout_s = 3 s): no heartbeat." in line


def engine_core_gets(rank, number):
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as core:
        rank.start(engine_pid=core.pid if rank.index == 1 else None)
        if rank.index == 1:
            core.send_signal(number)
        hang()


@pytest.mark.parametrize(
    ("number", "text"), [(signal.SIGSTOP, "stopped"), (signal.SIGKILL, "died")]
)
def test_so_does_a_stopped_or_dead_engine_core(job, number, text):
    line = job(2, engine_core_gets, number).fault(0)
    assert "rank 1 is lost: its engine core (pid " in line and text in line


def users_program_is_stopped(rank):
    rank.start(may_be_killed=False)
    resume = f"sleep {PAST_THE_TIMEOUT_S}; kill -CONT {os.getpid()}"
    with subprocess.Popen(["sh", "-c", resume]):
        rank.signal_self(signal.SIGSTOP)
    time.sleep(1)


def test_a_users_own_program_may_be_stopped_and_continued(job):
    job(1, users_program_is_stopped).assert_ends_well()


def test_a_killed_peer_ends_all_the_others(job):
    ranks = job(3, last_rank_gets, signal.SIGKILL)
    for index in (0, 1):
        assert "lost rank 2: its process died." in ranks.fault(index)
        assert f"rank {index} saw rank 2 disappear." in (ranks.folder / "stderr").read_text()
    assert scrapes.timeouts_in(ranks.folder) == [0, 0, 0]


def dies_slowly(rank):
    """Like a worker whose last thread still frees GPU memory: its sockets are open, and it is
    still its monitor's parent."""
    rank.start(stall_s=PAST_THE_TIMEOUT_S)
    rank.call = Call("a step")
    if rank.index == 1:
        time.sleep(0.5)
        ctypes.PyDLL(None).pthread_exit(None)
    hang()


def test_so_does_one_that_takes_long_to_be_gone(job):
    assert "rank 0 lost rank 1" in job(2, dies_slowly).fault(0)


def ended_by_the_engine_after_a_death(rank):
    rank.start()
    monitors = [None, None]
    dist.all_gather_object(monitors, rank.monitor().pid)
    peers_monitor = psutil.Process(monitors[1])
    rank.ranks.wait_for_all()
    if rank.index == 0:
        while is_running(peers_monitor):
            time.sleep(0.001)
    else:
        time.sleep(0.5)
    rank.signal_self(signal.SIGKILL)


def test_a_killed_peer_is_named_even_if_the_engine_kills_the_others_at_once(job, tmp_path):
    assert job(2, ended_by_the_engine_after_a_death).status(0) == -signal.SIGKILL
    give_up = time.monotonic() + 20
    while not (lines := re.findall(r"rank \d saw .*", (tmp_path / "stderr").read_text())):
        assert time.monotonic() < give_up
        time.sleep(0.1)
    assert lines == ["rank 0 saw rank 1 disappear."]


def killed_in_a_step(rank):
    transport = rank.transport()
    rank.start(transport)
    delivery = transport.dispatch(*rank.batch, STEP)
    if rank.index == 1:
        time.sleep(0.5)
        rank.signal_self(signal.SIGKILL)
    with suppress(RankLostError):  # as vLLM does, whose worker then exits with status 0
        transport.combine(delivery)


def test_a_rank_that_outlives_a_killed_peer_does_not_exit_as_if_all_were_well(job):
    line = job(2, killed_in_a_step).fault(0)
    assert "rank 0 lost rank 1 in combine of layer 7: its process died." in line


def close_while_a_peer_is_dying(rank):
    pids = rank.ranks.share(os.getpid())
    rank.start()
    monitors = rank.ranks.share(rank.monitor().pid)
    if rank.index == 1:
        rank.monitor().suspend()
        rank.signal_self(signal.SIGSTOP)
    while psutil.Process(pids[1]).status() != psutil.STATUS_STOPPED:
        time.sleep(0.01)
    os.kill(pids[1], signal.SIGKILL)
    threading.Timer(0.5, os.kill, [monitors[1], signal.SIGCONT]).start()
    rank.heartbeat.close()


def test_nor_does_one_that_learns_of_the_death_as_it_leaves(job):
    assert "its process died." in job(2, close_while_a_peer_is_dying).fault(0)


def rank_1_misses(rank, phase, how):
    transport = rank.transport()
    rank.start(transport, stall_s=GIVE_UP_S if how == "close" else TIMEOUT_S + 1)
    if phase == "combine" or rank.index != 1:
        delivery = transport.dispatch(*rank.batch, STEP)
    if rank.index != 1:
        transport.combine(delivery)
    elif how == "close":
        rank.heartbeat.close()
    hang()


@pytest.mark.parametrize(("size", "phase"), [(2, "dispatch"), (3, "combine")])
def test_a_phase_that_outlasts_the_stall_deadline_names_layer_and_rank(job, size, phase):
    ranks = job(size, rank_1_misses, phase, "hang")
    for index in range(size):
        line = ranks.fault(index)
        assert "(stall_timeout_s = 4 s): rank 1 is late in no step; rank 0" in line
        assert f" in {phase} of layer 7." in line


def test_a_rank_that_has_shut_down_is_not_waited_for(job):
    line = job(2, rank_1_misses, "combine", "close").fault(0)
    assert "waiting for rank 1 in combine of layer 7 (timeout_s = 3 s): it has shut down." in line


def rank_1_is_late(rank, wait):
    transport = rank.transport()
    rank.start(transport)
    delivery = transport.dispatch(*rank.batch, STEP)
    if rank.index == 1:
        wait(PAST_THE_TIMEOUT_S)
    delivery.results.copy_(delivery.x)
    assert (transport.combine(delivery) == 2).all()


@pytest.mark.parametrize("wait", [time.sleep, hold_the_gil], ids=["sleeps", "holds-the-gil"])
def test_a_rank_that_is_late_for_longer_than_the_timeout_ends_nothing(job, wait):
    job(2, rank_1_is_late, wait).assert_ends_well()


def peer_dies_while_the_gil_is_held(rank):
    rank.start()
    if rank.index == 1:
        time.sleep(0.5)
        rank.signal_self(signal.SIGKILL)
    hold_the_gil(10 * GIVE_UP_S)


def test_a_rank_that_cannot_exit_by_itself_is_killed(job):
    assert job(2, peer_dies_while_the_gil_is_held).status(0) == -signal.SIGKILL


def monitor_is_killed(rank):
    rank.start()
    if rank.index == 1:
        rank.monitor().kill()
    time.sleep(PAST_THE_TIMEOUT_S)
    rank.ranks.wait_for_all()
    if rank.index == 1:
        rank.signal_self(signal.SIGKILL)
    hang()


def test_a_monitor_that_is_killed_is_replaced(job):
    ranks = job(2, monitor_is_killed)
    assert "rank 0 lost rank 1: its process died." in ranks.fault(0)
    assert ranks.lines(1, "") == ["WARNING ep-plugin: rank 1 starts its monitor again (status -9)."]


def monitor_cannot_start(rank):
    if rank.index == 1:
        sys.executable = "/bin/false"
    with pytest.raises(LoadError, match=r"on rank 1: the heartbeat's monitor did not start"):
        rank.start()
    (rank.folder / f"refused{rank.index}").touch()


def test_one_that_cannot_start_stops_the_load(job, tmp_path):
    ranks = job(2, monitor_cannot_start)
    assert None not in (ranks.status(0), ranks.status(1))
    assert len(list(tmp_path.glob("refused*"))) == 2


def rank_1_misses_a_replay(rank):
    share_the_gpu()
    device = torch.device("cuda", 0)
    transport = rank.transport(device, dist.new_group(backend="nccl"))

    def run():
        delivery = transport.dispatch(*rank.batch, STEP)
        delivery.results.copy_(delivery.x)
        return transport.combine(delivery)

    rank.serving = False
    rank.start(transport, stall_s=TIMEOUT_S)
    run().cpu()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        result = run()
    graph.replay()
    assert (result == 2).all()
    assert transport.position()[0] == 8  # one eager round and one replay
    rank.ranks.wait_for_all()
    rank.serving = True
    if rank.index == 0:
        graph.replay()
        result.cpu()
        (rank.folder / "result").touch()
    hang()


@pytest.mark.gpu
def test_a_phase_that_does_not_end_inside_a_replayed_graph(job, tmp_path):
    ranks = job(2, rank_1_misses_a_replay)
    for index in (0, 1):
        wanted = "rank 1 is late in no step; rank 0 is in dispatch of layer 7."
        assert wanted in ranks.fault(index)
    assert not (tmp_path / "result").exists()


def logging_blocks(rank):
    rank.log.acquire()
    last_rank_gets(rank, signal.SIGKILL)


def test_the_exit_does_not_wait_for_a_blocked_log(job):
    ranks = job(2, logging_blocks)
    assert (ranks.status(0), ranks.lines(0)) == (1, [])


def engine_fails(rank):
    if rank.index == 0:
        rank.sample = lambda: 1 / 0
    rank.start()
    time.sleep(PAST_THE_TIMEOUT_S)
    rank.ranks.wait_for_all()
    if rank.index == 1:
        rank.signal_self(signal.SIGKILL)
    hang()


def test_an_error_in_sampling_the_engine_neither_ends_the_ranks_nor_leaves_them_unwatched(job):
    ranks = job(2, engine_fails)
    assert "rank 0 lost rank 1: its process died." in ranks.fault(0)
    (error,) = ranks.lines(0, "ERROR")
    assert "rank 0 cannot tell where it is: ZeroDivisionError" in error


def leave_early(rank):
    rank.start()
    if rank.index == 1:
        rank.heartbeat.close()
        os._exit(0)
    if rank.index == 0:  # rank 2 just returns
        time.sleep(PAST_THE_TIMEOUT_S)


def test_ranks_may_finish_long_before_another(job):
    job(3, leave_early).assert_ends_well()


def pause_within_a_step(rank):
    transport = rank.transport()
    rank.start(transport, stall_s=TIMEOUT_S)
    rank.call = Call("a step")
    if rank.index == 1:
        time.sleep(0.2)
        rank.signal_self(signal.SIGSTOP)
        time.sleep(0.2)
    transport.combine(transport.dispatch(*rank.batch, STEP))


def test_all_ranks_may_be_paused_together(job):
    ranks = job(2, pause_within_a_step)
    first, second = (psutil.Process(process.pid) for process in ranks.processes)
    give_up = time.monotonic() + GIVE_UP_S
    while second.status() != psutil.STATUS_STOPPED:
        assert time.monotonic() < give_up
        time.sleep(0.01)
    paused = [second, first, *first.children(), *second.children()]
    for process in paused:
        process.suspend()
    time.sleep(PAST_THE_TIMEOUT_S)
    for process in paused:
        process.resume()
    ranks.assert_ends_well()


def in_a_subgroup(rank):
    group = dist.new_group([0, 2])
    if rank.index != 1:
        rank.ranks = Ranks(group, group, GIVE_UP_S)
        rank.start()
        if rank.index == 2:
            time.sleep(0.5)
            rank.signal_self(signal.SIGKILL)
        hang()


def test_the_ranks_may_be_a_subgroup(job):
    ranks = job(3, in_a_subgroup)
    assert "rank 0 lost rank 1" in ranks.fault(0)
    assert ranks.status(1) == 0


def listen(rank):
    def connections():
        return set(psutil.Process().net_connections("tcp"))

    stock = sockets._listen

    def listen_and_get_a_stray_call():
        listener = stock()
        assert listener.getsockname()[0] == "127.0.0.1"
        with socket.create_connection(listener.getsockname()) as stray:
            stray.sendall(b"GET / HTTP/1.0\r\nHost: localhost\r\n\r\n")
        return listener

    sockets._listen = listen_and_get_a_stray_call
    before = connections()
    rank.start()
    added = [(c.laddr.ip, c.status) for c in connections() - before]
    assert added == [("127.0.0.1", psutil.CONN_ESTABLISHED)] * 2
    rank.ranks.wait_for_all()

    if rank.index == 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "absent0"
    with pytest.raises(LoadError, match=r"rank 1: absent0 has no address.*GLOO_SOCKET_IFNAME"):
        rank.start()


def test_it_listens_where_gloo_does_and_only_at_load(job):
    job(2, listen).assert_ends_well()

"""The heartbeat across processes: what must end them, and what must not."""

import logging
import multiprocessing
import os
import signal
import socket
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

from ep_plugin.errors import LoadError, PeerLostError
from ep_plugin.ops.timers import UNTIMED
from ep_plugin.transports import Deadline, Shape, Step, liveness, mesh
from ep_plugin.transports.collective import CollectiveTransport
from ep_plugin.transports.heartbeat import Heartbeat
from ep_plugin.transports.progress import Progress
from ep_plugin.transports.ranks import Ranks

TIMEOUT_S, MARGIN_S = 1.5, 1.0
PAST_THE_DEADLINE_S = TIMEOUT_S + MARGIN_S + 1
PATIENCE_S = 120
STEP = Step(7, 4)
CPU = torch.device("cpu")


class Rank:
    """What a scenario has in each process. It plays the engine too."""

    def __init__(self, index, size, folder):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        liveness.MARGIN_S, liveness.DEATH_S = MARGIN_S, 0.5
        self.index, self.folder = index, folder
        self.log = logging.FileHandler(folder / f"log{index}")
        self.log.setFormatter(logging.Formatter("%(levelname)s %(message)s"))
        logging.getLogger("ep_plugin").addHandler(self.log)
        dist.init_process_group("gloo", f"file://{folder}/store", rank=index, world_size=size)
        self.ranks = Ranks(dist.group.WORLD, dist.group.WORLD, PATIENCE_S)
        self.serving, self.call = True, None
        scrapes.export_to(folder, index)

    def start(self, progress=None, startup_timeout_s=PATIENCE_S, deadline=None):
        deadline = deadline or Deadline(TIMEOUT_S, startup_timeout_s, lambda: self.serving)
        self.heartbeat = Heartbeat(self.ranks, deadline, lambda: self.call)
        self.heartbeat.watch(progress)
        self.ranks.wait_for_all()

    def transport(self, device=CPU, group=None):
        shape = Shape(8, 2, 4, STEP.bound, torch.float32)
        deadline = Deadline(TIMEOUT_S, PATIENCE_S, lambda: self.serving)
        with device:
            self.batch = torch.ones(4, 8), torch.ones(4, 2), torch.zeros(4, 2, dtype=torch.int32)
        return CollectiveTransport(shape, group or dist.group.WORLD, deadline, device)

    def signal_self(self, number):
        os.kill(os.getpid(), number)


def hang():
    threading.Event().wait()


def _play(scenario, index, size, folder, arguments):
    scenario(Rank(index, size, folder), *arguments)


class Job:
    def __init__(self, folder, size, scenario, arguments):
        context = multiprocessing.get_context("forkserver")  # support.processes preloads torch
        self.folder = folder
        self.processes = [
            context.Process(target=_play, args=(scenario, index, size, folder, arguments))
            for index in range(size)
        ]
        for process in self.processes:
            process.start()

    def lines(self, index, level="CRITICAL"):
        lines = (self.folder / f"log{index}").read_text().splitlines()
        return [line for line in lines if line.startswith(level)]

    def status(self, index):
        self.processes[index].join(PATIENCE_S)
        return self.processes[index].exitcode

    def verdict(self, index):
        assert self.status(index) == 1
        (line,) = self.lines(index)
        assert line.endswith(f"Rank {index} exits.")
        return line

    def assert_ends_quietly(self):
        indices = range(len(self.processes))
        assert [(self.status(i), self.lines(i, "")) for i in indices] == [(0, [])] * len(indices)


@pytest.fixture
def job(tmp_path):
    jobs = []

    def start(size, scenario, *arguments):
        jobs.append(Job(tmp_path, size, scenario, arguments))
        return jobs[-1]

    yield start
    for process in (process for job in jobs for process in job.processes):
        process.kill()
        process.join()


def last_rank_gets(rank, number):
    rank.start()
    if rank.index == rank.ranks.size - 1:
        time.sleep(0.5)
        rank.signal_self(number)
    hang()


@pytest.mark.parametrize("size", [2, 3])
def test_a_stopped_peer_ends_all_the_others(job, size):
    ranks = job(size, last_rank_gets, signal.SIGSTOP)
    for index in range(size - 1):
        wanted = f"gave up waiting for rank {size - 1} (timeout_s = 1.5 s): no heartbeat."
        assert wanted in ranks.verdict(index)
    *waiters, stopped = scrapes.timeouts_in(ranks.folder)
    assert any(waiters) and not stopped  # the others may hear the verdict before their own is due


def test_a_killed_peer_ends_all_the_others(job):
    ranks = job(3, last_rank_gets, signal.SIGKILL)
    for index in (0, 1):
        assert "lost rank 2: its process died." in ranks.verdict(index)
        assert ranks.lines(index, "WARNING") == [
            f"WARNING ep-plugin: rank {index} saw rank 2 disappear."
        ]
    assert scrapes.timeouts_in(ranks.folder) == [0, 0, 0]


def killed_in_a_step(rank):
    transport = rank.transport()
    rank.start(transport.progress)
    delivery = transport.dispatch(*rank.batch, STEP)
    if rank.index == 1:
        time.sleep(0.5)
        rank.signal_self(signal.SIGKILL)
    with suppress(PeerLostError):  # as vLLM does, whose worker then exits with status 0
        transport.combine(delivery)


def test_a_rank_that_outlives_a_killed_peer_does_not_exit_as_if_all_were_well(job):
    line = job(2, killed_in_a_step).verdict(0)
    assert "rank 0 lost rank 1 in combine of layer 7: its process died." in line


def close_while_a_peer_is_dying(rank):
    pids = rank.ranks.share(os.getpid())
    rank.start()
    if rank.index == 1:
        rank.signal_self(signal.SIGSTOP)
    while psutil.Process(pids[1]).status() != psutil.STATUS_STOPPED:
        time.sleep(0.01)
    threading.Timer(0.5, os.kill, [pids[1], signal.SIGKILL]).start()
    rank.heartbeat.close()


def test_nor_does_one_that_learns_of_the_death_as_it_leaves(job):
    assert "its process died." in job(2, close_while_a_peer_is_dying).verdict(0)


def rank_1_misses(rank, phase, how):
    transport = rank.transport()
    rank.start(transport.progress)
    if phase == "combine" or rank.index != 1:
        delivery = transport.dispatch(*rank.batch, STEP)
    if rank.index != 1:
        transport.combine(delivery)
    elif how == "stop":
        rank.signal_self(signal.SIGSTOP)
    elif how == "close":
        rank.heartbeat.close()
    hang()


@pytest.mark.parametrize(
    ("size", "phase", "how", "sign"),
    [
        (2, "dispatch", "hang", "alive, but behind"),
        (3, "combine", "hang", "alive, but behind"),
        (3, "dispatch", "stop", "no heartbeat"),
        (2, "combine", "close", "it has shut down"),
    ],
)
def test_a_phase_that_does_not_end_names_layer_and_rank(job, size, phase, how, sign):
    ranks = job(size, rank_1_misses, phase, how)
    for index in range(size):
        if index != 1 or how == "hang":
            wanted = f"waiting for rank 1 in {phase} of layer 7 (timeout_s = 1.5 s): {sign}."
            assert wanted in ranks.verdict(index)


def rank_1_misses_a_replay(rank):
    share_the_gpu()
    device = torch.device("cuda", 0)
    transport = rank.transport(device, dist.new_group(backend="nccl"))

    def run():
        delivery = transport.dispatch(*rank.batch, STEP)
        delivery.results.copy_(delivery.x)
        return transport.combine(delivery)

    rank.serving = False
    rank.start(transport.progress)
    run().cpu()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        result = run()
    graph.replay()
    assert (result == 2).all()
    assert transport.progress.read().count == 8  # one eager round and one replay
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
        wanted = "rank 0 gave up waiting for rank 1 in dispatch of layer 7 (timeout_s = 1.5 s)"
        assert wanted in ranks.verdict(index)
    assert not (tmp_path / "result").exists()


def rank_1_hangs_outside(rank, its_call):
    rank.start()
    if rank.index == 1:
        time.sleep(0.5)
        rank.call = its_call
        hang()
    rank.call = "the all-reduce"
    with suppress(RuntimeError):
        dist.all_reduce(torch.ones(1))


@pytest.mark.parametrize(("size", "its_call"), [(2, None), (3, "the sampler")])
def test_a_stall_outside_our_phases_says_where_each_rank_is(job, size, its_call):
    ranks = job(size, rank_1_hangs_outside, its_call)
    for index in range(size):
        line = ranks.verdict(index)
        assert "is stuck in the all-reduce (timeout_s = 1.5 s)" in line
        assert f"rank 1 in {its_call or 'no step'}" in line


def logging_blocks(rank):
    rank.log.acquire()
    last_rank_gets(rank, signal.SIGKILL)


def test_the_exit_does_not_wait_for_a_blocked_log(job):
    ranks = job(2, logging_blocks)
    assert (ranks.status(0), ranks.lines(0)) == (1, [])


def engine_fails(rank):
    def is_serving():
        return rank.call is None or 1 / 0

    rank.start(deadline=Deadline(TIMEOUT_S, PATIENCE_S, is_serving))
    rank.call = "a step" if rank.index == 0 else None
    hang()


def test_an_error_in_the_heartbeat_does_not_leave_the_ranks_unwatched(job):
    assert "the heartbeat of rank 0 failed: ZeroDivisionError" in job(2, engine_fails).verdict(1)


def stopped_while_starting(rank):
    rank.serving = rank.index == 0
    rank.start(startup_timeout_s=2)
    if rank.index == 1:
        rank.signal_self(signal.SIGSTOP)
    hang()


def test_start_up_has_a_deadline_too(job):
    assert "rank 1 (startup_timeout_s = 2 s)" in job(2, stopped_while_starting).verdict(0)


def busy_then_idle(rank):
    progress = Progress(CPU)
    rank.start(progress)
    # Many short steps, one long step whose phases end, and then nothing.
    for step in range(round(PAST_THE_DEADLINE_S * 10)):
        rank.call = step
        time.sleep(0.1)
    for _ in range(round(PAST_THE_DEADLINE_S * 10)):
        with progress.inside("dispatch", STEP, UNTIMED):
            time.sleep(0.1)
    rank.call = None
    time.sleep(PAST_THE_DEADLINE_S)


def test_neither_work_nor_rest_trips_it(job):
    job(2, busy_then_idle).assert_ends_quietly()


def slow_start(rank):
    progress = Progress(CPU)
    rank.serving = rank.index != 2
    rank.start(progress)
    if rank.index == 2:
        sys.setswitchinterval(60)  # silent as well: it holds the GIL, as a compiler may
        until = time.monotonic() + PAST_THE_DEADLINE_S
        while time.monotonic() < until:
            pass
        sys.setswitchinterval(0.005)
        rank.serving = True
        time.sleep(0.4)  # the wait so far does not count against timeout_s
        dist.barrier()
    else:
        rank.call = "the first step"
        with progress.inside("dispatch", STEP, UNTIMED):
            dist.barrier()


def test_timeout_s_does_not_apply_while_any_rank_starts(job):
    job(3, slow_start).assert_ends_quietly()


def leave_early(rank):
    rank.start()
    if rank.index == 1:
        rank.heartbeat.close()
        os._exit(0)
    if rank.index == 0:  # rank 2 just returns
        time.sleep(PAST_THE_DEADLINE_S)


def test_ranks_may_finish_long_before_another(job):
    job(3, leave_early).assert_ends_quietly()


def pause_within_a_step(rank):
    transport = rank.transport()
    rank.start(transport.progress)
    rank.call = "a step"
    if rank.index == 1:
        time.sleep(0.2)
        rank.signal_self(signal.SIGSTOP)
        time.sleep(0.2)
    transport.combine(transport.dispatch(*rank.batch, STEP))


def test_all_ranks_may_be_paused_together(job):
    ranks = job(2, pause_within_a_step)
    first, second = (psutil.Process(process.pid) for process in ranks.processes)
    give_up = time.monotonic() + PATIENCE_S
    while second.status() != psutil.STATUS_STOPPED:
        assert time.monotonic() < give_up
        time.sleep(0.01)
    first.suspend()
    time.sleep(TIMEOUT_S + liveness.MARGIN_S + 1)
    first.resume()
    second.resume()
    ranks.assert_ends_quietly()


def in_a_subgroup(rank):
    group = dist.new_group([0, 2])
    if rank.index != 1:
        rank.ranks = Ranks(group, group, PATIENCE_S)
        rank.start()
        if rank.index == 2:
            time.sleep(0.5)
            rank.signal_self(signal.SIGKILL)
        hang()


def test_the_ranks_may_be_a_subgroup(job):
    ranks = job(3, in_a_subgroup)
    assert "rank 0 lost rank 1" in ranks.verdict(0)
    assert ranks.status(1) == 0


def sockets(rank):
    def connections():
        return set(psutil.Process().net_connections("tcp"))

    listen = mesh._listen

    def listen_and_get_a_stray_call():
        listener = listen()
        assert listener.getsockname()[0] == "127.0.0.1"
        with socket.create_connection(listener.getsockname()) as stray:
            stray.sendall(b"GET / HTTP/1.0\r\nHost: localhost\r\n\r\n")
        return listener

    mesh._listen = listen_and_get_a_stray_call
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
    job(2, sockets).assert_ends_quietly()

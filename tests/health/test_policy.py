"""The heartbeat only finds a fault. A policy that does not exit keeps its process."""

import queue
import signal
import time

import pytest
from support.watched_ranks import GIVE_UP_S

from ep_plugin.health.monitor import EXIT_S


class Survive:
    ends_process = False

    def __init__(self):
        self.faults = queue.Queue()

    def handle(self, rank, fault):
        self.faults.put((rank, fault))


def last_rank_is_lost(rank, number, kind):
    if rank.index == 2:
        rank.start()
        time.sleep(0.5)
        rank.signal_self(number)
    rank.start(policy=(policy := Survive()))
    told, fault = policy.faults.get(timeout=GIVE_UP_S)
    assert (told, fault.kind, fault.ranks) == (rank.index, kind, (2,))
    time.sleep(EXIT_S + 1)  # after which the monitor would have killed it
    rank.heartbeat.close()
    assert policy.faults.empty()


@pytest.mark.parametrize(
    ("number", "kind"), [(signal.SIGKILL, "died"), (signal.SIGSTOP, "stopped")]
)
def test_the_other_ranks_get_the_fault_once_and_live_on(job, number, kind):
    ranks = job(3, last_rank_is_lost, number, kind)
    assert [ranks.status(index) for index in range(3)] == [0, 0, -signal.SIGKILL]
    assert ranks.lines(0) == ranks.lines(1) == []

"""Processes under a heartbeat, each of which plays a scenario."""

import ctypes
import logging
import multiprocessing
import os
import threading
import time

import psutil
import torch
import torch.distributed as dist

from ep_plugin.health.heartbeat import Heartbeat
from ep_plugin.health.messages import Role
from ep_plugin.health.timeouts import Timeouts
from ep_plugin.ranks import Ranks
from ep_plugin.transports.base import NO_DEADLINE, ConnectArgs, Shape, Step
from ep_plugin.transports.collective import CollectiveTransport
from support import scrapes

TIMEOUT_S = 3
PAST_THE_TIMEOUT_S = TIMEOUT_S + 2
GIVE_UP_S = 120
STEP = Step(7, 4)
CPU = torch.device("cpu")


class Rank:
    """What a scenario has in each process. It plays the engine too."""

    def __init__(self, index, size, folder):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        self.index, self.folder = index, folder
        os.dup2(os.open(folder / "stderr", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
        self.log = logging.FileHandler(folder / f"log{index}")
        self.log.setFormatter(logging.Formatter("%(levelname)s %(message)s"))
        logging.getLogger("ep_plugin").addHandler(self.log)
        dist.init_process_group("gloo", f"file://{folder}/store", rank=index, world_size=size)
        self.ranks = Ranks(dist.group.WORLD, dist.group.WORLD, GIVE_UP_S)
        self.serving, self.call = True, None
        scrapes.export_to(folder, index)

    def start(self, transport=None, stall_s=GIVE_UP_S, policy=None, **more):
        timeouts = Timeouts(TIMEOUT_S, stall_s, GIVE_UP_S)
        self.heartbeat = Heartbeat(self.ranks, timeouts, self.sample, Role(**more), policy)
        if transport is not None:
            self.heartbeat.watch(transport.position)
        time.sleep(1)  # until the monitors have heard each other
        self.ranks.wait_for_all()

    def sample(self):
        return self.serving, self.call

    def transport(self, device=CPU, group=None):
        shape = Shape(8, 2, 4, STEP.bound, torch.float32)
        with device:
            self.batch = torch.ones(4, 8), torch.ones(4, 2), torch.zeros(4, 2, dtype=torch.int32)
        ranks = Ranks(dist.group.WORLD, group or dist.group.WORLD, GIVE_UP_S)
        return CollectiveTransport(ConnectArgs(shape, ranks, None, (), (), NO_DEADLINE, device))

    def monitor(self):
        return psutil.Process(self.heartbeat._monitor.pid)

    def signal_self(self, number):
        os.kill(os.getpid(), number)


def hang():
    threading.Event().wait()


def hold_the_gil(seconds):
    """As a compiler's native code may."""
    ctypes.PyDLL(None).sleep(seconds)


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
        self.processes[index].join(GIVE_UP_S)
        return self.processes[index].exitcode

    def fault(self, index):
        assert self.status(index) == 1
        (line,) = self.lines(index)
        assert line.endswith(f"Rank {index} exits.")
        return line

    def assert_ends_well(self):
        indices = range(len(self.processes))
        assert [(self.status(i), self.lines(i)) for i in indices] == [(0, [])] * len(indices)

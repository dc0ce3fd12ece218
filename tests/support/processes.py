"""Runs a function on several ranks, each a process of its own."""

import faulthandler
import multiprocessing
import os
import traceback
from contextlib import contextmanager
from multiprocessing import forkserver
from multiprocessing.connection import wait
from pathlib import Path
from unittest import mock

import torch

from integration.demo.server import ENVIRONMENT

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch", "ep_plugin.layer"])
_with_vllm = forkserver.ForkServer()
_with_vllm.set_forkserver_preload(["support.before_building"])
needs_vllm = False  # whether the running test is marked so


def _start(process):
    """For a test of vLLM, from a second fork server that has imported it. That may open a GPU."""
    if not needs_vllm or torch.cuda.is_available():
        return process.start()
    paths = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.getenv("PYTHONPATH")]))
    with mock.patch.dict(os.environ, ENVIRONMENT, PYTHONPATH=paths, TRITON_INTERPRET="0"):
        _with_vllm.ensure_running()
    with mock.patch.object(forkserver, "connect_to_new_process", _with_vllm.connect_to_new_process):
        process.start()


def share_the_gpu():
    """NCCL accepts one GPU twice if the ranks seem to be on different hosts."""
    os.environ.update(NCCL_HOSTID=f"rank-{os.getpid()}", NCCL_NET="Socket", NCCL_RAS_ENABLE="0")
    os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")


def _serve(connection, rank, set_up, arguments):
    os.environ.update(ENVIRONMENT)
    os.environ.pop("TRITON_INTERPRET", None)
    torch.set_num_threads(1)
    context = None
    while True:
        function, args, timeout = connection.recv()
        faulthandler.dump_traceback_later(timeout - 1)  # shows where a rank hangs
        try:
            context = context or set_up(rank, *arguments)
            connection.send((True, function(context, *args)))
        except BaseException:
            connection.send((False, traceback.format_exc()))
        faulthandler.cancel_dump_traceback_later()


class Processes:
    """Each process calls set_up(rank, *arguments) once. run(f, *args) is then the list of their
    f(what set_up returned, *args). After a failure they are ended, as ranks may be out of step."""

    def __init__(self, size, set_up, *arguments):
        self.size = size
        self._pipes, self._processes = [], []
        for rank in range(size):
            ours, theirs = _context.Pipe()
            process = _context.Process(target=_serve, args=(theirs, rank, set_up, arguments))
            _start(process)
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    @property
    def alive(self):
        return bool(self._processes)

    def run(self, function, *args, timeout=300):
        results = {}
        try:
            for pipe in self._pipes:
                pipe.send((function, args, timeout))
            while len(results) < self.size:
                ready = wait([p for p in self._pipes if p not in results], timeout)
                assert ready, f"a rank did not finish in {timeout} s"
                for pipe in ready:
                    ok, results[pipe] = pipe.recv()
                    assert ok, f"on rank {self._pipes.index(pipe)}:\n{results[pipe]}"
        except BaseException:
            self.close()
            raise
        return [results[pipe] for pipe in self._pipes]

    def run_to_exit(self, function, *args, timeout=120):
        """The exit codes, with None for a process that is still there after `timeout`."""
        for pipe in self._pipes:
            pipe.send((function, args, timeout))
        for process in self._processes:
            process.join(timeout)
        return [process.exitcode for process in self._processes]

    def close(self):
        while self._processes:
            process = self._processes.pop()
            process.kill()
            process.join()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


@contextmanager
def shared_process(start, *leading):
    """Gives run(f, *args), which is f(context, *leading, *args) in the one process of start(). That
    is started on first use, and again after a failure."""
    running = None

    def run(function, *args):
        nonlocal running
        if running is None or not running.alive:
            running = start()
        return running.run(function, *leading, *args)[0]

    try:
        yield run
    finally:
        if running is not None:
            running.close()

"""Deadlines for MORI's calls on the host, which wait for the other ranks without one."""

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

import torch

from ep_plugin.errors import LoadError
from ep_plugin.ops.library import on_device
from ep_plugin.ranks import Ranks

T = TypeVar("T")

POLL_S = 0.5


def start(action: Callable[[], T], device: torch.device) -> Future[T]:
    """Runs `action` on a new thread, which the process does not wait for when it exits.

    HIP's last error ends with that thread. MORI's probes leave one, which torch would raise later.
    """
    future: Future[T] = Future()

    def run() -> None:
        try:
            with on_device(device):
                future.set_result(action())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="ep-plugin-mori", daemon=True).start()
    return future


def together(ranks: Ranks, device: torch.device, what: str, action: Callable[[], T], fix: str) -> T:
    """Like Ranks.together, for an action in which ranks wait for each other. If it fails on one,
    it never returns on the rest, so they keep talking while it runs."""
    give_up_at = time.monotonic() + ranks.startup_timeout_s
    future = start(lambda: (action(), os.sched_getaffinity(0)), device)
    while True:
        done = bool(wait([future], POLL_S).done)
        error = future.exception() if done else None
        failure = None if error is None else f"{type(error).__name__}: {error}"
        states = ranks.share((done, failure, time.monotonic() > give_up_at))
        for rank, (_, failure, _) in enumerate(states):
            if failure is not None:
                raise LoadError(f"on rank {rank}: MORI could not {what} ({failure}). {fix}")
        waiting = [str(rank) for rank, (done, _, _) in enumerate(states) if not done]
        if not waiting:
            result, cpus = future.result()
            # MORI binds its caller to the cores near the GPU. LLVM's OpenMP unbinds a new thread.
            os.sched_setaffinity(0, cpus & os.sched_getaffinity(0) or cpus)
            return result
        if any(late for _, _, late in states):
            raise LoadError(
                f"MORI did not {what} on rank(s) {', '.join(waiting)} within startup_timeout_s = "
                f"{ranks.startup_timeout_s:g} s. If it is only slow, raise that option. {fix}"
            )

"""Tells the heartbeat what a worker is doing. vLLM has no hook for that, and under graph replay our
Python never runs, so this samples the threads' stacks."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any

from torch.autograd import profiler

from ep_plugin.engines.vllm import seam
from ep_plugin.engines.vllm.stacks import name_of, other_threads
from ep_plugin.metrics.counters import Counters


@dataclass(frozen=True)
class Call:
    """It holds the frames, since the next step's would reuse their ids."""

    frames: frozenset[FrameType]
    device_work: int
    place: str = field(compare=False)

    def __str__(self) -> str:
        return self.place


class Activity:
    def __init__(self, config: Any, on_shutdown: Callable[[], None]) -> None:
        self._cache_config = config.cache_config
        self._on_shutdown = on_shutdown
        self._serving = False
        self._device_work = 0

    def is_serving(self) -> bool:
        """As of the last sample. A worker that profiles or moves its weights may keep its peers
        waiting for minutes, so it counts as starting."""
        return self._serving

    def note_counters(self, counters: Counters) -> Counters:
        """Passes the metrics on. While they move, a host that waits for its GPU is not stuck."""
        self._device_work = sum(counters.moments.tolist()) + int(counters.ended)
        return counters

    def sample(self) -> Call | None:
        stacks = other_threads()
        names = {name_of(frame) for stack in stacks for frame in stack}
        if names & seam.SHUTDOWN_FRAMES:  # vLLM may kill the process before that has ended
            self._on_shutdown()
            return None
        started = self._cache_config.num_gpu_blocks is not None and not any(
            name.rpartition(".")[2] in seam.STARTING_CALLS for name in names
        )
        self._serving = (
            started
            and not names & seam.SLOW_FRAMES
            and not profiler._is_profiler_enabled  # as it stops, it holds the GIL and silences us
        )
        if not started:  # a warm-up step may compile for any time, on all ranks at once
            return None

        steps = {}
        for stack in stacks:
            if calls := [frame for frame in stack if name_of(frame) in seam.STEP_FRAMES]:
                steps[calls[0]] = f"vLLM's {calls[0].f_code.co_name} at {_line(stack[0])}"
        if steps:
            return Call(frozenset(steps), self._device_work, " and ".join(steps.values()))
        # Requests for a stopped engine core reach no worker, so none would ever wait for it.
        if seam.OWN_PROCESS_FRAME in names and _is_stopped(os.getppid()):
            return Call(
                frozenset(), 0, f"the wait for its stopped engine core (pid {os.getppid()})"
            )
        return None


def current_step() -> frozenset[FrameType] | None:
    """The steps that other threads are in and that should end soon. A core whose requests all wait
    takes one empty step after another, so it matters whether they are the same ones."""
    frames = [frame for stack in other_threads() for frame in stack]
    if any(name_of(frame) in seam.SLOW_FRAMES for frame in frames):
        return None
    return frozenset(frame for frame in frames if name_of(frame) in seam.STEP_FRAMES) or None


def _line(frame: FrameType) -> str:
    code = frame.f_code
    return f"{code.co_name} ({Path(code.co_filename).name}:{frame.f_lineno})"


def _is_stopped(pid: int) -> bool:
    try:
        return "\nState:\tT" in Path(f"/proc/{pid}/status").read_text()
    except OSError:  # it has just ended
        return False

"""Ends a data-parallel engine core that waits for another one in vain.

The cores meet in an all-reduce of their own, which waits for half an hour. A core that is in it
does not see that its workers have exited, and so would keep a dead server up.
"""

import inspect
import os
import threading
import time
import traceback
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Any

from ep_plugin.engines.vllm import seam
from ep_plugin.engines.vllm.logs import log_as_vllm_does
from ep_plugin.engines.vllm.stacks import name_of, other_threads
from ep_plugin.errors import LoadError
from ep_plugin.health.timeouts import Timeouts
from ep_plugin.last_words import exit_with
from ep_plugin.options import read_options

POLL_S = 0.5
GRACE_S = 2.0  # for a core that has lost its workers to leave the all-reduce by itself


def watch_engine_cores() -> None:
    """A spawned core loads plugins as it starts. A forked one inherits them, and their hooks."""
    _watch_if_inside(seam.CORE_START_FRAME)
    os.register_at_fork(after_in_child=partial(_watch_if_inside, seam.CORE_FORK_FRAME))


def _watch_if_inside(wanted: str) -> None:
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if name_of(frame) == wanted:
            # What is wrong with the flag or with vLLM, the workers report.
            with suppress(LoadError, LookupError, AttributeError):
                config = frame.f_locals["vllm_config"]
                options = read_options(config.additional_config)
                if options is not None and config.parallel_config.data_parallel_size > 1:
                    watch = partial(_watch, Timeouts.for_engine(options).startup_s)
                    threading.Thread(target=watch, name="ep-plugin-core-watch", daemon=True).start()
            return
        if name_of(frame) == seam.CORE_START_FRAME:  # this is a worker, forked by its core
            return


def _watch(limit_s: float) -> None:
    """A core that profiles or reloads weights may keep the others waiting for minutes, so the limit
    is that of start-up. Polls are counted, as a clock would run on while all cores are paused."""
    log_as_vllm_does()
    call, waited_s, orphaned_s = None, 0.0, 0.0
    while True:
        time.sleep(POLL_S)
        last, call = call, _all_reduce()
        if call is None or call is not last:
            waited_s = orphaned_s = 0.0
            continue
        core = call.f_locals["self"]
        waited_s += POLL_S
        orphaned_s += POLL_S * _has_lost_its_workers(core.model_executor)
        if orphaned_s >= GRACE_S:
            why = "has lost its workers, and waits for another engine that is stuck."
        elif waited_s > limit_s:
            why = (
                f"gave up waiting for the other engines (startup_timeout_s = {limit_s:g} s). "
                "The one that does not say so is stuck."
            )
        else:
            continue
        exit_with(f"engine {core.engine_index} {why} It exits.", core._send_engine_dead)


def _all_reduce() -> FrameType | None:
    frames = (frame for stack in other_threads() for frame in stack)
    return next((frame for frame in frames if name_of(frame) == seam.CORE_SYNC_FRAME), None)


def _has_lost_its_workers(executor: Any) -> bool:
    """The callback is spent once the executor has ended those that were left."""
    return getattr(executor, "is_failed", False) and executor.failure_callback is None

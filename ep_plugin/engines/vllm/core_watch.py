"""A thread in each engine core. It tells the core's workers what it does, and ends it after them.

A core can hold a step up while its workers idle, so they report its call as their own. And a core
that waits in the cores' all-reduce does not see that its workers have exited.
"""

import inspect
import os
import tempfile
import threading
import time
import traceback
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from ep_plugin.engines.vllm import compatibility
from ep_plugin.engines.vllm.activity import Activity
from ep_plugin.engines.vllm.logs import log_as_vllm_does
from ep_plugin.engines.vllm.server_exit import kill_children_after_grace
from ep_plugin.engines.vllm.stacks import name_of, other_threads
from ep_plugin.errors import LoadError
from ep_plugin.health.exits import exit_with
from ep_plugin.health.messages import Call
from ep_plugin.runtime.flag import read_options

POLL_S = 0.25

_VARIABLE = "_EP_PLUGIN_ENGINE_CORE"  # its pid, and the file in which it keeps its call
_CALL_BYTES = 2048


def watch_engine_cores() -> None:
    """A spawned core loads plugins as it starts. A forked one inherits them, and their hooks."""
    _watch_if_inside(compatibility.CORE_START_FRAME)
    os.register_at_fork(after_in_child=partial(_watch_if_inside, compatibility.CORE_FORK_FRAME))


class ParentCore:
    """For a worker: the engine core that started it, if that is a process of its own."""

    def __init__(self) -> None:
        pid, _, descriptor = os.environ.get(_VARIABLE, "").partition(":")
        self.pid = int(pid) if pid == str(os.getppid()) else None
        self._file = Path(f"/proc/{pid}/fd/{descriptor}")

    def call(self) -> Call | None:
        if self.pid is None:
            return None
        try:
            return msgspec.json.decode(self._file.read_bytes(), type=Call | None)
        except (OSError, msgspec.DecodeError):  # it has ended, or is writing
            return None


def announce_death() -> None:
    """If this process is an engine core. A front end on another host has no other way to know."""
    if (core := _running_core()) is not None:
        core._send_engine_dead()


def _watch_if_inside(wanted: str) -> None:
    frames = {name_of(frame): frame for frame, _ in traceback.walk_stack(inspect.currentframe())}
    is_forked_worker = (
        wanted != compatibility.CORE_START_FRAME and compatibility.CORE_START_FRAME in frames
    )
    if wanted not in frames or is_forked_worker:
        return
    # What is wrong with the flag or with vLLM, the workers report.
    with suppress(LoadError, LookupError, AttributeError):
        if read_options(frames[wanted].f_locals["vllm_config"].additional_config) is not None:
            with tempfile.TemporaryFile() as file:
                descriptor = os.dup(file.fileno())
            os.environ[_VARIABLE] = f"{os.getpid()}:{descriptor}"
            watch = partial(_watch, descriptor)
            threading.Thread(target=watch, name="ep-plugin-core-watch", daemon=True).start()


def _watch(descriptor: int) -> None:
    while (core := _running_core()) is None:
        time.sleep(2 * POLL_S)
    log_as_vllm_does()
    if not hasattr(core.model_executor, "is_failed"):  # the worker is this process
        return
    activity = Activity()
    while not core.model_executor.is_failed:
        with suppress(OSError):  # on a full disk, only the core's place is missing
            os.pwrite(descriptor, msgspec.json.encode(activity.sample()).ljust(_CALL_BYTES), 0)
        time.sleep(POLL_S)
    threading.Thread(target=core._send_engine_dead, daemon=True).start()
    kill_children_after_grace()
    exit_with(f"engine {core.engine_index} has lost a worker, and exits.")


def _running_core() -> Any:
    frames = (frame for stack in other_threads() for frame in stack)
    loop = next(
        (frame for frame in frames if name_of(frame) in compatibility.CORE_LOOP_FRAMES), None
    )
    return None if loop is None else loop.f_locals["self"]

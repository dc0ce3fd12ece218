"""The hooks on an engine core, and its thread that tells its workers what it does.

A core can hold a step up while its workers idle, so they report its call as their own. And a core
that waits in the cores' all-reduce does not see that its workers have exited, so we end it.
"""

import os
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from ep_plugin.engines.vllm import patches
from ep_plugin.engines.vllm.activity import ACTIVITY, report_calls
from ep_plugin.engines.vllm.logs import log_as_vllm_does
from ep_plugin.engines.vllm.server_exit import kill_children_after_grace
from ep_plugin.health.exits import exit_with
from ep_plugin.health.messages import Call

POLL_S = 0.25

_VARIABLE = "_EP_PLUGIN_ENGINE_CORE"  # its pid, and the file in which it keeps its call
_CALL_BYTES = 2048

_running: Any = None  # the core of this process, while it serves


def watch_this_core() -> None:
    """Before the core starts its workers."""
    with tempfile.TemporaryFile() as file:
        descriptor = os.dup(file.fileno())
    os.environ[_VARIABLE] = f"{os.getpid()}:{descriptor}"
    for loop in patches.CORE_LOOPS:
        loop.wrap(partial(_serve, descriptor))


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
    if (core := _running) is not None:
        core._send_engine_dead()


def _serve(descriptor: int, stock: Callable[[Any], None], core: Any) -> None:
    global _running
    log_as_vllm_does()
    report_calls(patches.CORE_CALLS)
    if hasattr(core.model_executor, "is_failed"):  # or else the worker is this process
        watch = partial(_watch, core, descriptor)
        threading.Thread(target=watch, name="ep-plugin-core-watch", daemon=True).start()
    _running = core
    try:
        stock(core)
    finally:
        _running = None


def _watch(core: Any, descriptor: int) -> None:
    while not core.model_executor.is_failed:
        call = msgspec.json.encode(ACTIVITY.current_call())
        with suppress(OSError):  # on a full disk, only the core's place is missing
            os.pwrite(descriptor, call.ljust(_CALL_BYTES), 0)
        time.sleep(POLL_S)
    threading.Thread(target=core._send_engine_dead, daemon=True).start()
    kill_children_after_grace()
    exit_with(f"engine {core.engine_index} has lost a worker, and exits.")

"""Makes `vllm serve` exit at once, and with status 1, when it ends without a signal to do so.

By itself it takes up to 10 s to find a dead engine and clean up, and in most modes it then exits
with 0. None of this touches a program that embeds vLLM.
"""

import atexit
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from multiprocessing.connection import wait
from pkgutil import resolve_name
from typing import Any

from ep_plugin.engines.vllm import compatibility
from ep_plugin.engines.vllm.logs import log_as_vllm_does
from ep_plugin.health.exits import exit_with
from ep_plugin.runtime.flag import read_options

GRACE_S = 1.5  # for the ranks to log the cause, and for open requests to get their error
POLL_S = 0.1

_VARIABLE = "_EP_PLUGIN_VLLM_SERVE"  # set in the command's process, and so in all that it starts

_signals: list[int] = []  # that have asked this process to stop
_failing = threading.Lock()


def is_in_a_server() -> bool:
    return _VARIABLE in os.environ


def watch_serve_command() -> None:
    """Plugins load while vLLM builds its parser, which is before it looks the command up."""
    module, name = compatibility.SERVE_COMMAND.split(":")
    command = getattr(sys.modules.get(module), name.partition(".")[0], None)
    if command is None:
        return
    stock = command.cmd

    @wraps(stock)
    def cmd(args: Any) -> None:
        if read_options(getattr(args, "additional_config", None)) is None:
            return stock(args)  # type: ignore[no-any-return]
        os.environ[_VARIABLE] = "1"
        watch_server_process()
        _wrap(compatibility.SERVE_WAIT, _watch_engines)
        _wrap(compatibility.SUPERVISOR_START, _watch_servers)
        stock(args)  # the modes that have no event loop answer a signal with SystemExit
        _fail()

    command.cmd = staticmethod(cmd)


@cache
def watch_server_process() -> None:
    """For the command's process and each of its API servers."""
    if is_in_a_server():
        _wrap(compatibility.LOOP_SIGNALS, _note_signals)
        _wrap(f"{compatibility.ENGINE_CLIENT}.__init__", _watch_client)


def kill_children_after_grace() -> None:
    """With their own children, which are listed first, as some are orphans by then. Python's
    resource tracker is none of them, and stays to clean up."""
    import psutil  # which vLLM has

    doomed = []
    for child in multiprocessing.active_children():
        with suppress(psutil.Error):
            doomed += [process := psutil.Process(child.pid)]
            doomed += process.children(recursive=True)
    time.sleep(GRACE_S)
    if not _signals:
        for process in doomed:
            with suppress(psutil.Error):
                process.kill()


def _wrap(path: str, around: Callable[..., Any]) -> None:
    """around(stock, *its arguments) runs in its place. vLLM ends as it would if it lacks that."""
    module, _, name = path.partition(":")
    inner, _, name = name.rpartition(".")
    try:
        owner = resolve_name(f"{module}:{inner}")
        stock = getattr(owner, name)
    except (ImportError, AttributeError):
        return
    setattr(owner, name, wraps(stock)(lambda *args, **more: around(stock, *args, **more)))


def _note_signals(stock: Callable[..., None], loop: Any, number: int, *rest: Any) -> None:
    """In Python's own handler, which also runs while the loop is busy."""
    stock(loop, number, *rest)
    loops_handler = signal.getsignal(number)
    if number in (signal.SIGINT, signal.SIGTERM) and callable(loops_handler):

        def handler(*args: Any) -> None:
            _signals.append(number)
            loops_handler(*args)

        signal.signal(number, handler)
        signal.siginterrupt(number, False)


def _watch_client(stock: Callable[..., None], client: Any, *args: Any, **more: Any) -> None:
    stock(client, *args, **more)
    shutdown = client.shutdown

    def shut_down(*args: Any, **more: Any) -> None:
        if client.errored:  # it would kill the ranks before they have named the cause
            _fail()
        shutdown(*args, **more)

    client.shutdown = shut_down
    if not resolve_name("vllm.envs").VLLM_KEEP_ALIVE_ON_ENGINE_DEATH:
        _fail_when(lambda: bool(client.errored))


def _watch_engines(stock: Callable[..., None], **managers: Any) -> None:
    """The wait for several API servers goes on after an engine core has exited with 0."""
    if (engines := managers.get("engine_manager")) is not None:
        _fail_when(engines.manager_stopped.is_set)
    try:
        stock(**managers)
    except SystemExit:
        _signals.append(signal.SIGTERM)
        raise
    except Exception:  # which vLLM has logged. Its clean-up fails the open requests
        threading.Thread(target=_fail, daemon=False).start()
        raise


def _watch_servers(stock: Callable[..., None], supervisor: Any) -> None:
    stock(supervisor)
    sentinels = [child.sentinel for child in multiprocessing.active_children()]
    _fail_when(lambda: bool(wait(sentinels, 0)))


def _fail_when(has_failed: Callable[[], bool]) -> None:
    def poll() -> None:
        while not (_signals or has_failed()):
            time.sleep(POLL_S)
        _fail()

    threading.Thread(target=poll, name="ep-plugin-server-exit", daemon=True).start()


def _fail() -> None:
    """Returns only if a signal has come, which may have reached the engines first."""
    with _failing:
        if not _signals:
            kill_children_after_grace()
        if not _signals:
            log_as_vllm_does()
            message = "the server has lost an engine, and exits with status 1."
            exit_with(message, atexit._run_exitfuncs)

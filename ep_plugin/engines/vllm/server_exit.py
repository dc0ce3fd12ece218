"""Makes `vllm serve` exit at once, and with status 1, when it ends without a signal to do so.

By itself it takes up to 10 s to find a dead engine and clean up, and in most modes it then exits
with 0. None of this touches a program that embeds vLLM.
"""

import atexit
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import wait
from pkgutil import resolve_name
from typing import Any

import psutil

from ep_plugin.engines.vllm import compatibility, patches
from ep_plugin.engines.vllm.logs import log_as_vllm_does
from ep_plugin.health.exits import exit_with
from ep_plugin.metrics import directory
from ep_plugin.runtime.flag import read_options

GRACE_S = 1.5  # for the ranks to log the cause, and for open requests to get their error
POLL_S = 0.1

_VARIABLE = "_EP_PLUGIN_VLLM_SERVE"  # set in the command's process, and so in all that it starts

_signals: list[int] = []  # that have asked this process to stop
_failing = threading.Lock()


def is_in_a_server() -> bool:
    return _VARIABLE in os.environ


def is_supervised() -> bool:
    """Whether this is one of the servers of --data-parallel-multi-port-external-lb."""
    return os.environ.get(_VARIABLE) == "supervised"


def outlives_ranks(settings: Any) -> bool:
    """Of vLLM's arguments or its parallel configuration: whether it goes on when engines end. The
    plugin then neither watches nor ends any process."""
    return bool(settings.enable_elastic_ep or settings.enable_fault_tolerance)


def serve(stock: Callable[[Any], None], args: Any) -> None:
    """Plugins load while vLLM builds its parser, which is before it looks the command up."""
    options = read_options(getattr(args, "additional_config", None))
    if options is None or outlives_ranks(args):
        return stock(args)
    os.environ[_VARIABLE] = "1"
    with compatibility.blaming_vllm(options):
        watch_server_process()
        patches.SERVE_WAIT.wrap(_watch_engines)
        patches.SUPERVISOR_START.wrap(_watch_servers)
    stock(args)  # the modes that have no event loop answer a signal with SystemExit
    _fail()


def watch_server_process() -> None:
    """For the command's process and each of its API servers."""
    if is_in_a_server():
        patches.LOOP_SIGNALS.wrap(_note_signals)
        patches.CLIENT_INIT.wrap(_watch_client)


def kill_children_after_grace() -> None:
    """With their own children, which are listed first, as some are orphans by then. Python's
    resource tracker is none of them, and stays to clean up."""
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

    def shut_down(shutdown: Callable[..., None], *args: Any, **more: Any) -> None:
        if client.errored:
            _fail()
        shutdown(*args, **more)

    patches.CLIENT_SHUTDOWN.wrap(shut_down, client)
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
    os.environ[_VARIABLE] = "supervised"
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
            exit_with(message, directory.remove, atexit._run_exitfuncs)

"""Makes `vllm serve` exit at once, and with status 1, when it ends without having been asked to.

By itself it takes up to 10 s to find a dead engine and clean up, and in most modes it then exits
with 0. None of this touches a program that embeds vLLM.
"""

import atexit
import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from pkgutil import resolve_name
from typing import Any, NoReturn

from ep_plugin.engines.vllm import seam
from ep_plugin.engines.vllm.logs import log_as_vllm_does
from ep_plugin.health.exits import exit_with
from ep_plugin.options import read_options

GRACE_S = 1.5  # for the ranks to log the cause, and for open requests to get their error
POLL_S = 0.1

_VARIABLE = "_EP_PLUGIN_VLLM_SERVE"  # set in the command's process, and so in its API servers

_asked_to_stop = threading.Event()
_failing = threading.Lock()


def watch_serve_command() -> None:
    """Plugins load while vLLM builds its parser, which is before it looks the command up."""
    module, name = seam.SERVE_COMMAND.split(":")
    command = getattr(sys.modules.get(module), name.partition(".")[0], None)
    if command is None:
        return
    stock = command.cmd

    @wraps(stock)
    def cmd(args: Any) -> None:
        if read_options(getattr(args, "additional_config", None)) is None:
            return stock(args)  # type: ignore[no-any-return]
        os.environ[_VARIABLE] = "1"
        _wrap(seam.SERVE_WAIT, _fail_on_error)
        _wrap(seam.SUPERVISOR_SIGNAL, _note_request)
        stock(args)  # the other modes answer a signal with SystemExit
        if not _asked_to_stop.is_set():
            _fail()

    command.cmd = staticmethod(cmd)


@cache
def watch_engine_clients() -> None:
    """For each process that makes an engine's configuration."""
    if os.environ.get(_VARIABLE):
        _wrap(f"{seam.ENGINE_CLIENT}.__init__", _watch_client)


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


def _fail_on_error(stock: Callable[..., None], *args: Any, **more: Any) -> None:
    try:
        stock(*args, **more)
    except Exception:  # which vLLM has logged. Its clean-up fails the open requests
        threading.Thread(target=_fail, daemon=False).start()
        raise


def _note_request(stock: Callable[..., None], *args: Any) -> None:
    _asked_to_stop.set()
    stock(*args)


def _watch_client(stock: Callable[..., None], client: Any, *args: Any, **more: Any) -> None:
    """Its engine counts as errored after any shutdown, so what matters is which comes first."""
    stock(client, *args, **more)
    shutdown = client.shutdown

    def has_failed() -> bool:
        return bool(client.errored) and not _asked_to_stop.is_set()

    def shut_down(*args: Any, **more: Any) -> None:
        if has_failed():
            _fail()
        _asked_to_stop.set()
        shutdown(*args, **more)

    def poll() -> None:
        while not has_failed():
            if _asked_to_stop.wait(POLL_S):
                return
        _fail()

    client.shutdown = shut_down
    if not resolve_name("vllm.envs").VLLM_KEEP_ALIVE_ON_ENGINE_DEATH:
        threading.Thread(target=poll, name="ep-plugin-server-exit", daemon=True).start()


def _fail() -> NoReturn:
    with _failing:
        log_as_vllm_does()
        kill_children_after_grace()
        exit_with("the server has lost an engine, and exits with status 1.", atexit._run_exitfuncs)

"""The watch of an engine core, in functions named as those of vLLM."""

import os
import threading
import time
from types import FunctionType, SimpleNamespace

import pytest

from ep_plugin.engines.vllm import compatibility, core_watch


def named(path, function):
    module, name = path.split(":")
    return FunctionType(
        function.__code__.replace(co_name=name.rpartition(".")[2], co_qualname=name),
        {"__name__": module},
    )


@pytest.mark.parametrize(("flag", "watched"), [({}, True), (False, False), ({"typo": 1}, False)])
def test_only_a_core_with_the_flag_gets_a_thread(monkeypatch, flag, watched):
    monkeypatch.setenv(core_watch._VARIABLE, "")
    started = []
    monkeypatch.setattr(threading.Thread, "start", lambda thread: started.append(thread.name))
    config = SimpleNamespace(additional_config={"ep_plugin": flag})
    monkeypatch.setattr(core_watch.os, "register_at_fork", lambda **hooks: None)
    core_watch.watch_engine_cores()
    named(compatibility.CORE_START_FRAME, lambda vllm_config, load: load())(
        config, core_watch.watch_engine_cores
    )
    assert started == ["ep-plugin-core-watch"] * watched


def test_a_core_tells_its_workers_where_it_is_and_ends_once_one_has_died(monkeypatch):
    last_lines, told = [], threading.Event()
    changes = {"POLL_S": 0.01, "kill_children_after_grace": list, "log_as_vllm_does": list}
    for name, value in (changes | {"exit_with": last_lines.append}).items():
        monkeypatch.setattr(core_watch, name, value)
    descriptor = os.memfd_create("core")
    monkeypatch.setenv(core_watch._VARIABLE, f"{os.getpid()}:{descriptor}")
    assert core_watch.ParentCore().pid is None  # it is no parent of this process
    monkeypatch.setattr(os, "getppid", os.getpid)

    executor = SimpleNamespace(is_failed=False)
    core = SimpleNamespace(engine_index=3, model_executor=executor, _send_engine_dead=told.set)
    loop = named(min(compatibility.CORE_LOOP_FRAMES), lambda self, step, wait: step(wait))
    step = named(
        f"{compatibility._CORE}:EngineCoreProc._process_engine_step", lambda wait: wait(60)
    )
    threading.Thread(target=loop, args=(core, step, told.wait)).start()
    watch = threading.Thread(target=core_watch._watch, args=[descriptor], daemon=True)
    watch.start()
    while (call := core_watch.ParentCore().call()) is None and watch.is_alive():
        time.sleep(0.01)
    assert call.place == "vLLM's _process_engine_step" and not told.is_set()

    executor.is_failed = True
    watch.join(60)
    assert told.wait(60) and last_lines == ["engine 3 has lost a worker, and exits."]

"""The watch of an engine core, on a stand-in for one."""

import os
import threading
import time
from types import SimpleNamespace
from unittest import mock

import pytest

from ep_plugin.engines.vllm import core_watch, hooks
from ep_plugin.engines.vllm.activity import ACTIVITY


@pytest.mark.parametrize(
    ("flag", "in_the_front_end", "elastic", "watched"),
    [({}, False, False, 1), (False, False, False, 0), ({}, True, False, 0), ({}, False, True, 0)],
)
def test_only_a_core_with_the_flag_is_watched(
    monkeypatch, flag, in_the_front_end, elastic, watched
):
    monkeypatch.setattr(hooks, "_front_end_pid", os.getpid() if in_the_front_end else None)
    config, executor = SimpleNamespace(additional_config={"ep_plugin": flag}), mock.Mock()
    config.parallel_config = mock.Mock(enable_elastic_ep=elastic, enable_fault_tolerance=False)
    executor.uses_ray = False
    with mock.patch.object(core_watch, "watch_this_core") as watch:
        hooks._init_executor(executor.stock, executor, config)
    assert watch.call_count == watched
    executor.stock.assert_called_once_with(executor, config)


def test_a_core_tells_its_workers_where_it_is_and_ends_once_one_has_died(monkeypatch):
    last_lines, told = [], threading.Event()
    changes = {"POLL_S": 0.01, "kill_children_after_grace": list}
    for name, value in (changes | {"exit_with": last_lines.append}).items():
        monkeypatch.setattr(core_watch, name, value)
    descriptor = os.memfd_create("core")
    monkeypatch.setenv(core_watch._VARIABLE, f"{os.getpid()}:{descriptor}")
    assert core_watch.ParentCore().pid is None  # it is no parent of this process
    monkeypatch.setattr(os, "getppid", os.getpid)

    executor = SimpleNamespace(is_failed=False)
    core = SimpleNamespace(engine_index=3, model_executor=executor, _send_engine_dead=told.set)
    watch = threading.Thread(target=core_watch._watch, args=[core, descriptor], daemon=True)
    with ACTIVITY.during("vLLM's _process_engine_step", "step"):
        watch.start()
        while (call := core_watch.ParentCore().call()) is None and watch.is_alive():
            time.sleep(0.01)
    assert call.place == "vLLM's _process_engine_step" and not told.is_set()

    executor.is_failed = True
    watch.join(60)
    assert told.wait(60) and last_lines == ["engine 3 has lost a worker, and exits."]

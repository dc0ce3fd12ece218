"""The watch of an engine core, in functions named as those of vLLM."""

import threading
from types import FunctionType, SimpleNamespace

import pytest

from ep_plugin.engines.vllm import core_watch, seam


def named(path, function):
    module, name = path.split(":")
    return FunctionType(function.__code__.replace(co_qualname=name), {"__name__": module})


@pytest.mark.parametrize(
    ("flag", "engines", "watched"),
    [({}, 2, True), ({}, 1, False), (False, 2, False), ({"typo": 1}, 2, False)],
)
def test_only_a_data_parallel_core_with_the_flag_gets_a_thread(monkeypatch, flag, engines, watched):
    started = []
    monkeypatch.setattr(threading.Thread, "start", lambda thread: started.append(thread.name))
    config = SimpleNamespace(
        additional_config={"ep_plugin": flag},
        parallel_config=SimpleNamespace(data_parallel_size=engines),
    )
    monkeypatch.setattr(core_watch.os, "register_at_fork", lambda **hooks: None)
    core_watch.watch_engine_cores()
    named(seam.CORE_START_FRAME, lambda vllm_config, load: load())(
        config, core_watch.watch_engine_cores
    )
    assert started == ["ep-plugin-core-watch"] * watched


@pytest.mark.parametrize(
    ("failed", "callback", "message"),
    [
        (True, None, "engine 3 has lost its workers"),
        (True, print, "engine 3 gave up waiting for the other engines (startup_timeout_s = 0.3 s)"),
        (False, print, "engine 3 gave up waiting"),
    ],
    ids=["workers-gone", "workers-being-ended", "workers-alive"],
)
def test_a_core_that_waits_in_vain_is_ended(monkeypatch, failed, callback, message):
    def exit_with(line, tell_others):
        tell_others()
        raise SystemExit(line)

    for name, value in {"POLL_S": 0.01, "GRACE_S": 0.05, "exit_with": exit_with}.items():
        monkeypatch.setattr(core_watch, name, value)
    monkeypatch.setattr(core_watch, "log_as_vllm_does", lambda: None)
    told = threading.Event()
    executor = SimpleNamespace(is_failed=failed, failure_callback=callback)
    core = SimpleNamespace(engine_index=3, model_executor=executor, _send_engine_dead=told.set)
    all_reduce = named(seam.CORE_SYNC_FRAME, lambda self, wait: wait(60))
    threading.Thread(target=all_reduce, args=(core, told.wait)).start()
    with pytest.raises(SystemExit) as exited:
        core_watch._watch(0.3)
    assert message in str(exited.value)
    assert told.is_set()

"""Every patch of vLLM stands in one file, has its target, and is missed by name if that goes."""

import gc
import inspect
import re
import sys
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from unittest import mock

import pytest

from ep_plugin.engines import seam
from ep_plugin.engines.vllm import compatibility, patches
from ep_plugin.engines.vllm.activity import ACTIVITY
from ep_plugin.errors import LoadError
from ep_plugin.options import Options

EVERY = patches.every_patch()


def test_no_other_file_patches_vllm_or_looks_into_its_frames():
    forbidden = re.compile(r"setattr\(|@wraps|f_locals|walk_stack|_current_frames|_getframe")
    files = [f for f in Path(patches.__file__).parent.rglob("*.py") if f.name != "patches.py"]
    assert files and [f.name for f in files if forbidden.search(f.read_text())] == []


def test_a_patch_is_applied_once_and_keeps_the_signature(monkeypatch):
    class Command:
        @staticmethod
        def run(count):
            return count

    monkeypatch.setitem(sys.modules, "engine", module := ModuleType("engine"))
    module.Command = Command
    for _ in range(2):
        seam.Patch("engine:Command.run").wrap(lambda stock, count: stock(count) + 1)
    assert Command().run(1) == 2 and list(inspect.signature(Command.run).parameters) == ["count"]
    for absent in ("engine:Command.gone", "engine:Gone.run", "not_imported:run"):
        seam.Patch(absent).wrap_if_loaded(print)  # the flag may be off


@pytest.mark.vllm
@pytest.mark.parametrize("patch", EVERY, ids=lambda patch: patch.name)
def test_a_target_that_has_gone_stops_the_load_by_name(patch):
    resolve_name(patch.target)
    stock = seam.resolve_name

    def resolve(path):
        if path == patch.target:
            raise AttributeError(f"no {patch.name}")
        return stock(path)

    with (
        mock.patch.object(seam, "resolve_name", resolve),
        pytest.raises(LoadError, match=f"has changed the interface .*: no {patch.name}"),
        compatibility.known_vllm(Options()),
    ):
        pass


@pytest.mark.vllm
def test_changes_in_the_front_end_and_in_the_workers_are_named_together(monkeypatch):
    monkeypatch.setattr(patches, "MIDDLEWARE", seam.Patch("vllm.entrypoints.moved:init"))
    monkeypatch.setattr(patches, "WARM_UP", seam.Patch(f"{patches.WORKER}.gone"))
    with pytest.raises(LoadError, match=r"vllm.entrypoints.moved; .* no attribute 'gone'"):
        compatibility.check_front_end(Options())


@pytest.mark.vllm
def test_a_front_end_module_that_has_moved_is_missed_without_an_import(monkeypatch):
    moved = seam.Patch("vllm.entrypoints.launchers.moved:init_entrypoints_middleware")
    monkeypatch.setattr(patches, "MIDDLEWARE", moved)
    with pytest.raises(LoadError, match=r"there is no module vllm.entrypoints.launchers.moved"):
        compatibility.check_front_end(Options())


@pytest.mark.vllm
@pytest.mark.parametrize(
    "collective",
    [
        "vllm.distributed.utils:cpu_all_reduce_",
        "vllm.distributed.parallel_state:GroupCoordinator.all_reduce",
        "vllm.distributed.stateless_coordinator:StatelessGroupCoordinator.barrier",
        "vllm.distributed.eplb.eplb_communicator:TorchDistGlooStagedEplbCommunicator.execute",
    ],
)
def test_vllms_collectives_are_known_as_waits(collective):
    assert resolve_name(collective).__module__.startswith(compatibility.COLLECTIVES)


@pytest.mark.vllm
def test_a_workers_calls_are_reported_and_a_dropped_worker_is_freed():
    from vllm.v1.worker.gpu_worker import Worker

    from ep_plugin.engines.vllm.worker import WorkerState

    class Overriding(Worker):
        def __init__(self):
            pass

        def execute_model(self):
            return ACTIVITY.current_step() is not None, ACTIVITY.is_slow()

        compile_or_warm_up_model = shutdown = execute_model

    state, worker = (
        WorkerState(mock.Mock(**{"parallel_config.pipeline_parallel_size": 1})),
        Overriding(),
    )
    state.hook(worker, Options())
    state._runtime = runtime = mock.Mock()
    assert worker.execute_model() == (True, False) and not runtime.mock_calls
    assert worker.compile_or_warm_up_model() == (False, True)
    worker.shutdown()
    assert runtime.mock_calls == [mock.call.start_metrics(), mock.call.stop(False)]
    del worker
    gc.collect()
    assert state.worker() is None


def test_a_patch_and_its_check_hold_for_an_actor_of_ray(monkeypatch):
    ray = pytest.importorskip("ray")

    class Base:
        def loop(self):
            return ["stock"]

    class Actor(Base):
        pass

    class Overriding(Base):
        def loop(self):
            return ["own", *super().loop()]

    module = ModuleType("an_engine")
    module.Base = Base
    monkeypatch.setitem(sys.modules, module.__name__, module)
    actor = ray.remote(Actor).__ray_metadata__.modified_class  # this starts nothing
    patch = seam.Patch("an_engine:Base.loop", "self")
    assert seam.changes([patch]) == []
    patch.wrap(lambda stock, self: ["ours", *stock(self)])
    assert Base().loop() == actor().loop() == ["ours", "stock"]
    assert Overriding().loop() == ["own", "ours", "stock"]

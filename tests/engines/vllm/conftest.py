"""Two ranks for the layers of support.placed_layers, under DP or TP."""

import pytest
from support.in_vllm import become_worker
from support.placed_layers import set_up
from support.processes import Processes, shared_process


@pytest.fixture(scope="module", params=["dp2", "tp2"])
def mode(request):
    return request.param


@pytest.fixture(scope="module")
def started():
    """The latest processes of each mode."""
    latest = {}
    yield latest
    for processes in latest.values():
        processes.close()


@pytest.fixture
def workers(mode, started, tiny, tmp_path):
    if not (mode in started and started[mode].alive):
        sizes = (2, 1) if mode == "dp2" else (1, 2)
        started[mode] = Processes(2, set_up, tiny("mtp"), tmp_path / "store", *sizes)
    return started[mode]


@pytest.fixture(scope="module")
def in_worker(tiny, tmp_path_factory):
    def start():
        return Processes(1, become_worker, tiny("v3"), tmp_path_factory.mktemp("worker") / "store")

    with shared_process(start) as run:
        yield run

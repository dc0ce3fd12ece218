"""Two ranks for the layers of support.placed_layers, under DP or TP."""

import pytest
from support.placed_layers import set_up
from support.processes import Processes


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

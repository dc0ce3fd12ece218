"""Processes with the MORI wheel's Python and a stand-in for its native code."""

import os

import pytest
from support import mori_cluster
from support.mori_cluster import set_up_alone
from support.mori_stand_in import VARIABLE
from support.processes import Processes, shared_process


@pytest.fixture(scope="module")
def wheel():
    hint = "no amd-mori wheel; integration/toolchains/mori.sh unpacks it"
    return os.environ.get(VARIABLE) or pytest.skip(hint)


@pytest.fixture(scope="module")
def hosts(wheel, tmp_path_factory):
    """hosts(n) gives two hosts of n ranks each, which tests share while they stay in step."""
    running = {}

    def get(per_host=1):
        if per_host not in running or not running[per_host].alive:
            size, folder = 2 * per_host, tmp_path_factory.mktemp("hosts")
            running[per_host] = Processes(size, mori_cluster.join, size, folder, wheel, per_host)
        return running[per_host]

    yield get
    for processes in running.values():
        processes.close()


@pytest.fixture(scope="module")
def alone(wheel, tmp_path_factory):
    """alone(f, *args) runs in a process with MORI, which this one must never import."""
    folder = tmp_path_factory.mktemp("alone")
    with shared_process(lambda: Processes(1, set_up_alone, wheel, folder)) as call:
        yield call

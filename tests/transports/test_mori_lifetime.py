"""The mori transport's set-up, its closing, and the loss of a rank."""

import logging
import os
import re
import time
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from support import mori_cluster
from support.mori_cluster import (
    Layer,
)
from support.mori_stand_in import hang, machine

from ep_plugin.errors import LoadError
from ep_plugin.health.heartbeat import Heartbeat
from ep_plugin.health.messages import Role
from ep_plugin.health.timeouts import Timeouts
from ep_plugin.transports.base import Step
from ep_plugin.transports.mori import guard
from ep_plugin.transports.mori import transport as mori_transport


def broken_set_up(rank, call, hangs):
    clock = SimpleNamespace(monotonic=lambda: 0)

    def fault():
        if not hangs:
            raise RuntimeError("out of memory")
        clock.monotonic = lambda: rank.ranks.startup_timeout_s + 1
        hang()

    if rank.index == 1:
        machine.faults[call] = fault
    with patch.object(guard, "time", clock), pytest.raises(LoadError) as caught:
        Layer(rank)
    mori_cluster.rewire()
    return str(caught.value)


@pytest.mark.parametrize(
    ("call", "hangs", "message"),
    [
        ("mem_alloc", False, r"on rank 1: MORI could not build its ll op \(.*out of memory"),
        ("comm_create", True, r"not join the other ranks on rank\(s\) 0, 1 .*MORI_SOCKET_IFNAME"),
        ("combine_ll", True, r"not finish an empty ll step .* within startup_timeout_s"),
    ],
)
def test_set_up_that_fails_or_hangs_on_one_rank_stops_all(hosts, call, hangs, message):
    first, second = hosts().run(broken_set_up, call, hangs)
    assert first == second and re.search(message, first)


def bound_to_a_core(rank):
    before = os.sched_getaffinity(0)
    with patch.dict(machine.faults, comm_create=lambda: os.sched_setaffinity(0, {min(before)})):
        Layer(rank)
    assert os.sched_getaffinity(0) == {min(before)}
    os.sched_setaffinity(0, before)


def test_the_cores_that_mori_picks_go_to_the_loading_thread(hosts):
    hosts().run(bound_to_a_core)


def closing(rank):
    layer = Layer(rank, ll_max_tokens=8)
    machine.calls.clear()
    layer.transport.close()
    layer.transport.close()
    one_op = ["dev_comm_destroy", "window_deregister", "mem_free"]
    assert machine.calls == ["barrier", *one_op, *one_op, "comm_destroy"]
    with pytest.raises(ValueError, match="is closed"):
        layer(*layer.batch(1), 1)

    layer, lines = Layer(rank), []
    if rank.index == 0:
        machine.calls.clear()
        logging.getLogger("ep_plugin").addHandler(handler := logging.Handler())
        handler.emit = lambda record: lines.append(record.getMessage())
        with patch.object(mori_transport, "CLOSE_S", 0.5):
            layer.transport.close()
        assert machine.calls == ["barrier"]
        assert lines == ["ep-plugin: MORI stays open until the process ends (no answer in 0.5 s)."]
    mori_cluster.rewire()


def test_ops_close_before_the_communicator_and_closing_alone_does_not_hang(hosts):
    hosts().run(closing)


def disagree_on_the_bound(rank):
    layer = Layer(rank)
    x, weights, ids = layer.batch(8 if rank.index else 1)
    if rank.index:
        layer.transport.dispatch(x, weights, ids * 0, Step(0, 8))
    else:
        with pytest.raises(RuntimeError, match="more rows than this rank's bound allows"):
            layer(x, weights, ids, 1)


def test_more_rows_than_the_bound_allows_are_an_error_and_not_a_drop(hosts):
    hosts().run(disagree_on_the_bound)


def stall(rank, phase, folder):
    logging.basicConfig(filename=folder / f"{rank.index}.log")
    layer = Layer(rank)
    Heartbeat(rank.ranks, Timeouts(30, 2, 600), lambda: (True, None), Role()).watch(
        layer.transport.position
    )
    inputs = layer.batch(2)
    if rank.index == 0:
        layer(*inputs, 2)
        (folder / "returned").touch()
    elif phase == "combine":
        layer.transport.dispatch(*inputs, Step(7, 2))
    time.sleep(600)


@pytest.mark.parametrize("phase", ["dispatch", "combine"])
def test_the_heartbeat_ends_a_kernel_that_never_returns(hosts, tmp_path, phase):
    with hosts() as ranks:
        assert ranks.run_to_exit(stall, phase, tmp_path, timeout=60) == [1, 1]
    log = (tmp_path / "0.log").read_text()
    assert f"(stall_timeout_s = 2 s): rank 1 is late in no step; rank 0 is in {phase} of" in log
    assert not (tmp_path / "returned").exists()

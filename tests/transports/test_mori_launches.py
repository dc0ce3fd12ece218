"""Which launch settings reach MORI's kernels, and which are refused."""

import os
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from support import mori_cluster
from support.mori_cluster import R1, Layer, launch, launched, lay_out, plan_of
from support.mori_stand_in import MI300X, machine

from ep_plugin.errors import LoadError
from ep_plugin.transports.base import ConnectArgs
from ep_plugin.transports.facts import Site
from ep_plugin.transports.mori import library
from ep_plugin.transports.mori.connect import connect_mori
from ep_plugin.transports.topology import find_topology
from ep_plugin.tuning import Bucket

CPU = torch.device("cpu")


def auto_load(rank):
    layer = Layer(rank, capacity=130, ll_max_tokens=8)
    layer.check(*layer.batch(8), bound=8)
    assert launched() == [("dispatch_ll", 64, 2, 96, 64, 8), ("combine_ll", 64, 2, 96, 64, 8)]
    layer.check(*layer.batch(9 if rank.index else 1), bound=9)
    assert launched() == [("dispatch", 192, 2, 96, 64, 8), ("combine", 192, 2, 96, 64, 8)]
    assert [(plan.family, plan.capacity) for plan in layer.transport.plans] == [
        ("ll", 8),
        ("ht", 130),
    ]
    return str(layer.connection)


def test_auto_takes_mori_with_an_op_for_each_family_and_follows_the_bound(hosts):
    line, _ = hosts().run(auto_load)
    assert line.startswith("transport=mori (the ranks are on 2 hosts)")
    assert line.count("96(64 RDMA)x8 num_qp=2 settings=default") == 2


def overridden_load(rank):
    given = {"num_qp": 4, "dispatch": {"blocks": 32, "rdma_blocks": 21}, "combine": {"warps": 4}}
    layer = Layer(rank, geometry=given)
    layer.check(*layer.batch(3), bound=3)
    assert launched() == [("dispatch_ll", 64, 4, 32, 21, 8), ("combine_ll", 64, 4, 96, 64, 4)]
    assert "32(21 RDMA)x8/96(64 RDMA)x4 num_qp=4 settings=override" in str(layer.connection)

    with patch.dict(os.environ, MORI_EP_DISP_GEOM="16, 8, 4"):
        layer = Layer(rank, geometry=given)
    layer.check(*layer.batch(3), bound=3)
    assert launched() == [("dispatch_ll", 64, 4, 16, 8, 4), ("combine_ll", 64, 4, 96, 64, 4)]
    assert "16(8 RDMA)x4/96(64 RDMA)x4" in str(layer.connection)
    assert "MORI_EP_DISP_GEOM=16,8,4 sets dispatch, over the override" in str(layer.connection)


def test_qps_and_geometry_reach_the_kernels_and_the_log(hosts):
    hosts().run(overridden_load)


def bucketed_load(rank):
    layer = Layer(rank)
    small, large = launch(8, 4, 4), launch(64, 32, 8)
    buckets = (
        Bucket(small, small, None, 4),
        Bucket(large, launch(), None, 200),
        Bucket(small, small),
    )
    plans = [plan_of(*buckets, num_qp=1, source="profile", capacity=100)]
    topology, shape = find_topology(rank.ranks, CPU), replace(layer.shape, capacity=100)
    site = Site([mori_cluster.describe(CPU)] * 2, topology)
    transport = connect_mori(ConnectArgs(shape, rank.ranks, site, [0, 0, 1, 1], plans, None, CPU))
    layer.layer = replace(layer.layer, transport=transport)
    launched()
    layer.check(*layer.batch(4), bound=4)
    assert launched() == [("dispatch_ll", 64, 1, 8, 4, 4), ("combine_ll", 64, 1, 8, 4, 4)]
    layer.check(*layer.batch(1), bound=5)
    assert launched() == [("dispatch_ll", 128, 1, 64, 32, 8), ("combine_ll", 128, 1, 96, 64, 8)]
    (plan,) = transport.plans
    assert plan.resolved.source == "profile"
    assert plan.resolved.settings.buckets == (
        Bucket(small, small, num_qp=1, max_tokens=4),
        Bucket(large, launch(96, 64, 8), num_qp=1),
    )


def test_settings_that_change_with_the_bound_get_an_op_each(hosts):
    hosts().run(bucketed_load)


def lay_out_r1(_, plan, variables=None, gpu=None):
    """For 2 x 8 GPUs: what is reported, or the refusal."""
    with patch.dict(os.environ, variables or {}), patch.object(machine, "gpu", gpu or machine.gpu):
        try:
            plan, config = lay_out(R1, plan)
        except LoadError as error:
            return str(error)
        op = object.__new__(library.MoriApi().op)
        op._internode_buckets = op._internode_geometry_buckets(config)
    for tokens in (1, 4, 5, 8, 9, 16, 17, 4096):
        if tokens <= plan.capacity:
            bucket = plan.resolved.settings.bucket(tokens)
            assert bucket.dispatch == launch(*op._internode_geom_for("dispatch", tokens))
            assert bucket.combine == launch(*op._internode_geom_for("combine", tokens))
    return plan.resolved


def test_with_nothing_set_moris_own_lookup_decides(alone):
    resolved = alone(lay_out_r1, plan_of())
    assert (resolved.source, resolved.settings.bucket(1).num_qp) == ("table", 2)
    assert resolved.reason == "asked; the geometry is from MORI's table"
    assert [bucket.max_tokens for bucket in resolved.settings.buckets] == [4, 8, 16, None]
    short = alone(lay_out_r1, plan_of(capacity=8))
    assert [bucket.max_tokens for bucket in short.settings.buckets] == [4, None]

    missed = alone(lay_out_r1, plan_of(source="profile"), None, MI300X)
    assert missed.source == "default" and "its table has no entry" in missed.reason
    assert missed.settings.buckets == (Bucket(launch(96, 64, 8), launch(96, 64, 8), num_qp=2),)


def test_what_is_not_pinned_stays_with_moris_table(alone):
    resolved = alone(lay_out_r1, plan_of(Bucket(launch(warps=2), launch()), source="override"))
    assert resolved.source == "override"
    assert "the rest of the geometry is from MORI's table" in resolved.reason
    assert {bucket.dispatch.warps for bucket in resolved.settings.buckets} == {2}
    assert len({bucket.dispatch.blocks for bucket in resolved.settings.buckets}) > 1
    only_qps = alone(lay_out_r1, plan_of(num_qp=8, source="profile"))
    assert (only_qps.source, only_qps.settings.bucket(1).num_qp) == ("profile", 8)


def test_one_variable_is_named_and_turns_the_table_off_for_both_phases(alone):
    resolved = alone(lay_out_r1, plan_of(), {"MORI_EP_COMB_GEOM": "80,40,16"})
    assert resolved.source == "override"
    assert "MORI_EP_COMB_GEOM=80,40,16 sets combine; the rest" in resolved.reason
    assert resolved.settings.buckets == (Bucket(launch(96, 64, 8), launch(80, 40, 16), num_qp=2),)


@pytest.mark.parametrize(
    ("triple", "message"),
    [
        ((64, 32, 0), "warps must be from 1 to 16"),
        ((64, 32, 17), "warps must be from 1 to 16"),
        ((1, 1, 8), "blocks must be 2 or more"),
        ((-8, 4, 8), "blocks must be 2 or more"),
        ((64, 0, 8), "rdma_blocks must be from 1 to 63"),
        ((64, 64, 8), "rdma_blocks must be from 1 to 63"),
        ((81, 40, 16), "only 80 such blocks are sure to be resident on 80 CUs"),
        ((161, 40, 6), "only 160 such blocks"),
    ],
)
def test_geometry_that_mori_would_clamp_or_hang_on_is_refused(alone, triple, message):
    pinned = alone(lay_out_r1, plan_of(Bucket(launch(), launch(*triple))))
    assert message in pinned and "ll combine" in pinned and '"geometry"' in pinned
    variable = alone(lay_out_r1, plan_of(), {"MORI_EP_DISP_GEOM": ",".join(map(str, triple))})
    assert message in variable and "unset MORI_EP_DISP_GEOM" in variable


def test_values_that_do_not_fit_moris_own_are_refused(alone):
    fewer_blocks = plan_of(Bucket(launch(blocks=44), launch()))  # too few only for the last row
    assert "blocks=44, rdma_blocks=48" in alone(lay_out_r1, fewer_blocks)
    assert "only 40 such blocks" in alone(lay_out_r1, plan_of(), None, (20, 90402, 0x74A1))
    assert "num_qp is 0" in alone(lay_out_r1, plan_of(num_qp=0))


@pytest.mark.parametrize("value", ["64,32", "64,32,8,1", "64x32x8", "64,,8", " ", "6 4,32,8"])
def test_a_malformed_variable_is_refused(alone, value):
    message = alone(lay_out_r1, plan_of(), {"MORI_EP_COMB_GEOM": value})
    assert f"MORI_EP_COMB_GEOM is {value!r}. Give blocks, RDMA blocks and warps" in message

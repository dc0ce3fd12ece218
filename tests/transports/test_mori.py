"""The mori transport, on the real wheel's Python and a stand-in for its native code."""

import logging
import os
import re
import sys
import time
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import test_diagnosis
import test_transports as common
import torch
from msgspec import structs
from support import cluster, mori_cluster
from support.mori_cluster import HIDDEN, Layer, capture
from support.mori_stand_in import MI300X, VARIABLE, hang, machine
from support.processes import Processes, shared_process
from support.toolchains import ROOT, run

from ep_plugin import reference
from ep_plugin.errors import LoadError
from ep_plugin.health.heartbeat import Heartbeat
from ep_plugin.health.messages import Role
from ep_plugin.health.timeouts import Timeouts
from ep_plugin.options import Options
from ep_plugin.runtime.connect import layer_of
from ep_plugin.runtime.planning import Site
from ep_plugin.runtime.planning.mori import why_mori_does_not_fit
from ep_plugin.runtime.self_check import self_check
from ep_plugin.tools.check.report import Request
from ep_plugin.tools.check.strict import check
from ep_plugin.tools.ranks.world import World
from ep_plugin.tools.workloads.models import Model
from ep_plugin.transports import Shape, Step
from ep_plugin.transports.mori import connect_mori, geometry, guard, library, support, why_no_mori
from ep_plugin.transports.mori import transport as mori_transport
from ep_plugin.transports.topology import Topology
from ep_plugin.tuning import Bucket, Launch, Plan, Resolved, Settings
from ep_plugin.tuning.gpus import Gpu

CPU = torch.device("cpu")
R1 = Shape(7168, 8, 256, 4096, torch.bfloat16)
FAMILIES, WIRES = ["ll", "ht"], ["bf16", "fp8"]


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


def set_up_alone(_, wheel, folder):
    mori_cluster.install(wheel, folder)
    return True


@pytest.fixture(scope="module")
def alone(wheel, tmp_path_factory):
    """alone(f, *args) runs in a process with MORI, which this one must never import."""
    folder = tmp_path_factory.mktemp("alone")
    with shared_process(lambda: Processes(1, set_up_alone, wheel, folder)) as call:
        yield call


def test_importing_the_plugin_does_not_import_mori(wheel):
    code = "import sys, ep_plugin.layer, ep_plugin.transports.mori; print('mori' in sys.modules)"
    assert run(sys.executable, "-c", code, cwd=ROOT, PYTHONPATH=wheel).split()[-1] == "False"


# What arrives, and what returns


def kernels_of(rank, case, family, wire):
    machine.launches.clear()
    case(rank.given(family=family, wire=wire))
    return {(kernel, request["dtype"]) for kernel, request in machine.launches}


@pytest.mark.parametrize(("family", "wire"), [("ll", "bf16"), ("ht", "fp8")])
@pytest.mark.parametrize(
    "case",
    [
        *(common.idle_rank, common.masked_ids, common.repeated_ids, common.padding),
        *(common.capacity, common.every_phase_is_counted, common.batch_independence),
    ],
)
def test_the_cases_of_every_transport(hosts, case, family, wire):
    wanted = {
        "ll": {("dispatch_ll", "bf16"), ("combine_ll", "bf16")},
        "ht": {("dispatch", "fp8_fnuz"), ("combine", "bf16")},
    }
    assert hosts().run(kernels_of, case, family, wire) == [wanted[family]] * 2


def counted(rank):
    layer = Layer(rank, wire="fp8")
    test_diagnosis.counts(rank, layer)
    assert layer.transport.buffer_bytes > rank.ranks.size * 16 * layer.shape.combined_bytes


def test_tokens_bytes_and_bad_values_are_counted(hosts):
    hosts().run(counted)


def hard_steps(rank, family, wire):
    layer = Layer(rank, capacity=65, family=family, wire=wire)
    experts = layer.shape.num_experts
    for seed, counts in enumerate([(65, 3, 0, 9), (0, 0, 0, 1), (0, 0, 0, 0), (2, 2, 2, 2)]):
        cluster.dawdle(rank, seed)
        layer.check(*layer.batch(counts[rank.index], seed), bound=max(counts))
    x, weights, ids = layer.batch(65)
    layer.check(x, weights, torch.full_like(ids, experts - 1), bound=65)  # fills one rank

    x, weights, ids = layer.batch(5)
    ids.copy_(torch.tensor([[-1, -1], [3, -1], [experts, 0], [-5, 2**31 - 1], [7, 0]]))
    x[0] = weights[1, 1] = torch.nan
    x[4] *= 1000  # a scale that went astray would show
    layer.check(x, weights, ids, bound=9)
    self_check(7, layer.experts, layer.transport, rank.ranks)
    layer.transport.close()


@pytest.mark.parametrize("wire", WIRES)
@pytest.mark.parametrize("family", FAMILIES)
def test_two_hosts_of_two_ranks_match_float64(hosts, family, wire):
    hosts(2).run(hard_steps, family, wire)


def strict_check(rank, wire):
    options = Options(transport="mori", wire=wire, ll_max_tokens=4, timeout_s=120)
    world = World(rank.ranks, Topology.of(rank.ranks, CPU), CPU, False, options, lambda _: None)
    return check(Request(Model("small", HIDDEN, 96, 6, 32), (3, 70), 70), world)


@pytest.mark.parametrize("wire", WIRES)
def test_the_strict_check_passes_with_24_experts_on_a_rank(hosts, wire):
    for report in hosts(2).run(strict_check, wire):
        assert report.ok, report.error
        assert (report.transport, report.wire, report.hosts) == ("mori", wire, 2)
        assert [row.family for row in report.rows if row.delivered] == FAMILIES


def as_bits(*parts):
    rows = torch.cat([part.view(torch.uint8) for part in parts], dim=1)
    return sorted(map(bytes, rows.numpy()))


def exact_delivery(rank, arch, encoding, hidden):
    with patch.object(mori_cluster.site, "arch", arch):
        layer = Layer(rank, hidden=hidden, wire="fp8")
    x, weights, ids = layer.batch(9 - rank.index)
    delivery = layer.transport.dispatch(x, weights, ids, Step(0, 9))
    assert (delivery.x.dtype, delivery.scales.dtype) == (encoding, torch.float32)
    got = (delivery.x, delivery.scales, delivery.topk_weights, delivery.topk_ids)
    assert all(len(part) == 4 * 9 and part.is_contiguous() for part in (*got, delivery.results))
    x_buffer, weights_buffer, scales_buffer = layer.transport.buffers()
    for part, buffer in zip(got, (x_buffer, scales_buffer, weights_buffer), strict=False):
        assert (part.data_ptr(), part.dtype) == (buffer.data_ptr(), buffer.dtype)

    everyone = rank.ranks.share((x, weights, ids))
    all_x, all_weights, all_ids = map(torch.cat, zip(*everyone, strict=True))
    mine = (all_ids // 2 == rank.index).any(1)
    wanted = (*reference.quantize_fp8(all_x[mine], encoding), all_weights[mine], all_ids[mine])
    live = (delivery.topk_ids != -1).any(1)
    assert as_bits(*(part[live] for part in got)) == as_bits(*wanted)

    delivery.results.fill_(2**rank.index)
    total = layer.transport.combine(delivery)
    assert total[:, 0].tolist() == [sum({2 ** (e // 2) for e in row}) for row in ids.tolist()]


@pytest.mark.parametrize(
    ("arch", "encoding", "hidden"),
    [("gfx942", torch.float8_e4m3fnuz, 256), ("gfx950", torch.float8_e4m3fn, 2880)],
)
def test_exactly_the_routed_rows_arrive_with_their_bits(hosts, arch, encoding, hidden):
    hosts(2).run(exact_delivery, arch, encoding, hidden)


def awkward_callers(rank):
    layer = Layer(rank, dtype=torch.float32)
    x, weights, ids = layer.batch(6)
    first = layer.check(x, weights, ids, 6)
    kept = first.clone()
    strided = [tensor.t().contiguous().t() for tensor in layer.batch(6, seed=1)]
    layer.check(*strided, 6)
    assert torch.equal(first, kept)

    ids[0, 0] = 99
    given = ids.clone()
    delivery = layer.transport.dispatch(x, weights, ids, Step(0, 6))
    assert torch.equal(ids, given)
    ids.zero_()
    delivery.results.zero_()
    assert not layer.transport.combine(delivery).any()

    for inputs, message in [
        ((x.bfloat16(), weights, ids), "x must be torch.float32"),
        ((x, weights.double(), ids), "topk_weights must be torch.float32"),
        ((x, weights, ids.long()), "topk_ids must be torch.int32"),
        ((x[:, :-8], weights, ids), rf"\[6, {HIDDEN}\]"),
        ((x, weights.to("meta"), ids), "topk_weights must be on cpu, not meta"),
    ]:
        with pytest.raises(ValueError, match=message):
            layer(*inputs, 6)


def test_strides_and_lifetimes_do_not_matter_and_wrong_types_never_reach_mori(hosts):
    hosts().run(awkward_callers)


def replays(rank, wire):
    transport = (layer := Layer(rank, capacity=64, ll_max_tokens=8, wire=wire)).transport

    def rounded(x):
        fp8 = transport.shape.fp8
        return reference.round_to_fp8(x, fp8).to(x.dtype) if fp8 else x

    def echo(x, weights, ids, bound):
        delivery = transport.dispatch(x, weights, ids, Step(0, bound))
        rows = delivery.x
        if delivery.scales is not None:
            rows = rows.float() * delivery.scales.repeat_interleave(128, dim=1)
        live = (delivery.topk_ids >= 0).any(1, keepdim=True)
        delivery.results.copy_(torch.where(live, rows, torch.nan))
        return transport.combine(delivery), live.sum()

    graphs = {}
    for tokens in (1, 64):
        inputs = layer.batch(tokens)
        graphs[tokens] = inputs, *capture(lambda: echo(*inputs, tokens))  # noqa: B023
    for seed in range(30):
        tokens = (1, 64, 3, 1, 9)[seed % 5]
        x, weights, ids = layer.batch(tokens, seed)
        cluster.dawdle(rank, seed)
        if tokens in graphs:
            inputs, (got, received), replay = graphs[tokens]
            for tensor, new in zip(inputs, (x, weights, ids), strict=True):
                tensor.copy_(new)
            replay()
        else:
            got, received = echo(x, weights, ids, tokens)
        destinations = 1 + (ids[:, :1] // 2 != ids[:, 1:] // 2)
        assert torch.equal(got, rounded(x) * destinations), seed
        assert sum(rank.ranks.share(int(received - destinations.sum()))) == 0, seed


@pytest.mark.parametrize("wire", WIRES)
def test_a_step_never_waits_for_the_device_and_replays_with_new_routes(hosts, wire):
    hosts().run(replays, wire)


# Launch settings


def launched():
    """Since the last call: each kernel's name, capacity, QPs, blocks, RDMA blocks and warps."""
    names = ("maxNumInpTokenPerRank", "numQpPerPe", "blockNum", "rdmaBlockNum", "warpPerBlock")
    found = [(kernel, *map(request.get, names)) for kernel, request in machine.launches]
    machine.launches.clear()
    return found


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


def launch(blocks=None, rdma_blocks=None, warps=None):
    return Launch(blocks=blocks, rdma_blocks=rdma_blocks, warps=warps)


def plan_of(*buckets, num_qp=None, source="default", capacity=4096):
    buckets = buckets or [Bucket(launch(), launch())]
    settings = Settings(tuple(structs.replace(bucket, num_qp=num_qp) for bucket in buckets))
    return Plan("ll", capacity, Resolved(settings, source, "asked"))


def bucketed_load(rank):
    layer = Layer(rank)
    small, large = launch(8, 4, 4), launch(64, 32, 8)
    buckets = Bucket(small, small, 4), Bucket(large, launch(), 200), Bucket(small, small)
    plans = [plan_of(*buckets, num_qp=1, source="profile", capacity=100)]
    topology, shape = Topology.of(rank.ranks, CPU), replace(layer.shape, capacity=100)
    transport = connect_mori(shape, rank.ranks, topology, [0, 0, 1, 1], plans, CPU)
    layer.layer = replace(layer.layer, transport=transport)
    launched()
    layer.check(*layer.batch(4), bound=4)
    assert launched() == [("dispatch_ll", 64, 1, 8, 4, 4), ("combine_ll", 64, 1, 8, 4, 4)]
    layer.check(*layer.batch(1), bound=5)
    assert launched() == [("dispatch_ll", 128, 1, 64, 32, 8), ("combine_ll", 128, 1, 96, 64, 8)]
    (plan,) = transport.plans
    assert plan.resolved.source == "profile"
    assert plan.resolved.settings.buckets == (
        Bucket(small, small, 4, num_qp=1),
        Bucket(large, launch(96, 64, 8), num_qp=1),
    )


def test_settings_that_change_with_the_bound_get_an_op_each(hosts):
    hosts().run(bucketed_load)


def lay_out_r1(_, plan, variables=None, gpu=None):
    """For 2 x 8 GPUs: what is reported, or the refusal."""
    with patch.dict(os.environ, variables or {}), patch.object(machine, "gpu", gpu or machine.gpu):
        site = geometry.Site(0, 16, 8, machine.gpu[0])
        try:
            plan, ((_, _, config),) = geometry.lay_out(library.load(), R1, site, plan)
        except LoadError as error:
            return str(error)
        op = object.__new__(library.load().op)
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


# Refusals


def obstacle(_, hosts="a" * 8 + "b" * 8, gpus=None, owners=None, untested=False, **changes):
    shape, size = replace(R1, **changes), len(hosts)
    topology = Topology(tuple(hosts), tuple(gpus or map(str, range(size))))
    owners = owners or [expert * size // shape.num_experts for expert in range(shape.num_experts)]
    site = Site([Gpu("", mori_cluster.site.arch)], topology)
    misfit = why_mori_does_not_fit(layer_of(shape, False, owners), shape.wire, site)
    return misfit or why_no_mori(untested)


def obstacle_with(_, arguments):
    return obstacle(_, **arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"hosts": "aaaa"}, "on one host"),
        ({"hosts": "aaab"}, "[3, 1] ranks"),
        ({"hosts": "abab"}, "numbered one after the other"),
        ({"hosts": "aabb", "gpus": "0001"}, "2 ranks share a GPU"),
        ({"hosts": "a" * 128 + "b" * 128}, "at most 64"),
        (
            {"hosts": "abcdefghijklmnop"},
            "with 16 hosts and 256 experts MORI needs it to be from 16",
        ),
        ({"topk": 64}, "from 2 to 63"),
        ({"hosts": "ab", "num_experts": 4}, "from 2 to 4"),
        ({"dtype": torch.float16}, "no kernels for torch.float16"),
        ({"hidden": 2884}, "5768 bytes"),
        ({"hidden": 2888, "fp8": torch.float8_e4m3fnuz}, "2888 bytes"),
        ({"num_experts": 30}, "30 experts are on 16 ranks"),
        ({"owners": list(range(16)) * 16}, "--expert-placement-strategy linear"),
        ({"capacity": 2**23}, "32-bit routes hold 8388544"),
    ],
)
def test_what_mori_cannot_express_is_named(alone, arguments, message):
    assert message in alone(obstacle_with, arguments)


def limits_of_mori_itself(_):
    mori = library.load()
    for hosts, topk in [(2, 1), (2, 2), (8, 7), (8, 8), (2, 63), (2, 64)]:
        for dtype in (torch.bfloat16, torch.float32):
            shape, site = replace(R1, topk=topk, dtype=dtype), geometry.Site(0, 16, 16 // hosts, 80)
            _, ((_, _, config),) = geometry.lay_out(mori, shape, site, plan_of())
            names = [str(rank * hosts // 16) for rank in range(16)]
            ours = obstacle(_, names, topk=topk, dtype=dtype)
            assert bool(object.__new__(mori.op)._unsupported(config)) == bool(ours), (hosts, topk)
    with pytest.raises(LoadError, match=r"MORI refuses this layer: .*aligned"):
        geometry.lay_out(mori, replace(R1, hidden=2884), site, plan_of())


def test_the_refusals_agree_with_moris_own(alone):
    alone(limits_of_mori_itself)


def unfit_installations(_):
    import mori
    from mori.ops.dispatch_combine_v2 import EpDispatchCombineOp, dispatch_combine_op

    assert (mori.__version__, obstacle(_)) == (library.CHECKED_VERSION, None)
    with patch.object(mori, "__version__", "1.2.5"):
        assert re.search('version 1.2.5, .* "allow_untested"', obstacle(_))
        assert obstacle(_, untested=True) is None
        with patch.object(library, "_FIELDS", ("active_qps",)):
            assert "its op has no active_qps" in obstacle(_, untested=True)
        close = EpDispatchCombineOp.close
        del EpDispatchCombineOp.close
        assert "its op has no close" in obstacle(_, untested=True)
        EpDispatchCombineOp.close = close
    with patch.object(dispatch_combine_op, "WAVE", 32):
        assert "unset MORI_WAVE_SIZE" in obstacle(_)
    with patch.object(support, "RDMA_DEVICES", support.RDMA_DEVICES / "none"):
        assert "no RDMA device" in obstacle(_)
    for arch in ("cpu", "sm_90", "gfx90a", "gfx1201"):
        with patch.object(mori_cluster.site, "arch", arch):
            assert f"gfx942 or gfx950, and the device is {arch}" in obstacle(_)


def test_an_unfit_installation_is_named(alone):
    alone(unfit_installations)


def without_native_code(_, wheel):
    with patch.object(library, "find_spec", lambda name: None):
        missing = obstacle(_)
    sys.path.insert(0, wheel)
    sys.modules["mori.cco.cco"] = None  # as on a machine without ROCm, whatever this one has
    return missing, obstacle(_)


def test_a_missing_or_broken_mori_is_named(wheel, tmp_path):
    with Processes(1, set_up_alone, None, tmp_path) as process:
        ((missing, broken),) = process.run(without_native_code, wheel)
    assert missing.startswith("amd-mori is not installed (use vLLM's ROCm image, which has MORI")
    assert broken.startswith("MORI does not load: ") and "mori.cco.cco" in broken


def one_rank_differs(rank):
    import mori

    machine.calls.clear()
    with patch.object(mori, "__version__", "1.2.5" if rank.index else "1.2.4"):
        assert re.match(r"transport=collective .*version 1\.2\.5", str(Layer(rank).connection))
        with pytest.raises(LoadError, match=r'"mori" cannot be used: MORI is version 1\.2\.5'):
            Layer(rank, transport="mori")
        with pytest.raises(LoadError, match=r"differ in MORI's version: 1\.2\.4 on rank 0"):
            Layer(rank, allow_untested=True)
    for value, message in [
        ("64,32,8", r"differ in MORI's launch settings.*MORI_EP_DISP_GEOM=64,32,8.* on rank 1"),
        ("1,1,8", r"on rank 1: .*blocks must be 2 or more"),
    ]:
        variables = {"MORI_EP_DISP_GEOM": value} if rank.index else {}
        with patch.dict(os.environ, variables), pytest.raises(LoadError, match=message):
            Layer(rank)
    assert machine.calls == []


def test_one_ranks_obstacle_stops_all_before_mori_is_called(hosts):
    hosts().run(one_rank_differs)


# Set-up, closing and lost peers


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
    Heartbeat(rank.ranks, Timeouts(30, 2, 600), lambda: (True, None), Role()).watch(layer.transport)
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

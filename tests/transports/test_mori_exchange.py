"""What arrives over the mori transport, and what returns."""

from unittest.mock import patch

import pytest
import torch
from support import cluster, mori_cluster
from support import transport_cases as common
from support.mori_cluster import HIDDEN, Layer, capture
from support.mori_stand_in import machine

from ep_plugin import reference
from ep_plugin.options import Options
from ep_plugin.runtime.self_check import self_check
from ep_plugin.tools.check.report import CheckRequest
from ep_plugin.tools.check.strict import check
from ep_plugin.tools.ranks.world import CommWorld
from ep_plugin.tools.workloads.models import Model
from ep_plugin.transports.base import Step
from ep_plugin.transports.topology import find_topology

CPU = torch.device("cpu")
FAMILIES, WIRES = ["ll", "ht"], ["bf16", "fp8"]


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
    common.counts(rank, layer)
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
    world = CommWorld(
        rank.ranks, find_topology(rank.ranks, CPU), CPU, False, options, lambda _: None
    )
    return check(CheckRequest(Model("small", HIDDEN, 96, 6, 32), (3, 70), 70), world)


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
    with patch.object(mori_cluster.gpu, "arch", arch):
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
        fp8 = transport.shape.encoding
        return reference.round_to(x, fp8).to(x.dtype) if fp8 else x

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

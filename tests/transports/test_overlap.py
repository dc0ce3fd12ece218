"""Results that the experts send back themselves, with all ranks in one process."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from support import oracle
from support.peers import batches_of, linked

from ep_plugin import ExpertMatrix
from ep_plugin.abi import FAMILIES, RECEIVE, SEND
from ep_plugin.errors import LoadError
from ep_plugin.experts import swiglu
from ep_plugin.experts.swiglu import Experts
from ep_plugin.health.timeouts import Timeouts
from ep_plugin.ops.device import Device
from ep_plugin.ops.pairs import Homes
from ep_plugin.ops.timers import UNTIMED, Timers
from ep_plugin.options import OVERLAP_MIN_TOKENS, Options
from ep_plugin.runtime.description import EngineSpec, LayerSpec
from ep_plugin.runtime.planning import plan
from ep_plugin.runtime.runtime import Runtime
from ep_plugin.transports.base import Shape, Step
from ep_plugin.transports.facts import ALONE, Layer, Site, Topology

BF16 = torch.bfloat16


def overlapped(transports, batches, bound, work, timers=None):
    """One round. `work(rank, delivery)` stands between its two phases."""
    step, pairs = Step(0, bound, overlaps=True), list(zip(transports, batches, strict=True))
    for transport, batch in pairs:
        transport.dispatch(*batch, step, stages=SEND)
    deliveries = [transport.dispatch(*batch, step, stages=RECEIVE) for transport, batch in pairs]
    for delivery in deliveries:
        delivery.results.fill_(torch.nan)
    for rank, (transport, delivery) in enumerate(zip(transports, deliveries, strict=True)):
        work(rank, delivery)
        transport.combine(delivery, stages=SEND)
    spans = [own.span("combine", bound, 0) for own in timers or ()] or [UNTIMED] * len(pairs)
    return [t.combine(*own, RECEIVE) for t, *own in zip(transports, deliveries, spans, strict=True)]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("size", "hidden", "topk"), [(2, 8, 1), (8, 2056, 8), (13, 520, 11)])
def test_combine_weights_the_live_slots_and_counts_those_of_other_ranks(
    kernel_device, family, size, hidden, topk
):
    """Small whole numbers make every sum exact in FP32."""
    owners = [expert % size for expert in range(3 * size + 1)]
    shape, owner_of = Shape(hidden, topk, len(owners), 4, BF16), torch.tensor([*owners, -1])

    def send_home(_, got):
        assert got.homes.addresses == [transport.addresses[1] for transport in transports]
        for row, slot in (got.topk_ids >= 0).nonzero().tolist():
            home, token = divmod(row, got.homes.tokens)
            rows = transports[home].arenas[1].view(0, BF16, got.homes.tokens * topk, hidden)
            rows[token * topk + slot] = got.x[row] + got.topk_ids[row, slot]

    with linked(kernel_device, shape, size, owners, family) as transports:
        for bound in (4, 2):
            counts, batches = [(bound + rank) % (bound + 1) for rank in range(size)], []
            for x, weights, ids in batches_of(shape, counts, bound, kernel_device):
                dead = (ids < 0) | (ids >= len(owners))
                whole = (20 * weights).round().masked_fill(dead, torch.nan)
                batches.append(((9 * x).round(), whole, ids))
            timers = [Timers(kernel_device) for _ in transports]
            outputs = overlapped(transports, batches, bound, send_home, timers)
            for rank, (x, weights, ids) in enumerate(batches):
                rows = x.double()[:, None] + ids[..., None]
                assert torch.equal(outputs[rank], (weights[..., None] * rows).nansum(1).to(BF16))
                held_by = owner_of[ids.cpu()]
                remote = int(((held_by >= 0) & (held_by != rank)).sum())
                assert timers[rank].read().sent_bytes[1] == remote * 2 * hidden


@pytest.mark.gpu
@pytest.mark.parametrize(("bound", "chunked"), [(1, False), (45, True), (333, False)])
@pytest.mark.parametrize(
    ("kind", "wire"),
    [(BF16, None), ("fp8", None), ("fp8", torch.float8_e4m3fn), ("mxfp4", None), ("q4_k", None)],
)
def test_the_hopper_kernels_send_each_result_home(hopper, monkeypatch, kind, wire, bound, chunked):
    """Every rank has all the weights, and is sent only the ids that it owns."""
    size, owners, device = 4, [expert % 4 for expert in range(24)], torch.device("cuda", 0)
    shape = Shape(512, 3, len(owners), 333, BF16, wire)
    matrices = oracle.random_experts(len(owners), 512, 256, kind, "cuda")
    batches = batches_of(shape, [bound, 0, bound, bound // 2], bound, device)
    timers = [Timers(device) for _ in range(size)]
    if chunked:
        monkeypatch.setattr(swiglu, "SCRATCH_BYTES", 200_000)

    def run(rank, got):
        experts, span = Experts(*matrices).with_homes(got.homes), timers[rank].span("experts", 1, 0)
        experts.run(got.x, got.topk_weights, got.topk_ids, got.results, span, got.scales)

    with linked(device, shape, size, owners) as transports:
        outputs = overlapped(transports, batches, bound, run)
        again = overlapped(transports, batches, bound, run)
    x, weights, ids = map(torch.cat, zip(*batches, strict=True))
    oracle.assert_rows_close(torch.cat(outputs), oracle.moe(x, *matrices, weights, ids), kind)
    assert torch.equal(torch.cat(outputs), torch.cat(again))
    counted = [own.read() for own in timers]
    assert sum(own.expert_tokens[0] for own in counted) == 2 * ((ids >= 0) & (ids < 24)).sum()
    assert [own.routes.sum() for own in counted] == [2] * size


def load_and_step(rank):
    """As an engine does, with the self-check and the ranks in processes of their own."""
    options = Options(transport="peer", overlap=True, metrics=False)
    matrices = oracle.random_experts(4, 256, 128, BF16, rank.device)
    held = slice(2 * rank.index, 2 * rank.index + 2)
    places = torch.full((4,), -1, dtype=torch.int32)
    places[held] = torch.arange(2)
    experts = Experts(*(ExpertMatrix(m.data[held]) for m in matrices), places.to(rank.device))
    runtime = Runtime(EngineSpec(rank.ranks, Timeouts.for_engine(options, 0, 0), "m"), options)
    try:
        shape = Shape(256, 2, 4, OVERLAP_MIN_TOKENS, BF16)
        layer, overlaps = runtime.add_layer(LayerSpec(0, shape, True), experts), []
        for bound in (shape.capacity - 1, shape.capacity):
            x, weights, ids = oracle.random_batch(bound, 256, 4, 2, BF16, rank.index, rank.device)
            with mock.patch.object(Experts, "with_homes", autospec=True) as with_homes:
                with_homes.side_effect = lambda self, homes: replace(self, homes=homes)
                got = layer(experts, x, weights, ids, bound)
            oracle.assert_rows_close(got, oracle.moe(x, *matrices, weights, ids), BF16)
            overlaps.append(with_homes.called)
        return overlaps
    except LoadError as error:
        return str(error)
    finally:
        runtime.close()


@pytest.mark.gpu
def test_a_loaded_layer_overlaps_only_large_steps(hopper, cluster):
    assert cluster("peer-gpu").run(load_and_step) == [[False, True]] * 2


def test_a_load_with_other_experts_is_refused_on_all_ranks(cluster):
    for message in cluster("peer-wave64").run(load_and_step):
        assert "overlap needs the plugin's Hopper kernels, and layer 0 has others" in message


def test_experts_that_cannot_send_results_refuse_homes():
    experts = Experts(*oracle.random_experts(2, 32, 32, BF16))
    x, weights, ids = oracle.random_batch(2, 32, 2, 1, BF16)
    assert not experts.takes_homes(BF16)
    with pytest.raises(ValueError, match="it sends no results to other ranks"):
        experts.with_homes(Homes([0], 2)).run(x, weights, ids, x.clone(), UNTIMED, None)


def test_a_step_whose_slots_would_overrun_the_buffer_is_refused(kernel_device):
    shape = Shape(8, 3, 4, 2, BF16)
    with (
        linked(kernel_device, shape, 2, [0, 0, 1, 1]) as (transport, _),
        pytest.raises(ValueError, match="a rank for each of a token's 3 experts"),
    ):
        transport.dispatch(*batches_of(shape, [2], 0, kernel_device)[0], Step(0, 2, True))


def on(hosts):
    return Topology(tuple(hosts), tuple(f"gpu{i}" for i in range(len(hosts))))


@pytest.mark.parametrize(
    ("topology", "dtype", "invariant", "message"),
    [
        (ALONE, "bfloat16", False, "this load has local"),
        (on("aaaabbbb"), "bfloat16", False, "needs the transport peer"),
        (on("aaaa"), "bfloat16", False, "and there are 4"),
        (on("a" * 8), "float16", False, "needs bfloat16"),
        (on("a" * 8), "bfloat16", True, "not batch-invariant"),
    ],
)
def test_a_load_that_cannot_overlap_says_so(topology, dtype, invariant, message):
    layer, options = Layer(7168, 8, 256, 8192), Options(overlap=True)
    site = Site([Device("", "sm_90")], on("a" * 8), {"mori": "it is not installed"})
    assert plan(layer, options, site).transport == "peer"
    site = replace(site, topology=topology, batch_invariant=invariant)
    with pytest.raises(LoadError, match=message):
        plan(replace(layer, dtype=dtype), options, site)

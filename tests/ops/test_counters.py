"""What the kernels and the host count in one rank's counters, against plain Python."""

from collections import Counter
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import harness, kernels, oracle

from ep_plugin import abi
from ep_plugin.abi import WHOLE_LAYER
from ep_plugin.experts import swiglu
from ep_plugin.experts.swiglu import Experts
from ep_plugin.layer import RoutedLayer
from ep_plugin.metrics import on_host
from ep_plugin.metrics.counters import BATCHES, EDGES_NS, WORDS, batch_class
from ep_plugin.metrics.on_host import Traffic
from ep_plugin.metrics.routes import ROUTES
from ep_plugin.ops import extension
from ep_plugin.ops.library import FLOAT_TYPES, synchronize
from ep_plugin.ops.meter import Meter, Seen
from ep_plugin.ops.stamps import clock_hz, count_layer, stamp
from ep_plugin.ops.timers import Timers
from ep_plugin.transports.base import Shape
from ep_plugin.transports.local import LocalTransport

CPU = torch.device("cpu")
NO_IDS = torch.zeros((0, 1), dtype=torch.int32)


@pytest.fixture
def simulated(simt, monkeypatch):
    module = harness.load(simt(64))
    monkeypatch.setattr(extension, "_module", module)
    yield module
    module.freeze_clock(0)


def test_python_and_the_kernels_agree_on_the_layout(simulated):
    assert simulated.COUNTER_BYTES == 8 * WORDS


def test_every_route_and_batch_class_has_a_counter():
    assert len(ROUTES) <= abi.MAX_ROUTES and len(BATCHES) == abi.BATCH_CLASSES


def test_the_buckets_are_one_unit_wide_and_then_16_to_a_doubling():
    doublings = [step << shift for shift in range(28) for step in range(17, 33)]
    assert EDGES_NS.tolist() == [125 * units for units in [*range(1, 17), *doublings]]


def test_kernels_and_the_host_put_a_time_in_the_bucket_that_holds_it(simulated):
    """At each edge, and just past it."""
    for ns in [0, *EDGES_NS.tolist(), *(EDGES_NS + 1).tolist(), 10**13]:
        timers, by_host = Timers(CPU), Timers(CPU).read()
        span = timers.span("experts", 600, layer=5, alone=True)
        simulated.freeze_clock(2**60)
        stamp(span.counters, span.place)
        simulated.freeze_clock(2**60 + ns)
        count_layer(span.counters, span.place, NO_IDS, None, 1, True, torch.zeros(0, 1), Traffic())
        by_host.phase_starts[0] = 2**60
        on_host.finish_layer(by_host, 3, 5, True, 2**60 + ns)
        assert np.array_equal(timers.read().words, by_host.words), ns

        (bucket,) = by_host.buckets[WHOLE_LAYER, 3].nonzero()[0]
        assert bucket == 0 or EDGES_NS[bucket - 1] < ns
        assert ns <= EDGES_NS[bucket] or bucket == len(EDGES_NS) - 1
        assert by_host.total_ns[:, 3].tolist() == [0, ns, 0, ns]


def test_an_unknown_clock_rate_is_measured(simulated, monkeypatch):
    monkeypatch.setattr(simulated, "clock_khz", lambda: 0)
    assert clock_hz(CPU) == pytest.approx(1e8, rel=0.5)


def test_batch_classes():
    labels = [BATCHES[batch_class(bound)] for bound in (1, 8, 9, 64, 65, 512, 513, 16384)]
    assert labels == [label for label in ("1-8", "9-64", "65-512", "513+") for _ in range(2)]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data())
def test_the_count_layer_kernel_and_the_host_count_as_python_does(kernel_device, data):
    draw = data.draw
    size, each, topk = draw(st.integers(1, 70)), draw(st.integers(1, 4)), draw(st.integers(1, 9))
    rank, tokens = draw(st.integers(0, size - 1)), draw(st.integers(0, 90))
    random = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    ids = torch.randint(-3, size * each + 2, (tokens, topk), generator=random, dtype=torch.int32)
    ids[::4] = -1
    places = torch.full((size * each,), -1, dtype=torch.int32)
    places[rank * each : (rank + 1) * each] = torch.arange(each).flip(0)
    out = torch.full(
        (tokens, draw(st.sampled_from([7, 64]))), 6e4, dtype=draw(st.sampled_from(FLOAT_TYPES))
    )
    bad = torch.rand(out.shape, generator=random) < 0.1
    out[bad] = draw(st.sampled_from([torch.nan, torch.inf, -torch.inf]))
    traffic = Traffic(5, 6, 1000, 2**33, rank, each)

    valid = [[e for e in token if 0 <= e < size * each] for token in ids.tolist()]
    rows = sum(len({e // each for e in token} - {rank}) for token in valid)
    load = Counter(int(places[e]) for token in valid for e in token)
    for device in (kernel_device, None):
        timers = Timers(device or CPU, per_expert=each)
        span = timers.span("experts", 1, layer=200, alone=True)
        if device is None:
            span.count((ids, places, each), True, out, traffic)
        else:
            ours = [tensor.to(device) for tensor in (ids, places, out)]
            count_layer(span.counters, span.place, *ours[:2], each, True, ours[2], traffic)
            synchronize(device)
        counted = timers.read()
        assert counted.tokens == sum(map(bool, valid))
        assert counted.invalid_ids == (ids != -1).sum().item() - sum(map(len, valid))
        assert counted.nonfinite == bad.sum().item()
        assert counted.sent_bytes.tolist() == [5 + 1000 * rows, 6 + 2**33 * rows]
        assert counted.per_expert[-1].tolist() == [load[place] for place in range(each)]
        assert counted.expert_tokens[-1] == counted.per_expert.sum() == load.total() - load[-1]


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("width", [7, 64])
def test_an_engines_ids_are_counted_where_they_lie_and_without_padding(kernel_device, dtype, width):
    """The last column is a fused shared expert's."""
    ids = torch.tensor([[0, 2, 9], [1, 1, 9], [2, -1, 9], [7, 3, 9]] * 9, dtype=dtype)
    padding, out = torch.tensor([False, True, False, False] * 9), torch.zeros(36, width)
    out[padding], out[2, -1], out[35, 0] = torch.nan, torch.inf, torch.nan
    places = torch.tensor([-1, 0, 1, 2], dtype=torch.int32)
    on_kernels, on_cpu = Timers(kernel_device, per_expert=3), Timers(CPU, per_expert=3)
    span = on_kernels.span("experts", 36, layer=1, alone=True)
    there = [tensor.to(kernel_device) for tensor in (ids, places, out, padding)]
    count_layer(
        span.counters, span.place, there[0][:, :2], there[1], 3, True, there[2], Traffic(), there[3]
    )
    synchronize(kernel_device)
    meter = Meter(on_cpu, 1, CPU, places.tolist(), lanes=1)
    meter.begin("dispatch")
    meter.end(Seen(36, 36, 4, ids[:, :2], padding, out))
    for counted in (on_kernels.read(), on_cpu.read()):
        assert (counted.tokens, counted.invalid_ids, counted.nonfinite) == (27, 9, 2)
        assert counted.per_expert[1].tolist() == [0, 18, 9]


def test_calls_that_overlap_are_timed_apart(simulated):
    timers = Timers(CPU)
    meter, clock = Meter(timers, 1, CPU, None, lanes=2), iter([0, 10, 30, 70, 150, 310, 630, 1270])
    with mock.patch("time.perf_counter_ns", lambda: next(clock)):
        for phase in abi.PHASES:
            meter.begin(phase, 0)
            meter.begin(phase, 1)
        meter.end(Seen(3, 3, 4), 0)
        meter.end(Seen(9, 9, 4), 1)
    wanted = [[30, 60], [120, 240], [480, 960], [630, 1260]]
    assert timers.read().total_ns[:, :2].tolist() == wanted and timers.read().tokens == 12

    by_kernel, span = (other := Timers(CPU)).read(), other.span("experts", 3, layer=1)
    simulated.freeze_clock(630)
    starts = torch.tensor([0, 30, 150])
    count_layer(
        span.counters,
        span.place,
        NO_IDS,
        None,
        1,
        False,
        torch.zeros(0, 1),
        Traffic(),
        None,
        starts,
    )
    assert other.read().since(by_kernel).total_ns[:, 0].tolist() == [times[0] for times in wanted]


class Foreign:
    def __init__(self, experts):
        self._experts = experts

    def run(self, x, weights, ids, out, span, scales):
        experts = self._experts
        with span.around_experts(ids, experts.expert_map, experts.gate.num_experts, out):
            out.copy_(experts.expected(x, weights, ids))


@pytest.mark.parametrize(
    ("place", "route"),
    [
        ("cpu", None), ("wave32", "mma"), ("wave32", "per_pair"), ("wave64", "grouped"),
        *(
            pytest.param("gpu", route, marks=pytest.mark.gpu)
            for route in ("mma", "per_pair", "grouped", "triton", "foreign")
        ),
    ],
)  # fmt: skip
def test_a_layer_that_dispatches_nothing(request, monkeypatch, place, route):
    device = torch.device(kernels.use(request, monkeypatch, place, route != "foreign" and route))
    monkeypatch.setattr(swiglu, "SCRATCH_BYTES", 1)  # chunks of 16 tokens
    places = torch.tensor([-1, 1, 0], dtype=torch.int32, device=device)
    experts = Experts(*oracle.random_experts(2, 64, 32, "q8_0", device), places)
    experts = Foreign(experts) if route == "foreign" else experts
    x, weights, _ = oracle.random_batch(40, 64, 3, 2, torch.float16, device=device)
    ids = torch.tensor([[1, 1], [-1, -1], [0, 2], [3, -2], [-1, 1]] * 8, device=device).int()
    x[1], weights[2] = torch.nan, torch.inf  # padding, and a real token
    transport, timers = LocalTransport(Shape(64, 2, 3, 64, x.dtype)), Timers(device, per_expert=2)
    off = Timers(device, enabled=False)

    out = RoutedLayer(3, transport, timers)(experts, x, weights, ids, 40)
    same = RoutedLayer(3, transport, off)(experts, x, weights, ids, 40)
    synchronize(device)
    assert torch.equal(out.view(torch.int16), same.view(torch.int16))
    assert np.array_equal(off.read().words, Timers(device).read().words)
    counted = timers.read()
    assert counted.buckets.sum(-1).tolist() == [[0] * 4, [0, 1, 0, 0]] * 2
    assert counted.layer_ns[3].tolist() == [0, counted.total_ns[1, 1], 0]
    assert counted.layer_ns[3, 1] > 0 and not counted.is_inside_a_layer
    assert (counted.tokens, counted.invalid_ids, counted.nonfinite) == (24, 16, 64)
    assert (counted.expert_tokens[3], counted.per_expert[3].tolist()) == (32, [8, 24])
    assert not counted.sent_bytes.any()

"""The peer kernels with many ranks in one process: all sends, and then all receives."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import oracle
from support.peers import batches_of, linked

from ep_plugin import abi
from ep_plugin.abi import FAMILIES, RECEIVE, SEND
from ep_plugin.errors import LoadError
from ep_plugin.ops.library import FLOAT_TYPES
from ep_plugin.transports.base import Shape, Step
from ep_plugin.transports.peer.arena import arena_layout
from ep_plugin.transports.peer.spec import most_blocks

BF16, OCP, FNUZ = torch.bfloat16, torch.float8_e4m3fn, torch.float8_e4m3fnuz
FP4 = torch.uint8
GUARD = 0xA5


def exchange(transports, owners, batches, bound):
    """One round, in which each delivered bit and each returned one is checked."""
    shape, step, device = transports[0].shape, Step(0, bound), batches[0][0].device
    owner_of = torch.tensor([*owners, -1], device=device)
    pairs = list(zip(transports, batches, strict=True))
    for transport, batch in pairs:
        transport.dispatch(*batch, step, stages=SEND)
    deliveries = [transport.dispatch(*batch, step, stages=RECEIVE) for transport, batch in pairs]

    wanted = []
    for sender, (x, weights, ids) in enumerate(batches):
        rows = slice(sender * bound, sender * bound + len(x))
        payload, scales = oracle.wire_parts(x, shape.encoding) if shape.encoding else (x, None)
        payload = payload.to(device).view(torch.uint8)
        wanted.append(torch.zeros_like(x, dtype=torch.float32))
        for receiver, delivery in enumerate(deliveries):
            mine = owner_of[ids.clamp(-1, len(owners))] == receiver
            routed = mine.any(1)
            assert torch.equal(delivery.topk_ids[rows], torch.where(mine, ids, -1))
            assert (delivery.topk_ids[rows.stop : (sender + 1) * bound] == -1).all()
            assert torch.equal(delivery.topk_weights[rows][mine], weights[mine])
            assert torch.equal(delivery.x[rows].view(torch.uint8)[routed], payload[routed])
            if shape.encoding:
                assert torch.equal(delivery.scales[rows][routed], scales.to(device)[routed])
            # A factor for each receiver, so that a wrong return path cannot cancel.
            delivery.results[sender * bound : (sender + 1) * bound] = torch.nan
            delivery.results[rows][routed] = x[routed] * (receiver + 1)
            wanted[sender][routed] += x[routed] * (receiver + 1)

    for transport, delivery in zip(transports, deliveries, strict=True):
        transport.combine(delivery, stages=SEND)
    for transport, delivery, total in zip(transports, deliveries, wanted, strict=True):
        assert torch.equal(transport.combine(delivery, stages=RECEIVE), total.to(shape.dtype))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("size", "hidden", "topk", "encoding", "launch"),
    [
        (1, 8, 1, None, (1, 1)),
        (8, 7168, 8, None, (5, 2)),
        (8, 7168, 8, OCP, (5, 2)),
        (16, 520, 32, None, (2, 16)),
        (5, 2880, 6, None, (80, 1)),
        (5, 2880, 6, FNUZ, (80, 1)),
        (5, 2880, 6, FP4, (5, 2)),
    ],
)
def test_payload_metadata_and_return_path_are_exact(
    kernel_device, family, size, hidden, topk, encoding, launch
):
    owners = [expert % size for expert in range(3 * size + 1)]
    shape = Shape(hidden, topk, len(owners), 4, BF16, encoding)
    with linked(kernel_device, shape, size, owners, family, launch) as transports:
        for bound in (4, 2):  # the second round finds the first one's rows
            counts = [(bound + rank) % (bound + 1) for rank in range(size)]
            exchange(transports, owners, batches_of(shape, counts, bound, kernel_device), bound)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data())
def test_random_shapes_placements_and_routings(kernel_device, data):
    draw = data.draw
    size = draw(st.integers(2, 16))
    owners = draw(st.lists(st.integers(0, size - 1), min_size=1, max_size=40))
    encoding, dtype = (
        draw(st.sampled_from([None, OCP, FNUZ, FP4])),
        draw(st.sampled_from(FLOAT_TYPES)),
    )
    hidden = draw(st.integers(1, 80)) * (
        32 if encoding == FP4 else 16 if encoding else 16 // dtype.itemsize
    )
    shape = Shape(
        hidden, draw(st.integers(1, 12)), len(owners), draw(st.integers(1, 6)), dtype, encoding
    )
    family, launch = draw(st.sampled_from(FAMILIES)), draw(st.tuples(*[st.integers(1, 4)] * 2))
    with linked(kernel_device, shape, size, owners, family, launch) as transports:
        for seed in range(2):
            counts = draw(st.lists(st.integers(0, shape.capacity), min_size=size, max_size=size))
            bound = draw(st.integers(max(counts), shape.capacity))
            exchange(transports, owners, batches_of(shape, counts, seed, kernel_device), bound)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("encoding", [None, OCP, FP4])
@pytest.mark.parametrize("capacity", [1, 63, 64, 65])
def test_a_full_buffer_leaves_the_bytes_around_it_alone(kernel_device, capacity, encoding, family):
    shape, owners = Shape(160, 3, 3, capacity, BF16, encoding), [0, 1, 2]
    rows, layout = 3 * capacity, arena_layout(3 * capacity, shape)
    scales, x = {None: (0, 320), OCP: (8, 160), FP4: (5, 80)}[encoding]
    widths = {layout.ids: 12, layout.weights: 12, layout.results: 320}
    widths |= {layout.scales: scales, layout.x: x}
    with linked(kernel_device, shape, 3, owners, family) as transports:
        for transport in transports:
            arena, results = transport.arenas
            arena.bytes[layout.ids :] = results.bytes[:] = GUARD
        batches = batches_of(shape, [capacity] * 3, 0, kernel_device)
        exchange(transports, owners, [(x, w, ids * 0 + 1) for x, w, ids in batches], capacity)
        for rank, transport in enumerate(transports):
            untouched = torch.cat([arena.bytes for arena in transport.arenas]) == GUARD
            assert rank == 1 or untouched[layout.scales : layout.results].all()
            for start, width in widths.items():
                untouched[start : start + rows * width] = True
            assert untouched[layout.ids :].all()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("size", "hidden", "tokens", "family", "encoding"),
    [
        (16, 1024, 16384, "ht", None),
        (16, 128, 16384, "ll", OCP),
        (2, 7168, 160_000, "ht", None),  # past 2^31 values, and 2^32 bytes
    ],
)
def test_the_largest_steps(size, hidden, tokens, family, encoding):
    shape, owners = Shape(hidden, 8, size * 2, tokens, BF16, encoding), [*range(size)] * 2
    with torch.device("cuda"):
        batches = [
            (
                torch.randn(tokens, hidden, dtype=BF16),
                torch.rand(tokens, 8),
                torch.randint(size * 2, (tokens, 8), dtype=torch.int32),
            )
            for _ in range(size)
        ]
    with linked(torch.device("cuda", 0), shape, size, owners, family, (32, 16)) as transports:
        exchange(transports, owners, batches, tokens)


@pytest.mark.parametrize(("encoding", "copies"), [(None, 2.02), (OCP, 1.55), (FP4, 1.3)])
def test_buffers_are_little_more_than_two_copies_of_the_tokens(kernel_device, encoding, copies):
    shape = Shape(7168, 8, 256, 16, BF16, encoding)
    with linked(kernel_device, shape, 8, [0] * 256) as (transport, *_):
        assert transport.buffer_bytes <= copies * 8 * 16 * 7168 * 2


def test_geometry_that_cannot_be_resident_is_refused(kernel_device):
    def load(launch, ranks_per_gpu=1):
        shape = Shape(8, 1, 2, 4, BF16)
        with linked(kernel_device, shape, 2, [0, 1], "ht", launch, ranks_per_gpu):
            pass

    with pytest.raises(LoadError, match=r"geometry.dispatch .* family ht .* 1 to (16|32) warps"):
        load((4, 33))
    most = min(most_blocks(phase, "ht", Shape(8, 1, 2, 4, BF16), 8, 1) for phase in abi.EXCHANGES)
    load((most, 8))
    with pytest.raises(LoadError, match=f"holds {most} of those at once: use 1 to {most}"):
        load((most + 1, 8))
    with pytest.raises(LoadError, match="at once for each of the 2 ranks on it"):
        load((most, 8), ranks_per_gpu=2)


def test_a_launch_that_fails_raises_at_its_call_and_spoils_no_later_one(kernel_device, monkeypatch):
    shape, owners = Shape(8, 1, 2, 4, BF16), [0, 1]
    batches = batches_of(shape, [4, 4], 0, kernel_device)
    monkeypatch.setattr("ep_plugin.transports.peer.transport._check_launch", lambda *_: None)
    with (
        linked(kernel_device, shape, 2, owners, launch=(1, 33)) as (too_wide, _),
        pytest.raises(RuntimeError, match="launch"),
    ):
        too_wide.dispatch(*batches[0], Step(0, 4), stages=SEND)
    with linked(kernel_device, shape, 2, owners) as transports:
        exchange(transports, owners, batches, 4)

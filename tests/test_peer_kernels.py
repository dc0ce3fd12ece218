"""csrc/peer.cu with many ranks in one process: all sends, and then all receives."""

import pytest
import torch
from support import oracle
from support.cluster import SMALL_GRID, deadline

from ep_plugin.errors import LoadError
from ep_plugin.ops.peer import RECEIVE, SEND
from ep_plugin.transports import Shape, Step
from ep_plugin.transports.peer import PeerTransport
from ep_plugin.tuning import Bucket, Launch, Settings


@pytest.fixture
def link(kernel_device):
    made = []

    def make(shape, owners, settings=SMALL_GRID):
        size = max(owners) + 1
        for rank in range(size):
            made.append(
                PeerTransport(shape, rank, size, owners, settings, deadline(5), kernel_device)
            )
        for transport in made:
            transport.link([other.arena.address for other in made])
        return made

    yield make
    for transport in made:
        transport.close()


@pytest.mark.parametrize(
    ("size", "hidden", "topk", "launch"),
    [
        (1, 8, 1, Launch(1, 1)),
        (8, 7168, 8, Launch(5, 2)),
        (16, 520, 32, Launch(2, 16)),
        (5, 2880, 6, Launch(80, 1)),
    ],
)
def test_payload_metadata_and_return_path_are_exact(
    link, kernel_device, size, hidden, topk, launch
):
    owners = [expert % size for expert in range(3 * size + 1)]
    shape = Shape(hidden, topk, len(owners), 4, torch.bfloat16)
    transports = link(shape, owners, Settings((Bucket(launch, launch),)))
    owner_of = torch.tensor([*owners, -1], device=kernel_device)

    for bound in (4, 2):  # the second round finds the first one's rows
        step, batches = Step(0, bound), []
        for rank in range(size):
            tokens = (bound + rank) % (bound + 1)
            x, weights, ids = oracle.random_batch(
                tokens, hidden, len(owners) + 1, topk, shape.dtype, rank + bound, kernel_device
            )
            batches.append((x, weights, ids - 1))
        pairs = list(zip(transports, batches, strict=True))
        for transport, batch in pairs:
            transport.dispatch(*batch, step, stages=SEND)
        deliveries = [
            transport.dispatch(*batch, step, stages=RECEIVE) for transport, batch in pairs
        ]

        wanted = [torch.zeros_like(x, dtype=torch.float32) for x, _, _ in batches]
        for receiver, delivery in enumerate(deliveries):
            delivery.results.fill_(torch.nan)
            for sender, (x, weights, ids) in enumerate(batches):
                rows = slice(sender * bound, sender * bound + len(x))
                mine = owner_of[ids] == receiver
                routed = mine.any(1)
                assert torch.equal(delivery.topk_ids[rows], torch.where(mine, ids, -1))
                assert (delivery.topk_ids[rows.stop : (sender + 1) * bound] == -1).all()
                assert torch.equal(delivery.topk_weights[rows][mine], weights[mine])
                assert torch.equal(delivery.x[rows][routed], x[routed])
                # A factor for each receiver, so that a wrong return path cannot cancel.
                delivery.results[rows][routed] = x[routed] * (receiver + 1)
                wanted[sender][routed] += x[routed] * (receiver + 1)

        for transport, delivery in zip(transports, deliveries, strict=True):
            transport.combine(delivery, stages=SEND)
        for transport, delivery, total in zip(transports, deliveries, wanted, strict=True):
            assert torch.equal(transport.combine(delivery, stages=RECEIVE), total.to(shape.dtype))


def test_impossible_geometry_is_refused(link):
    settings = Settings((Bucket(Launch(4, 4), Launch(4, 33)),))
    with pytest.raises(LoadError, match=r"geometry.combine .* 1 to (16|32) warps"):
        link(Shape(8, 1, 2, 4, torch.bfloat16), [0, 1], settings)

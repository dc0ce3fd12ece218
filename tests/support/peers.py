"""Peer transports of many ranks in one process, and tokens for them."""

from contextlib import contextmanager

from ep_plugin.transports.peer.transport import PeerTransport
from ep_plugin.tuning import Bucket, Launch, LaunchPlan, Resolved, Settings
from support import oracle
from support.cluster import deadline


@contextmanager
def linked(device, shape, size, owners, family="ll", launch=(3, 2), ranks_per_gpu=1):
    geometry = Settings((Bucket(Launch(*launch), Launch(*launch)),))
    plans = [LaunchPlan(family, shape.capacity, Resolved(geometry, "override", "a test"))]
    made = [
        PeerTransport(shape, rank, size, owners, plans, deadline(5), device, ranks_per_gpu)
        for rank in range(size)
    ]
    for transport in made:
        transport.link([other.addresses for other in made])
    try:
        yield made
    finally:
        for transport in made:
            transport.close()


def batches_of(shape, counts, seed, device):
    """Ids run from -1 to one past the last expert."""
    batches = []
    for rank, tokens in enumerate(counts):
        x, weights, ids = oracle.random_batch(
            tokens,
            shape.hidden,
            shape.num_experts + 2,
            shape.topk,
            shape.dtype,
            seed + rank,
            device,
        )
        batches.append((x, weights, ids - 1))
    return batches

"""Ranks of the peer transport as streams of one GPU, which run side by side as processes cannot.

Put QUEUES in the environment before the driver starts: two streams on one hardware queue would wait
for each other until the deadline. So would a kernel that is loaded while another one spins.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import TypeVar

import torch

from ep_plugin.bench.routings import place_experts
from ep_plugin.ops.device import describe
from ep_plugin.options import Options
from ep_plugin.transports import Deadline, Shape
from ep_plugin.transports.connect import Replan, make_keys, make_plans
from ep_plugin.transports.peer import PeerTransport
from ep_plugin.transports.topology import Topology
from ep_plugin.tuning import Key

T = TypeVar("T")

QUEUES = {"CUDA_DEVICE_MAX_CONNECTIONS": "32", "GPU_MAX_HW_QUEUES": "20"}


@dataclass(frozen=True)
class StreamRanks:
    transports: list[PeerTransport]
    streams: list[torch.cuda.Stream]
    owners: list[int]
    keys: tuple[Key, ...]

    def capture(self, work: Callable[[int], T]) -> tuple[list[T], Callable[[], None]]:
        """Each rank's work(rank), and a function that replays it on all of them."""
        graphs, results = [torch.cuda.CUDAGraph() for _ in self.streams], []
        for rank, graph in enumerate(graphs):
            with torch.cuda.graph(graph, stream=self.streams[rank]):
                results.append(work(rank))

        def replay() -> None:
            for graph, stream in zip(graphs, self.streams, strict=True):
                with torch.cuda.stream(stream):
                    graph.replay()

        return results, replay


@contextmanager
def stream_ranks(
    shape: Shape, size: int, options: Options, replan: Replan = tuple
) -> Iterator[StreamRanks]:
    """With linear placement, and the settings that a load would resolve."""
    device = torch.device("cuda", torch.cuda.current_device())
    owners = place_experts(shape.num_experts, size, "linear")
    gpu, topology = describe(device), Topology(("here",) * size, ("one",) * size)
    keys = make_keys(options, "peer", shape, gpu, topology, owners)
    plans = replan(make_plans(options, keys, gpu))
    deadline = Deadline(options.timeout_s, options.timeout_s, lambda: True)
    transports = [
        PeerTransport(shape, rank, size, owners, plans, deadline, device, ranks_per_gpu=size)
        for rank in range(size)
    ]
    for transport in transports:
        transport.link([other.addresses for other in transports])
    torch.cuda.synchronize()  # the other streams do not wait for the one that filled the buffers
    yield StreamRanks(transports, streams_for(size), owners, keys)
    for transport in transports:
        transport.close()


@cache
def streams_for(size: int) -> list[torch.cuda.Stream]:
    """Made once, as later ones would come round to the same hardware queues."""
    return [torch.cuda.Stream() for _ in range(size)]

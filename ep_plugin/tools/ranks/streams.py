"""Ranks of the peer transport as streams of one GPU, which run side by side as processes cannot.

Put QUEUES in the environment before the driver starts: two streams on one hardware queue would wait
for each other until the deadline. So would a kernel that is loaded while another one spins.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from msgspec.structs import replace

from ep_plugin.engines.vllm.wording import VLLM
from ep_plugin.ops.device import describe
from ep_plugin.options import Options
from ep_plugin.runtime.connect import Connection, Replan, layer_of, on_the_wire
from ep_plugin.runtime.planning import plan
from ep_plugin.runtime.profiles.selection import select_profile
from ep_plugin.tools.workloads.models import Model
from ep_plugin.tools.workloads.routings import place_experts
from ep_plugin.transports.base import Deadline, Shape
from ep_plugin.transports.facts import Layer, Site, Topology
from ep_plugin.transports.peer.spec import PEER
from ep_plugin.transports.peer.transport import PeerTransport
from ep_plugin.tuning.gpus import Gpu

QUEUES = {"CUDA_DEVICE_MAX_CONNECTIONS": "32", "GPU_MAX_HW_QUEUES": "20"}


def takes_peer(model: Model, capacity: int, size: int, options: Options) -> bool:
    """Whether a load of that many ranks on one GPU would. That does not depend on the GPU."""
    layer = Layer(model.hidden, model.topk, model.num_experts, capacity, model.dtype)
    planned = plan(layer, Options(), _one_gpu(Gpu("", "unknown"), size))
    return planned.transport == PEER.name and options.transport in ("auto", PEER.name)


def _one_gpu(gpu: Gpu, size: int) -> Site:
    return Site([gpu], Topology(("here",) * size, ("one",) * size), wording=VLLM)


@contextmanager
def stream_ranks(
    shape: Shape, size: int, options: Options, replan: Replan = tuple, takes_fp8: bool = False
) -> Iterator[list[Connection]]:
    """One for each rank, with linear placement and the plan of a load."""
    device = torch.device("cuda", torch.cuda.current_device())
    owners = place_experts(shape.num_experts, size, "linear")
    gpu, layer = describe(device), layer_of(shape, takes_fp8, owners)
    options = replace(options, transport=PEER.name)
    planned = plan(layer, options, _one_gpu(gpu, size), select_profile(options, None))
    shape, plans = on_the_wire(shape, planned, gpu), replan(planned.launches)
    deadline = Deadline(options.timeout_s, options.timeout_s, lambda: True)
    transports = [
        PeerTransport(shape, rank, size, owners, plans, deadline, device, ranks_per_gpu=size)
        for rank in range(size)
    ]
    for transport in transports:
        transport.link([other.addresses for other in transports])
    torch.cuda.synchronize()  # the other streams do not wait for the one that filled the buffers
    reason = f"{size} ranks as streams of one GPU"
    yield [Connection(transport, reason, planned.tiers) for transport in transports]
    for transport in transports:
        transport.close()


@cache
def streams_for(size: int) -> list[torch.cuda.Stream]:
    """Made once, as later ones would come round to the same hardware queues."""
    return [torch.cuda.Stream() for _ in range(size)]

"""Eight ranks side by side on one GPU, with no barrier but the transport's own."""

import os
import random

import pytest
import torch
from support.processes import Processes

from ep_plugin import reference
from ep_plugin.options import Options
from ep_plugin.tools.ranks.streams import stream_ranks, streams_for
from ep_plugin.tools.workloads.routings import place_experts
from ep_plugin.transports.base import Shape, Step

pytestmark = pytest.mark.gpu
RANKS, HIDDEN, TOPK, EXPERTS = 8, 7168, 8, 256
ROUNDS_IN_A_GRAPH, REPLAYS = 100, 1000


def start(rank):
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"
    torch.set_default_device("cuda")
    return "started"


class Load:
    """One rank's tokens and delays for all the rounds of a graph, drawn anew for each replay."""

    def __init__(self, counts):
        self.x = torch.empty((sum(counts), HIDDEN), dtype=torch.bfloat16)
        self.weights = torch.empty((sum(counts), TOPK))
        self.ids = torch.empty((sum(counts), TOPK), dtype=torch.int32)
        self.delays = torch.empty((len(counts), 2), dtype=torch.int32)
        self.batches = list(zip(*(t.split(counts) for t in self.tokens), strict=True))
        self.draw()

    @property
    def tokens(self):
        return self.x, self.weights, self.ids

    def draw(self):
        self.x.normal_()
        self.weights.random_(1, 8)
        self.ids.random_(-40, EXPERTS)
        self.delays.random_(-1500, 200).clamp_(min=0)  # one phase in eight, by up to 50 us or so


def apply_experts(x, weights, ids):
    """Depends on every delivered value. The sum is of small whole numbers, and so exact."""
    return x * torch.where(ids >= 0, weights * (ids + 1), 0).sum(1, keepdim=True)


def capture(work):
    """Each rank's work(rank), and a function that replays it on all of them."""
    streams = streams_for(RANKS)
    graphs, results = [torch.cuda.CUDAGraph() for _ in streams], []
    for rank, graph in enumerate(graphs):
        with torch.cuda.graph(graph, stream=streams[rank]):
            results.append(work(rank))

    def replay():
        for graph, stream in zip(graphs, streams, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()

    return results, replay


def soak(_, wire):
    from support.delay import delay

    draw = random.Random(0)
    torch.manual_seed(0)
    bounds = draw.choices([0, 1, 2, 4, 7, 16, 17, 64], k=ROUNDS_IN_A_GRAPH)
    loads = [Load([draw.choice([b, draw.randint(0, b)]) for b in bounds]) for _ in range(RANKS)]
    shape = Shape(HIDDEN, TOPK, EXPERTS, 64, torch.bfloat16)
    with stream_ranks(shape, RANKS, Options(wire=wire, ll_max_tokens=16, timeout_s=20)) as ranks:
        owners = torch.tensor([*place_experts(EXPERTS, RANKS, "linear"), -1])
        encoding = ranks[0].transport.shape.encoding
        assert ranks[0].transport.shape.wire == wire

        def run(rank):
            transport, load, outputs = ranks[rank].transport, loads[rank], []
            for index, (batch, bound) in enumerate(zip(load.batches, bounds, strict=True)):
                delay(load.delays[index, 0])
                got = transport.dispatch(*batch, Step(index, bound))
                x = reference.dequantize(got.x, got.scales) if encoding else got.x
                got.results.copy_(apply_experts(x, got.topk_weights, got.topk_ids))
                delay(load.delays[index, 1])
                outputs.append(transport.combine(got))
            return torch.cat(outputs)

        def count_wrong(load, got):
            x = reference.round_to(load.x, encoding) if encoding else load.x
            wanted = torch.zeros_like(x, dtype=torch.float32)
            for rank in range(RANKS):
                ids = torch.where(owners[load.ids.clamp(min=-1)] == rank, load.ids, -1)
                wanted += apply_experts(x, load.weights, ids).bfloat16()
            return (got != wanted.bfloat16()).sum()

        delay(loads[0].delays)  # compiles it
        outputs, replay = capture(run)
        wrong = 0
        for _ in range(REPLAYS):
            for load in loads:
                load.draw()
            torch.cuda.synchronize()
            replay()
            torch.cuda.synchronize()
            wrong += sum(map(count_wrong, loads, outputs))
        return int(wrong), int(ranks[0].transport._state[0]) - 1


@pytest.mark.parametrize("wire", ["bf16", "fp8", "fp4"])
def test_100000_rounds_with_random_delays_and_routes_have_no_wrong_element(wire):
    with Processes(1, start) as process:
        assert process.run(soak, wire) == [(0, 100_000)]

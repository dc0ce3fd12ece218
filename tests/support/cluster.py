"""One rank of a test cluster: its transports, its share of the experts, and its graphs."""

import random
import time
from dataclasses import dataclass, field, replace

import torch
import torch.distributed as dist

from ep_plugin import ExpertMatrix
from ep_plugin.experts.swiglu import Experts
from ep_plugin.layer import RoutedLayer
from ep_plugin.ops import extension
from ep_plugin.ops.stamps import clock_hz
from ep_plugin.ops.timers import Timers
from ep_plugin.options import Geometry, Launch, Options
from ep_plugin.ranks import Ranks
from ep_plugin.runtime.connect import connect
from ep_plugin.transports import topology
from ep_plugin.transports.base import Deadline, Shape
from support import harness, oracle
from support.processes import share_the_gpu

HIDDEN, INNER, TOPK = 272, 32, 2  # 34 packs a row: more than one wave of 32, and a ragged end
SMALL_GRID = Geometry(*[Launch(blocks=3, warps=2)] * 2)  # few fibers


def deadline(seconds=60):
    return Deadline(seconds, 600, lambda: True)


@dataclass
class Rank:
    ranks: Ranks
    transport_name: str
    device: torch.device
    options: dict = field(default_factory=dict)

    @property
    def index(self):
        return self.ranks.rank

    def connect(self, shape, owners, deadline):
        mine = [expert for expert, owner in enumerate(owners) if owner == self.index]
        options = {"transport": self.transport_name}
        if self.transport_name == "peer" and self.device.type == "cpu":
            options["geometry"] = SMALL_GRID
        options = Options(**options | self.options)
        return connect(options, shape, self.device, self.ranks, mine, deadline).transport

    def given(self, **options):
        return replace(self, options=self.options | options)

    def capture(self, function):
        """The function's result, and a way to run its kernels again."""
        if self.device.type == "cpu":
            extension.load().begin_capture()
            result = function()
            return result, extension.load().end_capture()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            result = function()
        return result, graph.replay


def join(rank, size, store, transport, device, simt_path):
    device = torch.device(device)
    if simt_path:
        extension._module = harness.load(simt_path)
        extension._module.seed(rank + 1)
        topology.gpu_id = lambda device: f"simulated GPU {rank}"
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=size)
    group = dist.group.WORLD
    if device.type == "cuda" and transport == "collective":
        share_the_gpu()
        group = dist.new_group(backend="nccl")
    return Rank(Ranks(dist.group.WORLD, group, 120), transport, device)


class Model:
    """A layer whose experts are spread over the ranks as `owners` says."""

    def __init__(
        self, rank, owners=(0, 0, 1, 1), capacity=16, dtype=torch.bfloat16, wait=None,
        hidden=None, topk=TOPK,
    ):  # fmt: skip
        self.hidden, self.topk = hidden or HIDDEN, topk
        self.rank, self.dtype, self.num_experts = rank, dtype, len(owners)
        self.matrices = oracle.random_experts(len(owners), self.hidden, INNER, dtype)
        mine = [expert for expert, owner in enumerate(owners) if owner == rank.index]
        places = [mine.index(e) if e in mine else -1 for e in range(len(owners))]
        self.experts = Experts(
            *(ExpertMatrix(matrix.data[mine].to(rank.device)) for matrix in self.matrices),
            torch.tensor(places, dtype=torch.int32, device=rank.device),
        )
        shape = Shape(self.hidden, topk, len(owners), capacity, dtype)
        self.transport = rank.connect(shape, list(owners), wait or deadline())
        self.experts.compile(dtype, topk, capacity * rank.ranks.size, self.transport.buffers())
        rank.ranks.wait_for_all()
        self.timers = Timers(rank.device)
        if rank.transport_name == "peer":
            self.timers.set_clock(clock_hz(rank.device))
        self.layer = RoutedLayer(7, self.transport, self.timers)

    def batch(self, tokens, seed=0):
        seed = seed * 16 + self.rank.index
        return oracle.random_batch(
            tokens, self.hidden, self.num_experts, self.topk, self.dtype, seed, self.rank.device
        )

    def __call__(self, x, weights, ids, bound):
        return self.layer(self.experts, x, weights, ids, bound)

    def check(self, x, weights, ids, bound):
        return self.verify(x, weights, ids, self(x, weights, ids, bound))

    def verify(self, x, weights, ids, got):
        assert got.dtype == x.dtype
        if self.transport.shape.encoding:
            x = oracle.through_wire(x, self.transport.shape.encoding)
        oracle.assert_rows_close(got, oracle.moe(x, *self.matrices, weights, ids), self.dtype)
        return got


def with_options(rank, options, case, *arguments):
    return case(rank.given(**options), *arguments)


def dawdle(rank, seed):
    """Now and then, falls behind the other ranks."""
    if random.Random(f"{rank.index} {seed}").random() < 0.2:
        time.sleep(0.003)

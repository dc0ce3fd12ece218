"""Ranks that seem to be MI308Xs on several hosts, with the stand-in for MORI's native code."""

import os
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from msgspec import structs
from torch.utils._python_dispatch import TorchDispatchMode

from ep_plugin import ExpertMatrix, reference
from ep_plugin.experts.swiglu import Experts
from ep_plugin.layer import RoutedLayer
from ep_plugin.ops.device import Device
from ep_plugin.ops.timers import Timers
from ep_plugin.runtime import connect as connecting
from ep_plugin.runtime.flag import read_options
from ep_plugin.tools.preview import topology_of
from ep_plugin.transports.base import Shape
from ep_plugin.transports.facts import Site
from ep_plugin.transports.mori import geometry, library, spec
from ep_plugin.tuning import Bucket, Launch, LaunchPlan, Resolved, Settings
from support import cluster, mori_stand_in, oracle
from support.mori_stand_in import machine

HIDDEN, INNER, TOPK = 256, 32, 2
R1 = Shape(7168, 8, 256, 4096, torch.bfloat16)


@dataclass
class StandInGpu:
    arch: str = "gfx942"


gpu = StandInGpu()


def describe(device):
    return Device("stand-in", gpu.arch, machine.gpu[0])


def install(wheel, folder):
    """Gives this process MORI, a GPU to choose settings for, and a NIC."""
    if wheel is not None:
        mori_stand_in.install(wheel)
    connecting.describe = describe
    spec.RDMA_DEVICES = Path(folder)
    (spec.RDMA_DEVICES / "uverbs0").touch()


def set_up_alone(_, wheel, folder):
    install(wheel, folder)
    return True


def join(rank, size, folder, wheel, ranks_per_host):
    os.environ["GROUP_RANK"] = str(rank // ranks_per_host)
    install(wheel, folder)
    joined = cluster.join(rank, size, folder / "store", "mori", "cpu", None)
    machine.ranks_per_host = ranks_per_host
    rewire()
    return joined


def rewire():
    """A new network, so that calls which still wait on the old one cannot meet later ones."""
    machine.group = dist.new_group(backend="gloo")
    machine.faults.clear()


class Layer:
    """Two experts on each rank, loaded as an engine would with these options."""

    def __init__(self, rank, capacity=16, dtype=torch.bfloat16, hidden=HIDDEN, **options):
        self.rank, self.index = rank, rank.index
        self.shape = Shape(hidden, TOPK, 2 * rank.ranks.size, capacity, dtype)
        self.matrices = oracle.random_experts(self.shape.num_experts, hidden, INNER, dtype)
        mine = [2 * rank.index, 2 * rank.index + 1]
        places = torch.full((self.shape.num_experts,), -1, dtype=torch.int32)
        places[mine] = torch.arange(2, dtype=torch.int32)
        self.experts = Experts(*(ExpertMatrix(m.data[mine]) for m in self.matrices), places)
        options = read_options({"ep_plugin": options})
        self.connection = connecting.connect(
            options, self.shape, rank.device, rank.ranks, mine, cluster.deadline()
        )
        self.transport = self.connection.transport
        self.layer = RoutedLayer(7, self.transport, Timers(rank.device))
        machine.launches.clear()

    def batch(self, tokens, seed=0):
        shape, seed = self.shape, seed * 16 + self.index
        return oracle.random_batch(tokens, shape.hidden, shape.num_experts, TOPK, shape.dtype, seed)

    def __call__(self, x, weights, ids, bound):
        return self.layer(self.experts, x, weights, ids, bound)

    def check(self, x, weights, ids, bound):
        """Against the input as the wire rounds it, so that FP8 is held to BF16's tolerance."""
        got, fp8 = self(x, weights, ids, bound), self.transport.shape.encoding
        if fp8:
            x = reference.round_to(x, fp8).to(x.dtype)
        assert got.dtype == x.dtype
        oracle.assert_rows_close(got, oracle.moe(x, *self.matrices, weights, ids), x.dtype)
        return got


def launched():
    """Since the last call: each kernel's name, capacity, QPs, blocks, RDMA blocks and warps."""
    names = ("maxNumInpTokenPerRank", "numQpPerPe", "blockNum", "rdmaBlockNum", "warpPerBlock")
    found = [(kernel, *map(request.get, names)) for kernel, request in machine.launches]
    machine.launches.clear()
    return found


def launch(blocks=None, rdma_blocks=None, warps=None):
    return Launch(blocks=blocks, rdma_blocks=rdma_blocks, warps=warps)


def plan_of(*buckets, num_qp=None, source="default", capacity=4096):
    buckets = buckets or [Bucket(launch(), launch())]
    settings = Settings(tuple(structs.replace(bucket, num_qp=num_qp) for bucket in buckets))
    return LaunchPlan("ll", capacity, Resolved(settings, source, "asked"))


def lay_out(shape, plan, hosts=2):
    """On the first of 16 ranks: the plan as it would run, and the config of its only op."""
    device = describe(None)
    site = Site([device], topology_of(device, 16, 16 // hosts, 16 // hosts))
    plan, configs = geometry.lay_out(library.MoriApi(), shape, site, 0, plan)
    (config,) = configs.values()
    return plan, config


class _Recorder(TorchDispatchMode):
    def __init__(self, graph):
        super().__init__()
        self._graph = graph

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # saves importing it

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*op.tags}
        assert not waits, f"{op} would wait for the device"
        result = op(*args, **kwargs or {})

        def again():
            fresh = op(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and fresh.data_ptr() != result.data_ptr():
                result.copy_(fresh)

        self._graph.append(again)
        return result


def capture(function):
    """As a graph does: the result, and a way to repeat the kernels, with no Python between them."""
    machine.graph = graph = []
    with _Recorder(graph):
        result = function()
    machine.graph = None

    def replay():
        for kernel in graph:
            kernel()

    return result, replay

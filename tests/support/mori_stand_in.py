"""Runs the real amd-mori wheel's Python on the CPU, by standing in for its native code.

MORI's own config, op, arena, communicator and geometry lookup all run. Below them, its kernels get
bare addresses, and so do the ones here, which move rows over gloo. They keep what MORI's kernels
promise and no more: rows arrive in any order, the rest of each buffer is junk, combine reads the
ids again, each host's sum is rounded, and a wait for a peer never ends.
"""

import ctypes
import importlib
import math
import os
import sys
import threading
import uuid
from dataclasses import dataclass, field
from functools import partial
from types import ModuleType, SimpleNamespace

import torch
import torch.distributed as dist

VARIABLE = "EP_PLUGIN_TEST_MORI"
MI308X, MI300X = (80, 90402, 0x74A2), (304, 90402, 0x74A1)  # CUs, architecture, PCI device


@dataclass
class Machine:
    group: dist.ProcessGroup | None = None
    ranks_per_host: int = 1
    gpu: tuple = MI308X
    calls: list = field(default_factory=list)  # of the native library, by name
    launches: list = field(default_factory=list)  # (kernel, its request)
    faults: dict = field(default_factory=dict)  # a native call or kernel -> what it does first
    graph: list | None = None  # during a capture, launches go here and do not run


machine = Machine()
_memory = {}  # by address: the tensor, and its place in the communicator's addresses
_rounds = {}  # by window: what a dispatch leaves for its combine


def hang():
    threading.Event().wait()


def _enter(name):
    machine.calls.append(name)
    machine.faults.get(name, lambda: None)()


def _share(value):
    values = [None] * machine.group.size()
    try:
        dist.all_gather_object(values, value, machine.group)
    except RuntimeError:
        hang()
    return values


def _at(address, shape, dtype):
    if not (size := math.prod(shape) * dtype.itemsize):
        return torch.empty(shape, dtype=dtype)
    raw = torch.frombuffer((ctypes.c_uint8 * size).from_address(address), dtype=torch.uint8)
    return raw.view(dtype).view(shape)


class _UniqueId(bytes):
    tobytes = bytes.__bytes__

    @classmethod
    def create(cls):
        _enter("get_unique_id")
        return cls(uuid.uuid4().bytes * 8)

    @classmethod
    def frombytes(cls, data):
        return cls(data)


class _Cco:
    """mori.cco.cco, which is Cython."""

    UniqueId = _UniqueId
    DevCommRequirements = SimpleNamespace
    GDA_CONNECTION_RAIL = 3

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return None  # mori.cco imports more than the op uses

    def comm_create(self, uid, n_ranks, rank, per_rank_vmm_size):
        _enter("comm_create")
        assert _share((bytes(uid), rank)) == [(uid, r) for r in range(n_ranks)]
        return SimpleNamespace(rank=rank, size=n_ranks, free=per_rank_vmm_size, alive=True)

    def comm_destroy(self, comm):
        _enter("comm_destroy")
        comm.alive = False

    def mem_alloc(self, comm, size):
        _enter("mem_alloc")
        comm.free -= size
        if comm.free < 0:
            raise RuntimeError("ccoMemAlloc failed: -1")
        memory = torch.empty(size, dtype=torch.uint8)
        _memory[memory.data_ptr()] = memory, comm.free
        return memory.data_ptr()

    def mem_free(self, comm, ptr):
        _enter("mem_free")
        _memory[ptr][0].fill_(0xFF)  # kept, so that a late read gives NaN and no crash

    def window_register_ptr(self, comm, ptr, size):
        _enter("window_register")
        assert len(set(_share(size))) == 1
        return ptr

    def window_deregister(self, comm, window):
        _enter("window_deregister")

    def dev_comm_create(self, comm, requirements):
        _enter("dev_comm_create")
        assert len(set(_share(requirements.gda_context_count))) == 1
        per_host = machine.ranks_per_host
        return SimpleNamespace(
            world_size=comm.size, lsa_size=per_host, lsa_rank=comm.rank % per_host, host_ptr=1
        )

    def dev_comm_destroy(self, comm, dev_comm):
        _enter("dev_comm_destroy")
        assert comm.alive, "an op outlived its communicator"

    def barrier_all(self, comm):
        _enter("barrier")
        _share(None)


class _Plan:
    """One compiled kernel."""

    def __init__(self, kernel, **request):
        _enter("compile")
        assert 0 < request["rdmaBlockNum"] < request["blockNum"]
        assert 0 < request["warpPerBlock"] <= 16
        self.kernel, self.request, self.bound, self.closed = kernel, request, {}, False

    def bind(self, **arguments):
        self.bound |= arguments

    def close(self):
        self.closed = True


class _LaunchGroup:
    def __init__(self, plans):
        (self._plan,) = (plan for plan in plans if plan.kernel in _KERNELS)

    def launch(self, stream, **arguments):
        plan = self._plan

        def run():
            assert not plan.closed
            _enter(plan.kernel)
            machine.launches.append((plan.kernel, plan.request))
            with torch._C._DisableTorchDispatch():
                _KERNELS[plan.kernel](SimpleNamespace(**plan.request | plan.bound | arguments))

        run() if machine.graph is None else machine.graph.append(run)


class _OneHostPlan:
    """A compiled kernel for one host. It has other names for what those between hosts take."""

    def __init__(self, kernel, arena, dtype, **request):
        _enter("compile")
        self._kernel, self._arena, self._request = kernel, arena, SimpleNamespace(**request)
        assert dtype == torch.bfloat16 and not request.get("scale_bytes")

    def bind(self, rank):
        self._rank = rank

    def close(self):
        self._kernel = None

    def launch(self, stream, num_tokens, disp_dest_tok_id_map, **tensors):
        request, arena, routes = self._request, self._arena, disp_dest_tok_id_map
        at = {name: tensor.data_ptr() for name, tensor in tensors.items() if tensor is not None}
        if self._kernel is _dispatch:
            routes[: num_tokens * request.num_expert_per_token] = tensors["token_indices"].flatten()
        arguments = SimpleNamespace(
            rank=self._rank, worldSize=request.world_size, gpuPerNode=request.world_size,
            curRankNumToken=num_tokens, maxNumInpTokenPerRank=request.max_tok_per_rank,
            numExpertPerToken=request.num_expert_per_token, hiddenDim=request.hidden_dim,
            numExpertPerRank=request.num_expert_per_rank, dtype="bf16", window=arena.handle,
            tokenIndices=routes.data_ptr(), inpTokenBuf=at["inp_token_buf"],
            weightsBuf=at.get("weights_buf"), totalRecvTokenNum=at["total_recv_token_num"],
            scalesBuf=0, offOutScales=0, scaleDim=0, scaleTypeSize=0,
            offOutIndices=arena.offset("out_idx"), offDispatchOut=arena.offset("disp_out"),
            offDispatchOutWeights=arena.offset("out_wts"),
            offCombineOut=at.get("out_token_buf", 0) - arena.handle,
        )  # fmt: skip
        self._kernel(arguments)


_DTYPES = {
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "fp8_ocp": torch.float8_e4m3fn,
    "fp8_fnuz": torch.float8_e4m3fnuz,
}


def _dispatch(a):
    tokens, topk, size = a.curRankNumToken, a.numExpertPerToken, a.worldSize
    rows, experts = size * a.maxNumInpTokenPerRank, size * a.numExpertPerRank
    assert a.window not in _rounds, "two dispatches with no combine between them"
    ids = _at(a.tokenIndices, (tokens, topk), torch.int32).clone()
    assert ((ids >= -1) & (ids < experts)).all(), "combine would follow a stale route"
    parts = [  # source, destination, bytes of a row
        (a.tokenIndices, a.offOutIndices, 4 * topk),
        (a.inpTokenBuf, a.offDispatchOut, a.hiddenDim * _DTYPES[a.dtype].itemsize),
        (a.weightsBuf, a.offDispatchOutWeights, 4 * topk),
        (a.scalesBuf, a.offOutScales, a.scaleDim * a.scaleTypeSize),
    ]
    mine = [_at(source, (tokens, width), torch.uint8).numpy() for source, _, width in parts]
    ops, sent = zip(*_share((_memory[a.window][1], mine)), strict=True)
    if len(set(ops)) > 1:  # the ranks are in different ops
        hang()

    arrivals = [
        (source, token)
        for source, (their_ids, *_) in enumerate(sent)
        for token, row in enumerate(their_ids.view("int32") // a.numExpertPerRank)
        if a.rank in row
    ]
    arrivals = [arrivals[i] for i in torch.randperm(len(arrivals))]
    for part, (_, offset, width) in enumerate(parts):
        buffer = _at(a.window + offset, (rows, width), torch.uint8)
        buffer.fill_(0x80 if a.dtype == "fp8_fnuz" and part == 1 else 0xFF)  # NaN
        if part == 0:
            buffer.view(torch.int32).fill_(a.rank * a.numExpertPerRank)
        for row, (source, token) in enumerate(arrivals):
            buffer.numpy()[row] = sent[source][part][token]
    _at(a.totalRecvTokenNum, (1,), torch.int32).fill_(len(arrivals))
    _rounds[a.window] = arrivals, ids


def _combine(a):
    arrivals, sent_ids = _rounds.pop(a.window)
    tokens, dtype = a.curRankNumToken, _DTYPES[a.dtype]
    ids = _at(a.tokenIndices, (tokens, a.numExpertPerToken), torch.int32)
    assert torch.equal(ids, sent_ids), "the ids changed between dispatch and combine"
    count = _at(a.totalRecvTokenNum, (1,), torch.int32)
    results = _at(a.inpTokenBuf, (int(count), a.hiddenDim), dtype).float().numpy()
    by_host = torch.zeros(a.worldSize // a.gpuPerNode, tokens, a.hiddenDim)
    for rank, (their_arrivals, their_results) in enumerate(_share((arrivals, results))):
        for (source, token), result in zip(their_arrivals, their_results, strict=True):
            if source == a.rank:
                by_host.numpy()[rank // a.gpuPerNode, token] += result
    out = _at(a.window + a.offCombineOut, (a.maxNumInpTokenPerRank, a.hiddenDim), dtype)
    out.fill_(torch.nan)
    out[:tokens] = by_host.to(dtype).float().sum(0)
    count.zero_()


_KERNELS = {
    "dispatch": _dispatch,
    "dispatch_ll": _dispatch,
    "combine": _combine,
    "combine_ll": _combine,
}
_HELPER_KERNELS = ("copystaging", "combinesync", "combinesyncbarrier", "combineall")


class _Torch:
    """torch as MORI's op sees it: its GPU is the CPU."""

    cuda = SimpleNamespace(
        current_device=lambda: 0,
        current_stream=lambda: SimpleNamespace(cuda_stream=0),
        synchronize=lambda device=None: None,
        get_device_properties=lambda device: SimpleNamespace(
            gcnArchName="gfx942", multi_processor_count=machine.gpu[0]
        ),
    )
    _C = SimpleNamespace(_cuda_getCurrentRawStream=lambda index: 0)

    def device(self, *_):
        return torch.device("cpu")

    def __getattr__(self, name):
        return getattr(torch, name)


def _register(name, **attributes):
    sys.modules[name] = module = ModuleType(name)
    vars(module).update(attributes)


def install(wheel):
    """Makes `import mori` work in this process, for good."""
    os.environ["MORI_GPU_ARCHS"] = "gfx942"
    sys.path.append(wheel)
    v2 = "mori.ops.dispatch_combine_v2"
    sys.modules["mori.cco.cco"] = cco = _Cco()
    _register("mori.ops", __path__=[f"{wheel}/mori/ops"])  # the real one loads MORI's first op
    plans = {
        kernel: lambda kernel=kernel, **request: _Plan(kernel, **request)
        for kernel in (*_KERNELS, *_HELPER_KERNELS)
    }
    _register(
        f"{v2}.ep_plans",
        EP_INTERNODE_PLANS=plans,
        EpDispatchPlan=partial(_OneHostPlan, _dispatch),
        EpCombinePlan=partial(_OneHostPlan, _combine),
    )
    importlib.import_module("mori.cco").cco = cco
    importlib.import_module("mori.tensor_utils").from_gpu_ptr = _at
    importlib.import_module("mori.jit.v2.plan_api").make_launch_group = _LaunchGroup
    importlib.import_module("mori.ops.utils").topology = lambda: machine.gpu
    importlib.import_module(f"{v2}.hip_backend").torch = _Torch()

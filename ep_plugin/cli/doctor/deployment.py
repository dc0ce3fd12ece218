"""Whether the given model, ranks and hosts suit this machine."""

from typing import TYPE_CHECKING

from ep_plugin.cli.doctor.findings import (
    Buffers,
    Check,
    Facts,
    Findings,
    Request,
    num_ranks,
    size,
)
from ep_plugin.tuning.environment import mori_version

if TYPE_CHECKING:
    from ep_plugin.ops.device import Device
    from ep_plugin.transports import Shape

LARGE_SHARE = 0.1  # of a GPU's memory, which the KV cache then lacks


def mori(check: Check, request: Request, facts: Facts) -> Findings:
    import torch

    from ep_plugin.transports.mori import library, why_no_mori
    from ep_plugin.transports.topology import Topology

    if version := mori_version():
        facts.versions["mori"] = version
    installed = f"{version} is installed" if version else "not installed"
    if version not in (None, library.CHECKED_VERSION):
        installed += f", and {library.CHECKED_VERSION} was checked"
    if "hip" not in facts.versions or not facts.gpus:
        yield check.ok(f"{installed}; only ROCm GPUs on several hosts use it")
        return
    if request.hosts == 1:
        yield check.ok(f"{installed}; one host does not use it, and --hosts checks it for several")
        return

    ranks, experts = num_ranks(request, facts), request.model.num_experts
    hosts = tuple(str(rank * request.hosts // ranks) for rank in range(ranks))
    topology = Topology(hosts, tuple(map(str, range(ranks))))
    owners = [expert * ranks // experts for expert in range(experts)]
    shape, device = _shape(request, facts), torch.device("cuda", 0)
    if obstacle := why_no_mori(shape, topology, owners, device, request.allow_untested):
        yield check.warning(
            f"{installed}; the hosts would use collective, which is slower",
            f"Remove the obstacle: {obstacle}.",
        )
    else:
        yield check.ok(f"{installed} and loads, there is an RDMA device, and the layer suits it")


def model(check: Check, request: Request, facts: Facts) -> Findings:
    layer, ranks = request.model, num_ranks(request, facts)
    text = f"{layer.name}: hidden {layer.hidden}, top-{layer.topk} of {layer.num_experts} experts"
    problems = (device.why_no_fp8() for device in _devices(facts) if layer.fp8_experts)
    if problem := next(filter(None, problems), None):
        yield check.warning(
            f"{text}, in FP8, which would run on vLLM's experts and not the plugin's. {problem}",
            'Leave "experts" at "auto". For the plugin\'s, serve it in BF16, or as a GGUF.',
        )
    else:
        yield check.ok(text)
    if request.ranks and 0 < (num_gpus := request.hosts * len(facts.gpus)) < ranks:
        yield check.warning(
            f"{ranks} ranks are more than the {num_gpus} GPU(s) of {request.hosts} such host(s)",
            "Lower --ranks, or give --hosts.",
        )


def buffers(check: Check, request: Request, facts: Facts) -> Findings:
    from ep_plugin.experts.swiglu import SCRATCH_BYTES
    from ep_plugin.ops.peer import arena_layout
    from ep_plugin.tuning.limits import why_no_peer

    ranks, shape = num_ranks(request, facts), _shape(request, facts)
    if ranks == 1:
        facts.buffers = Buffers(request.model.name, 1, shape.capacity, shape.wire, 0, True)
        yield check.ok("none: one rank dispatches nothing")
        return
    rows, itemsize = ranks * shape.capacity, shape.dtype.itemsize
    needed = arena_layout(rows, shape.hidden, itemsize, shape.topk, bool(shape.fp8)).size
    sizes = (shape.topk, shape.capacity, shape.hidden, itemsize)
    no_peer = "peer is for one host" if request.hosts > 1 else why_no_peer(ranks, *sizes)
    facts.buffers = Buffers(
        request.model.name, ranks, shape.capacity, shape.wire, needed, exact=no_peer is None
    )
    text = f"{size(needed)} on each GPU for {ranks} ranks x {shape.capacity} tokens in {shape.wire}"
    memory = min((gpu.memory_bytes for gpu in facts.gpus), default=0)
    text += f", {needed / memory:.1%} of its memory" if memory else ""
    text += f", and up to {size(SCRATCH_BYTES)} of scratch"
    text += f". That is peer's figure, and only a guide: {no_peer}" if no_peer else ""
    if memory and needed >= memory and not no_peer:
        yield check.failed(text)
    elif memory and needed > LARGE_SHARE * memory:
        yield check.warning(text, check.mend)
    else:
        yield check.ok(text)


def _devices(facts: Facts) -> list["Device"]:
    from ep_plugin.ops.device import Device

    return [Device(gpu.name, gpu.arch) for gpu in facts.gpus] or [Device("cpu", "cpu")]


def _shape(request: Request, facts: Facts) -> "Shape":
    from ep_plugin.bench.loading import shape_of
    from ep_plugin.transports.choice import choose_wire

    shape = shape_of(request.model, request.capacity)
    return choose_wire(request.wire, shape, _devices(facts)[0], request.model.fp8_experts)

"""What a load of the given model, ranks and hosts would get on this machine."""

from ep_plugin.engines.vllm.wording import VLLM
from ep_plugin.options import Options
from ep_plugin.tools.doctor.findings import (
    Buffers,
    Check,
    DoctorRequest,
    Facts,
    Findings,
    PlanSummary,
    size,
)
from ep_plugin.tools.preview import Preview, preview, topology_of
from ep_plugin.transports.facts import Site, Topology
from ep_plugin.transports.mori import library
from ep_plugin.transports.mori.spec import why_no_mori
from ep_plugin.tuning.environment import mori_version
from ep_plugin.tuning.gpus import Gpu

LARGE_SHARE = 0.1  # of a GPU's memory, which the KV cache then lacks


def mori(check: Check, request: DoctorRequest, facts: Facts) -> Findings:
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

    facts.no_mori = "MORI failed its check"  # in case that loading it raises
    facts.no_mori = why_no_mori(request.allow_untested, VLLM)
    planned = _preview(request, facts).plan
    if planned.transport == "mori":
        yield check.ok(f"{installed} and loads, there is an RDMA device, and the layer suits it")
    else:
        yield check.warning(
            f"{installed}; the hosts would use {planned.transport}, which is slower",
            f"Remove the obstacle: {planned.reason}.",
        )


def model(check: Check, request: DoctorRequest, facts: Facts) -> Findings:
    layer, ranks = request.model, request.num_ranks(facts)
    text = f"{layer.name}: hidden {layer.hidden}, top-{layer.topk} of {layer.num_experts} experts"
    problems = (gpu.why_no_fp8() for gpu in local_gpus(facts) if layer.weights.multiplies_fp8)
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


def plan(check: Check, request: DoctorRequest, facts: Facts) -> Findings:
    found = _preview(request, facts)
    facts.plan = summarize(found)
    yield check.ok(str(found))


def summarize(found: Preview) -> PlanSummary:
    return PlanSummary(
        found.plan.transport, found.plan.wire, found.parts.kernels.chosen, found.path
    )


def buffers(check: Check, request: DoctorRequest, facts: Facts) -> Findings:
    found, ranks = _preview(request, facts), request.num_ranks(facts)
    yield from size_buffers(check, request.model.name, found, ranks, facts)


def size_buffers(check: Check, model: str, found: Preview, ranks: int, facts: Facts) -> Findings:
    import torch

    from ep_plugin.experts.operands import SCRATCH_BYTES
    from ep_plugin.ops.wire import encoding_of
    from ep_plugin.transports.base import Shape
    from ep_plugin.transports.peer.arena import arena_layout

    layer, planned = found.parts.layer, found.plan
    capacity, wire, exact = layer.capacity, planned.wire, planned.transport == "peer"
    if not found.parts.dispatches:
        facts.buffers = Buffers(model, ranks, capacity, wire, 0, True)
        yield check.ok("none, since the plugin dispatches nothing")
        return
    sizes = (layer.hidden, layer.topk, layer.num_experts, capacity)
    shape = Shape(*sizes, getattr(torch, layer.dtype), encoding_of(wire))
    needed = arena_layout(ranks * capacity, shape).size
    facts.buffers = Buffers(model, ranks, capacity, wire, needed, exact)
    text = f"{size(needed)} on each GPU for {ranks} ranks x {capacity} tokens in {wire}"
    memory = min((gpu.memory_bytes for gpu in facts.gpus), default=0)
    text += f", {needed / memory:.1%} of its memory" if memory else ""
    text += f", and up to {size(SCRATCH_BYTES)} of scratch"
    text += "" if exact else f". That is peer's figure, and only a guide for {planned.transport}"
    if memory and needed >= memory and exact:
        yield check.failed(text)
    elif memory and needed > LARGE_SHARE * memory:
        yield check.warning(text)
    else:
        yield check.ok(text)


def local_gpus(facts: Facts) -> list[Gpu]:
    return [Gpu(gpu.name, gpu.arch, gpu.compute_units) for gpu in facts.gpus] or [Gpu("cpu", "cpu")]


def site_of(gpus: list[Gpu], topology: Topology, facts: Facts) -> Site:
    obstacles = {"peer": facts.no_peer, "mori": facts.no_mori}
    return Site(gpus, topology, obstacles, hip=facts.versions.get("hip"))


def _preview(request: DoctorRequest, facts: Facts) -> Preview:
    ranks, gpus = request.num_ranks(facts), local_gpus(facts)
    topology = topology_of(gpus[0], ranks, -(-ranks // request.hosts), len(gpus))
    options = Options(wire=request.wire, experts=request.experts)
    return preview(request.model, request.capacity, options, site_of(gpus, topology, facts))

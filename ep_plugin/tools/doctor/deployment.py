"""What a load of the given model, ranks and hosts would get on this machine."""

from ep_plugin.engines.vllm.wording import VLLM
from ep_plugin.options import Options
from ep_plugin.runtime.planning import Kernels, LoadPlan
from ep_plugin.tools.doctor.findings import (
    Buffers,
    Check,
    DoctorRequest,
    Facts,
    Findings,
    PlanSummary,
    size,
)
from ep_plugin.tools.preview import preview, topology_of
from ep_plugin.transports.facts import Site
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
    _, planned = _preview(request, facts)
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
    problems = (gpu.why_no_fp8() for gpu in _gpus(facts) if layer.fp8_experts)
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
    kernels, planned = _preview(request, facts)
    facts.plan = PlanSummary(planned.transport, planned.wire, kernels.owner)
    yield check.ok(
        f"transport={planned.transport} ({planned.reason}) wire={planned.wire} "
        f"experts={kernels.owner} ({kernels.reason})"
    )


def buffers(check: Check, request: DoctorRequest, facts: Facts) -> Findings:
    from ep_plugin.experts.swiglu import SCRATCH_BYTES
    from ep_plugin.transports.peer.arena import arena_layout

    layer, ranks, capacity = request.model, request.num_ranks(facts), request.capacity
    _, planned = _preview(request, facts)
    wire, exact = planned.wire, planned.transport == "peer"
    if planned.transport == "local":
        facts.buffers = Buffers(layer.name, 1, capacity, wire, 0, True)
        yield check.ok("none: one rank dispatches nothing")
        return
    itemsize = 4 if layer.dtype == "float32" else 2
    needed = arena_layout(ranks * capacity, layer.hidden, itemsize, layer.topk, wire == "fp8").size
    facts.buffers = Buffers(layer.name, ranks, capacity, wire, needed, exact)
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


def _gpus(facts: Facts) -> list[Gpu]:
    return [Gpu(gpu.name, gpu.arch, gpu.compute_units) for gpu in facts.gpus] or [Gpu("cpu", "cpu")]


def _preview(request: DoctorRequest, facts: Facts) -> tuple[Kernels, LoadPlan]:
    ranks, gpus = request.num_ranks(facts), _gpus(facts)
    topology = topology_of(gpus[0], ranks, -(-ranks // request.hosts), len(gpus))
    obstacles = {"peer": facts.no_peer, "mori": facts.no_mori}
    site = Site(gpus, topology, obstacles, hip=facts.versions.get("hip"))
    options = Options(wire=request.wire, experts=request.experts)
    return preview(request.model, request.capacity, options, site)

"""`ep-plugin profiles resolve`: what a load would choose, by the function that it calls."""

import re
from typing import Annotated

from msgspec.structs import asdict, astuple, replace
from typer import Option

from ep_plugin.cli import flags
from ep_plugin.cli.arguments import check_counts, check_ranks, parse_options
from ep_plugin.cli.output import print_document
from ep_plugin.cli.profiles_input import RequireProfile, as_input_error
from ep_plugin.cli.profiles_show import show_tiles
from ep_plugin.formats import FORMATS
from ep_plugin.runtime.planning import LoadPlan, Site, Topology
from ep_plugin.runtime.profiles.files import load_profile
from ep_plugin.text import printable
from ep_plugin.tools.bench.experts.formats import IN_PROFILES
from ep_plugin.tools.errors import InputError
from ep_plugin.tools.preview import preview, topology_of
from ep_plugin.tools.workloads.models import Model, find_model
from ep_plugin.tuning import Bucket, Launch, Plan
from ep_plugin.tuning.gpus import INSTINCT, Gpu, is_nameless, known_card
from ep_plugin.tuning.limits import why_mori_cannot
from ep_plugin.tuning.plans import show_bucket, show_launch
from ep_plugin.tuning.profile_use import ExpertKey, ProfileUse, choose

ASSUMED_COMPUTE_UNITS = 80
USUAL_GPUS_PER_NODE = 8

_ARCH = re.compile(r"gfx[0-9a-f]+|sm_\d{2,3}")
_NO_LAUNCH = Bucket(Launch(), Launch())


def resolve(
    gpu: Annotated[str, Option(help="Such as MI308X, or as `ep-plugin doctor` names it; or cpu.")],
    ranks: Annotated[int, Option(min=1, help="That exchange tokens, on all hosts.")],
    model: flags.Model,
    capacity: Annotated[
        int, Option(min=1, max=2**31 - 1, help="--max-num-batched-tokens, divided by TP.")
    ],
    profile: flags.Profile = None,
    transport: flags.Transport = "auto",
    gpus_per_node: Annotated[
        int | None, Option(min=1, help="In use.", show_default="all for peer, else up to 8")
    ] = None,
    ranks_per_gpu: Annotated[
        int | None,
        Option(min=1, help="Over 1 if they share.", show_default="1, or what peer's host needs"),
    ] = None,
    compute_units: Annotated[
        int | None, Option(min=1, help="CUs or SMs of a GPU.", show_default="by --gpu")
    ] = None,
    arch: Annotated[
        str | None, Option(help="Such as gfx942 or sm_90.", show_default="by --gpu")
    ] = None,
    wire: flags.Wire = "auto",
    family: flags.Family = "auto",
    ll_max_tokens: flags.LlMaxTokens = None,
    experts: flags.Experts = "auto",
    tokens: Annotated[
        int | None, Option(min=1, help="Of the step to report.", show_default="the capacity")
    ] = None,
    dtype: flags.AnyDtype = "auto",
    weight_format: Annotated[
        str | None,
        Option("--format", help="Of the experts, such as q4_k+q8_0.", show_default="the model's"),
    ] = None,
    geometry: flags.Geometry = None,
    require_profile: RequireProfile = False,
    as_json: flags.Json = False,
) -> None:
    """Preview the transport, launch settings and tiles that a load would get. It needs no GPU."""
    shape, tokens = _in_format(find_model(model, dtype), weight_format), tokens or capacity
    options = parse_options(
        geometry, transport=transport, wire=wire, family=family, ll_max_tokens=ll_max_tokens,
        experts=experts, profile=profile, require_profile=require_profile,
    )  # fmt: skip
    check_counts((tokens,), capacity)
    check_ranks(ranks, shape, transport)
    device, notes = _read_gpu(gpu, arch, compute_units)
    topology = _read_topology(device, ranks, gpus_per_node, ranks_per_gpu, transport == "peer")
    with as_input_error():
        loaded = None if profile is None else load_profile(profile)
        kernels, planned = preview(shape, capacity, options, Site([device], topology), loaded)
        plans = planned.launches
        layer = ExpertKey(shape.num_experts, shape.intermediate, shape.weights.format)
        choices = choose(options, planned.tiers, plans, loaded, layer, kernels.no_tiles)

    index = next(i for i, tier in enumerate(planned.tiers) if tokens <= tier.last)
    choice = choices[index]
    bucket = plans[index].resolved.settings.bucket(tokens) if plans else _NO_LAUNCH
    if planned.transport == "mori":
        _check_for_mori(plans, device.compute_units)
        values = [n for phase in (bucket.dispatch, bucket.combine) for n in astuple(phase)]
        if None in (*values, bucket.num_qp):
            notes.append("what is not set is left to MORI's own table or default, at load")
        if transport == "auto":
            notes.append("auto takes mori only if each host has MORI and an RDMA device")
    if not as_json:
        print(
            f"transport={planned.transport} ({planned.reason}) wire={planned.wire} "
            f"experts={kernels.owner} ({kernels.reason})"
        )
        _print_tiers(planned, choices, notes)
        return
    print_document(
        {
            "transport": planned.transport,
            "transport_reason": planned.reason,
            "wire": planned.wire,
            "experts": kernels.owner,
            "experts_reason": kernels.reason,
            "source": plans[index].resolved.source_for(tokens) if plans else choice.source,
            "reason": "; ".join([choice.reason, *notes]),
            "num_qp": bucket.num_qp,
            "dispatch": bucket.dispatch,
            "combine": bucket.combine,
            "tiles": next(
                (s.tiles for s in choice.tiles if s.min_tokens <= tokens <= s.max_tokens), None
            ),
            "tokens": tokens,
            "family": choice.key.family,
            "outcome": choice.outcome,
            "differing": choice.differing,
            "capacities": choice.capacities,
            "families": [
                asdict(choices[i])
                | {"min_tokens": tier.first, "max_tokens": tier.last}
                | {"buckets": plans[i].resolved.settings.buckets if plans else ()}
                for i, tier in enumerate(planned.tiers)
            ],
        }
    )


def _in_format(model: Model, weight_format: str | None) -> Model:
    if weight_format is None:
        return model
    weight_format = IN_PROFILES.get(weight_format.lower(), weight_format.lower())
    if not set(weight_format.split("+")) <= set(FORMATS):
        raise InputError(f"--format {weight_format} is unknown. Use {', '.join(FORMATS)}.")
    return model.with_format(weight_format)


def _read_gpu(name: str, arch: str | None, units: int | None) -> tuple[Gpu, list[str]]:
    """As a load would describe it, and what had to be assumed for that."""
    if arch is not None and not _ARCH.fullmatch(arch):
        raise InputError(f"--arch {arch!r} is no architecture. Examples: gfx942, sm_90.")
    card, notes, shown = known_card(name), [], printable(name)
    if counted := re.search(r"\b([1-9]\d{0,3}) CUs$", name):
        units = units or int(counted[1])
    if units is None and is_nameless(name):
        raise InputError(
            f"--gpu {name!r} names no GPU. Name the card, as in --gpu MI308X, or give "
            "--compute-units and --arch."
        )
    if units is None and card is None:
        notes.append(f"assumed {ASSUMED_COMPUTE_UNITS} compute units for {shown} (--compute-units)")
    units = units or (card.compute_units if card else ASSUMED_COMPUTE_UNITS)

    named = _ARCH.search(name)
    arch = arch or (named[0] if named else card.arch if card else None)
    if arch is None:
        alike = [c.arch for c in INSTINCT if c.compute_units == units and is_nameless(name)]
        on_rocm = re.match(r"amd|radeon|instinct|mi\d", name.strip(), re.IGNORECASE)
        arch = alike[0] if alike else "gfx" if on_rocm else "unknown"
        notes.append(f"assumed {arch if alike else 'no known architecture'} (--arch)")
    return Gpu(name, arch, units), notes


def _read_topology(
    gpu: Gpu, ranks: int, gpus_per_node: int | None, ranks_per_gpu: int | None, one_host: bool
) -> Topology | None:
    if ranks_per_gpu and ranks_per_gpu > ranks:
        raise InputError(f"--ranks-per-gpu {ranks_per_gpu} is over --ranks {ranks}. Lower it.")
    gpus = -(-ranks // (ranks_per_gpu or 1))
    gpus_per_node = min(gpus, gpus_per_node or (gpus if one_host else USUAL_GPUS_PER_NODE))
    shares = one_host and ranks_per_gpu is None  # as far as the host's GPUs are too few
    per_host = ranks if shares else gpus_per_node * (ranks_per_gpu or 1)
    return topology_of(gpu, ranks, per_host, gpus_per_node)


def _check_for_mori(plans: tuple[Plan, ...], compute_units: int) -> None:
    """What is left to MORI is checked only at load."""
    for plan in plans:
        for bucket in plan.resolved.settings.buckets:
            for launch in (bucket.dispatch, bucket.combine):
                rdma_blocks = launch.rdma_blocks or 1
                given = (launch.blocks or rdma_blocks + 1, rdma_blocks, launch.warps or 1)
                if problem := why_mori_cannot(given, compute_units):
                    raise InputError(
                        f"a load would refuse {show_launch(launch)} for family {plan.family} "
                        f"(source: {plan.resolved.source}): {problem}. Change that."
                    )


def _print_tiers(planned: LoadPlan, choices: tuple[ProfileUse, ...], notes: list[str]) -> None:
    plans = planned.launches
    for index, (choice, tier) in enumerate(zip(choices, planned.tiers, strict=True)):
        print(choice)
        spans = plans[index].resolved.settings.spans(tier.first, tier.last) if plans else ()
        for low, high, bucket in spans:
            left = replace(bucket, max_tokens=None) == _NO_LAUNCH
            shown = "left to MORI" if left else f"geometry={show_bucket(bucket)}"
            print(f"  {low}-{high} tokens: {shown}")
        for span in choice.tiles:
            print(f"  {span.min_tokens}-{span.max_tokens} tokens: {show_tiles(span.tiles)}")
    for note in notes:
        print(note)

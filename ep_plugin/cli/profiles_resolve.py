"""`ep-plugin profiles resolve`: what a load would choose, by the functions that it calls."""

from typing import Annotated, Literal

from msgspec.structs import asdict, astuple, replace
from typer import Option

from ep_plugin.bench.errors import InputError
from ep_plugin.bench.experts.formats import IN_PROFILES, default_format
from ep_plugin.bench.models import Model, find_model
from ep_plugin.cli import flags
from ep_plugin.cli.arguments import check_counts, check_ranks, parse_options
from ep_plugin.cli.flags import DEFAULTS
from ep_plugin.cli.output import print_document
from ep_plugin.cli.profiles_input import RequireProfile, as_input_error
from ep_plugin.cli.profiles_show import show_tiles
from ep_plugin.options import Geometry, Options
from ep_plugin.tuning import Bucket, Key, Launch, Plan, family_capacities, resolve_plans
from ep_plugin.tuning.choice import Choice, ExpertKey, choose
from ep_plugin.tuning.files import load_profile
from ep_plugin.tuning.gpus import canonical_gpu, known_compute_units
from ep_plugin.tuning.limits import why_mori_cannot
from ep_plugin.tuning.plans import first_bounds, show_bucket, show_launch
from ep_plugin.tuning.validation import FORMATS

ASSUMED_COMPUTE_UNITS = 80
USUAL_GPUS_PER_NODE = 8

_WIRES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
_NO_LAUNCH = Bucket(Launch(), Launch())


def resolve(
    gpu: Annotated[str, Option(help="Such as MI308X, or as torch names it; or cpu.")],
    ranks: Annotated[int, Option(min=1, help="That exchange tokens, on all hosts.")],
    model: flags.Model,
    capacity: Annotated[int, Option(min=1, help="--max-num-batched-tokens, divided by TP.")],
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
    wire: flags.Wire = "auto",
    family: flags.Family = "auto",
    ll_max_tokens: flags.LlMaxTokens = DEFAULTS.ll_max_tokens,
    tokens: Annotated[
        int | None, Option(min=1, help="Of the step to report.", show_default="the capacity")
    ] = None,
    dtype: Annotated[
        Literal["bfloat16", "float16", "float32"], Option(help="Of the activations.")
    ] = "bfloat16",
    weight_format: Annotated[
        str | None,
        Option("--format", help="Of the experts, such as q4_k+q8_0.", show_default="the model's"),
    ] = None,
    geometry: flags.Geometry = None,
    require_profile: RequireProfile = False,
    as_json: flags.Json = False,
) -> None:
    """Preview the launch settings and tiles that a load would get. It needs no GPU."""
    shape, tokens = find_model(model), tokens or capacity
    options = parse_options(
        geometry,
        family=family,
        ll_max_tokens=ll_max_tokens,
        profile=profile,
        require_profile=require_profile,
    )
    check_counts((tokens,), capacity)
    check_ranks(ranks, shape, transport)
    name, gpus_per_node, ranks_per_gpu = _place(gpu, transport, ranks, gpus_per_node, ranks_per_gpu)
    _check_geometry(options, name)
    experts = _experts(shape, weight_format)
    held, payload = -(-shape.num_experts // ranks), _wire(wire, dtype, name, experts)
    keys = [
        Key(gpu, name, ranks, gpus_per_node, shape.hidden, shape.topk, held, payload, kernels, most,
            ranks_per_gpu)
        for kernels, most in family_capacities(options, capacity).items()
    ]  # fmt: skip

    notes = [f"assumed that auto takes {name}"] if transport == "auto" else []
    compute_units = compute_units or known_compute_units(gpu)
    if compute_units is None:
        compute_units = ASSUMED_COMPUTE_UNITS
        notes += [f"assumed {compute_units} compute units for {gpu} (--compute-units)"]
    with as_input_error():
        loaded = None if profile is None else load_profile(profile)
        launches = name in ("peer", "mori")
        plans = resolve_plans(options, keys, loaded, compute_units) if launches else ()
        choices = choose(options, keys, plans, loaded, experts)

    if name == "mori":
        _check_for_mori(plans, compute_units)
    index = next(i for i, key in enumerate(keys) if tokens <= key.capacity)
    choice = choices[index]
    bucket = plans[index].resolved.settings.bucket(tokens) if plans else _NO_LAUNCH
    values = [n for phase in (bucket.dispatch, bucket.combine) for n in astuple(phase)]
    if name == "mori" and None in (*values, bucket.num_qp):
        notes.append("what is not set is left to MORI's own table or default, at load")
    if not as_json:
        _print_preview(choices, plans, notes)
        return
    print_document(
        {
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
                asdict(c) | {"buckets": plans[i].resolved.settings.buckets if plans else ()}
                for i, c in enumerate(choices)
            ],
        }
    )


def _place(
    gpu: str, transport: str, ranks: int, gpus_per_node: int | None, ranks_per_gpu: int | None
) -> tuple[str, int, int]:
    """The transport, and the two counts as a load would find them."""
    if not canonical_gpu(gpu):
        raise InputError(f"--gpu {gpu!r} names no GPU. An example: --gpu MI308X")
    if ranks_per_gpu and ranks_per_gpu > ranks:
        raise InputError(f"--ranks-per-gpu {ranks_per_gpu} is over --ranks {ranks}. Lower it.")
    gpus = -(-ranks // (ranks_per_gpu or 1))
    gpus_per_node = min(
        gpus, gpus_per_node or (gpus if transport == "peer" else USUAL_GPUS_PER_NODE)
    )
    if transport == "peer":
        if ranks_per_gpu and gpus_per_node < gpus:
            raise InputError(
                f"peer is for one host, and {gpus_per_node} GPU(s) with {ranks_per_gpu} rank(s) "
                f"each do not hold {ranks}. Leave --ranks-per-gpu out."
            )
        ranks_per_gpu = ranks_per_gpu or -(-ranks // gpus_per_node)
    elif transport == "auto":
        card = canonical_gpu(gpu)
        if ranks == 1:
            transport = "local"
        elif card != "cpu" and gpus_per_node == gpus:
            transport = "peer"
        else:
            transport = "mori" if card.startswith("mi3") else "collective"
    return transport, gpus_per_node, ranks_per_gpu or 1


def _check_geometry(options: Options, transport: str) -> None:
    given = options.geometry or Geometry()
    if given != Geometry() and transport not in ("peer", "mori"):
        raise InputError(f"--geometry is for peer and mori, not for {transport}. Leave it out.")
    if transport == "peer" and given.needs_rdma:
        raise InputError("num_qp and rdma_blocks are for mori, not for peer. Leave them out.")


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


def _experts(model: Model, weight_format: str | None) -> ExpertKey:
    weight_format = (weight_format or default_format(model)).lower()
    weight_format = IN_PROFILES.get(weight_format, weight_format)
    if not set(weight_format.split("+")) <= set(FORMATS):
        raise InputError(f"--format {weight_format} is unknown. Use {', '.join(FORMATS)}.")
    return ExpertKey(model.num_experts, model.intermediate, weight_format)


def _wire(wanted: str, dtype: str, transport: str, experts: ExpertKey) -> str:
    if transport == "local":
        return _WIRES[dtype]
    if wanted == "bf16" and dtype != "bfloat16":
        raise InputError(f"--wire bf16 would round {dtype} activations. Use --wire auto.")
    fp8 = wanted == "fp8" or (wanted == "auto" and experts.format == "fp8_block")
    return "fp8" if fp8 else _WIRES[dtype]


def _print_preview(choices: tuple[Choice, ...], plans: tuple[Plan, ...], notes: list[str]) -> None:
    firsts = first_bounds([choice.key for choice in choices])
    for index, (choice, first) in enumerate(zip(choices, firsts, strict=True)):
        print(choice)
        spans = plans[index].resolved.settings.spans(first, choice.key.capacity) if plans else ()
        for low, high, bucket in spans:
            left = replace(bucket, max_tokens=None) == _NO_LAUNCH
            shown = "left to MORI" if left else f"geometry={show_bucket(bucket)}"
            print(f"  {low}-{high} tokens: {shown}")
        for span in choice.tiles:
            print(f"  {span.min_tokens}-{span.max_tokens} tokens: {show_tiles(span.tiles)}")
    for note in notes:
        print(note)

"""`ep-plugin profiles resolve`: what a load would choose, by the function that it calls."""

from typing import Annotated

from msgspec.structs import asdict, replace
from typer import Option

from ep_plugin.cli import flags
from ep_plugin.cli.arguments import check_counts, check_ranks, parse_options
from ep_plugin.cli.output import print_document
from ep_plugin.cli.profiles_show import show_tiles
from ep_plugin.errors import InputError
from ep_plugin.runtime.planning import LoadPlan
from ep_plugin.runtime.profiles.files import load_profile
from ep_plugin.tools.preview import preview, read_gpu, read_topology, resolve_step
from ep_plugin.tools.workloads.formats import in_format
from ep_plugin.tools.workloads.models import find_model
from ep_plugin.tools.workloads.sharding import Sharding, read_sharding
from ep_plugin.transports.facts import Site
from ep_plugin.transports.registry import find_transport
from ep_plugin.tuning import Bucket
from ep_plugin.tuning.plans import show_bucket
from ep_plugin.tuning.profile_use import ProfileUse


def resolve(
    gpu: Annotated[str, Option(help="Such as MI308X, or as `ep-plugin doctor` names it; or cpu.")],
    model: flags.Model,
    capacity: Annotated[
        int, Option(min=1, max=2**31 - 1, help="--max-num-batched-tokens, divided by TP with DP.")
    ],
    ranks: Annotated[int | None, Option(min=1, help="That exchange tokens, on all hosts.")] = None,
    tp: flags.Tp = None,
    ep: flags.Ep = False,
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
    require_profile: flags.RequireProfile = False,
    as_json: flags.Json = False,
) -> None:
    """Preview the transport, launch settings and tiles that a load would get. It asks no GPU.

    Where it says `default`, MORI's own table may still apply."""
    shape, tokens = in_format(find_model(model, dtype), weight_format), tokens or capacity
    if ranks is None and tp is None:
        raise InputError("give --ranks for a server with DP and EP, or --tp for one without DP.")
    sharding = read_sharding(tp, ep, ranks) or Sharding()
    shape, ranks = sharding.of(shape), ranks or 1
    options = parse_options(
        geometry, transport=transport, wire=wire, family=family, ll_max_tokens=ll_max_tokens,
        experts=experts, profile=profile, require_profile=require_profile,
    )  # fmt: skip
    check_counts((tokens,), capacity)
    check_ranks(ranks, shape, transport)
    device, assumed = read_gpu(gpu, arch, compute_units)
    site = Site([device], read_topology(device, ranks, gpus_per_node, ranks_per_gpu, transport))
    selected = None if profile is None else load_profile(profile)
    found = preview(shape, capacity, options, site, selected, sharding.shares)
    kernels, planned, uses = found.parts.kernels, found.plan, found.uses
    bucket, notes = resolve_step(found, tokens, options, device)

    index = next(i for i, tier in enumerate(planned.tiers) if tokens <= tier.last)
    plans, choice, notes = planned.launches, uses[index], assumed + notes
    if not as_json:
        print(found)
        _print_tiers(planned, uses, notes)
        return
    print_document(
        {
            "transport": planned.transport,
            "transport_reason": planned.reason,
            "wire": planned.wire,
            "experts": kernels.chosen,
            "experts_reason": kernels.reason,
            "path": found.path,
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
                asdict(uses[i])
                | {"min_tokens": tier.first, "max_tokens": tier.last}
                | {"buckets": plans[i].resolved.settings.buckets if plans else ()}
                for i, tier in enumerate(planned.tiers)
            ],
        }
    )


def _print_tiers(planned: LoadPlan, choices: tuple[ProfileUse, ...], notes: list[str]) -> None:
    plans = planned.launches
    rules = find_transport(planned.transport).launches if plans else None
    for index, (choice, tier) in enumerate(zip(choices, planned.tiers, strict=True)):
        print(choice)
        spans = plans[index].resolved.settings.spans(tier.first, tier.last) if plans else ()
        for low, high, bucket in spans:
            shown = f"geometry={show_bucket(bucket)}"
            if rules and replace(bucket, max_tokens=None) == Bucket():
                shown = f"left to {rules.library}"
            print(f"  {low}-{high} tokens: {shown}")
        for span in choice.tiles:
            print(f"  {span.min_tokens}-{span.max_tokens} tokens: {show_tiles(span.tiles)}")
    for note in notes:
        print(note)

"""`ep-plugin tune`: its options, and their defaults."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from ep_plugin.cli import flags
from ep_plugin.cli.arguments import parse_options, parse_tokens
from ep_plugin.cli.flags import DEFAULTS
from ep_plugin.cli.timed import set_up
from ep_plugin.cli.verdicts import measure_and_report
from ep_plugin.runtime.profiles.validation import MAX_NAME, is_name
from ep_plugin.tools.bench.experts.formats import IN_PROFILES, read_format
from ep_plugin.tools.errors import InputError
from ep_plugin.tools.tuner.grid import parse_grid
from ep_plugin.tools.workloads.models import find_model

SERVING_CAPACITY = 8192


def tune(
    model: flags.Model = "v2-lite",
    out: Annotated[
        Path, Option(help="The folder for the profile and its evidence. A run resumes from it.")
    ] = Path("tuned"),
    name: Annotated[
        str | None, Option(help="Of the profile, in logs and metrics.", show_default="the folder's")
    ] = None,
    capacity: Annotated[
        int | None,
        Option(
            min=1,
            help="The server's --max-num-batched-tokens, divided by its TP size.",
            show_default=f"the most --tokens, or {SERVING_CAPACITY}",
        ),
    ] = None,
    tokens: Annotated[
        str | None,
        Option(
            help="Live token counts. Each stands for those down to a quarter of it, at most.",
            show_default="powers of 4, and each family's capacity",
        ),
    ] = None,
    ranks: flags.Ranks = None,
    transport: flags.Transport = "auto",
    wire: flags.Wire = "auto",
    family: flags.Family = "auto",
    dtype: flags.Dtype = "auto",
    device: flags.Device = "auto",
    search: Annotated[
        Literal["geometry", "qp"] | None,
        Option(help="Geometry jointly with the QP count, or that alone.", show_default="geometry"),
    ] = None,
    grid: Annotated[
        str | None, Option(help='Try just these: {"dispatch": {"blocks": [16, 32], "warps": 8}}.')
    ] = None,
    only: Annotated[
        Literal["transport", "experts"] | None,
        Option(help="Tune one part.", show_default="both; the transport with --grid or --search"),
    ] = None,
    format: Annotated[
        str | None,
        Option(help="Of the experts' weights, as in `bench experts`.", show_default="the model's"),
    ] = None,
    experts: flags.Experts = "auto",
    geometry: flags.ReferenceGeometry = None,
    routing: flags.Routing = "uniform",
    seed: flags.Seed = 0,
    mode: flags.Mode = "auto",
    warmup: flags.Warmup = 20,
    rounds: flags.Rounds = 30,
    ll_max_tokens: flags.LlMaxTokens = None,
    timeout: flags.Timeout = DEFAULTS.timeout_s,
    startup_timeout: flags.StartupTimeout = flags.STARTUP_TIMEOUT_S,
    allow_untested: flags.AllowUntested = False,
    as_json: flags.Json = False,
) -> None:
    """Search for faster settings, and write those that pass the gates to a profile."""
    counts = parse_tokens(tokens) if tokens is not None else None
    candidates = parse_grid(grid, "--grid") if grid is not None else None
    if candidates and search:
        raise InputError("--grid and --search both choose the candidates. Give one of them.")
    if only == "experts" and (candidates or search):
        raise InputError("--grid and --search are for the transport. Leave out --only experts.")
    if candidates or search:
        only = "transport"
    name = out.resolve().name if name is None else name
    if not is_name(name):
        raise InputError(f"{name!r} cannot name a profile. Give --name 1 to {MAX_NAME} characters.")
    shape = find_model(model, dtype)
    if format is not None:  # which also decides what `--wire auto` is
        format = read_format(format, shape)
        shape = shape.with_format(IN_PROFILES.get(format, format))
    options = parse_options(
        geometry, transport=transport, wire=wire, family=family, ll_max_tokens=ll_max_tokens,
        experts=experts, timeout_s=timeout, startup_timeout_s=startup_timeout,
        allow_untested=allow_untested,
    )  # fmt: skip
    setup, num_gpus = set_up(
        options, model=shape, ranks=ranks, device=device, counts=counts or (),
        capacity=capacity or max(counts or [SERVING_CAPACITY]), routing=routing, seed=seed,
        mode=mode, warmup=warmup, rounds=rounds,
    )  # fmt: skip
    from ep_plugin.tools.tuner.request import Request

    request = Request(
        setup,
        counts,
        "grid" if candidates else search or "geometry",
        candidates,
        parts=(only,) if only else ("transport", "experts"),
        expert_format=format,
    )
    measure_and_report(request, out, name, num_gpus, options, as_json)

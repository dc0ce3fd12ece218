"""`ep-plugin compare`: its options, and their defaults."""

from pathlib import Path
from typing import Annotated

from typer import Option

from ep_plugin.cli import flags
from ep_plugin.cli.arguments import parse_options, parse_tokens
from ep_plugin.cli.flags import DEFAULTS
from ep_plugin.cli.timed import set_up
from ep_plugin.cli.verdicts import measure_and_report
from ep_plugin.tools.errors import InputError
from ep_plugin.tools.tuner.grid import parse_grid
from ep_plugin.tools.workloads.models import find_model


def compare(
    candidate: Annotated[
        str | None,
        Option(help='What differs from the reference: {"combine": {"warps": 8}}. {} is itself.'),
    ] = None,
    profile: Annotated[
        str | None, Option(help="Take the candidate from this profile: a name, or a path.")
    ] = None,
    model: flags.Model = "v2-lite",
    tokens: Annotated[str, Option(help="Tokens per rank, a verdict for each count.")] = "64",
    capacity: flags.Capacity = None,
    out: Annotated[
        Path | None, Option(help="A folder for the evidence. A run resumes from it.")
    ] = None,
    ranks: flags.Ranks = None,
    transport: flags.Transport = "auto",
    wire: flags.Wire = "auto",
    family: flags.Family = "auto",
    dtype: flags.Dtype = "auto",
    device: flags.Device = "auto",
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
    """Put one candidate through the gates, against what a load would run."""
    if (candidate is None) == (profile is None):
        raise InputError(
            "give either --candidate or --profile. --candidate '{}' compares the reference with "
            "itself, which shows the noise."
        )
    counts = parse_tokens(tokens)
    grid = parse_grid(candidate, "--candidate") if candidate is not None else None
    if grid and grid.size > 1:
        raise InputError("--candidate has a list. Give single values, or use `tune --grid`.")
    options = parse_options(
        geometry, transport=transport, wire=wire, family=family, ll_max_tokens=ll_max_tokens,
        experts=experts, timeout_s=timeout, startup_timeout_s=startup_timeout,
        allow_untested=allow_untested,
    )  # fmt: skip
    setup, num_gpus = set_up(
        options, model=find_model(model, dtype), ranks=ranks, device=device, counts=counts,
        capacity=capacity or max(counts), routing=routing, seed=seed, mode=mode, warmup=warmup,
        rounds=rounds,
    )  # fmt: skip
    from ep_plugin.tools.tuner.request import Request

    request = Request(setup, counts, "given", grid, profile)
    measure_and_report(request, out, None, num_gpus, options, as_json)

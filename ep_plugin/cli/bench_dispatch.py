"""`ep-plugin bench dispatch`: its options, their defaults, and its report."""

from functools import partial
from typing import TYPE_CHECKING, Annotated

from typer import Option

from ep_plugin.cli import flags
from ep_plugin.cli.arguments import parse_options, parse_tokens
from ep_plugin.cli.flags import DEFAULTS
from ep_plugin.cli.output import print_document, showing_progress
from ep_plugin.cli.timed import set_up
from ep_plugin.tools.bench.stats import NOISY
from ep_plugin.tools.ranks.torchrun import is_first
from ep_plugin.tools.workloads.models import find_model

if TYPE_CHECKING:
    from ep_plugin.tools.bench.dispatch import Report


def dispatch(
    model: flags.Model = "v2-lite",
    tokens: Annotated[str, Option(help="Tokens per rank, a point for each count.")] = "4,64",
    ranks: flags.Ranks = None,
    transport: flags.Transport = "auto",
    wire: flags.Wire = "auto",
    family: flags.Family = "auto",
    dtype: flags.Dtype = "auto",
    device: flags.Device = "auto",
    capacity: flags.Capacity = None,
    routing: flags.Routing = "uniform",
    seed: flags.Seed = 0,
    mode: flags.Mode = "auto",
    warmup: flags.Warmup = 20,
    rounds: flags.Rounds = 30,
    profile: flags.Profile = None,
    geometry: flags.Geometry = None,
    ll_max_tokens: flags.LlMaxTokens = None,
    timeout: flags.Timeout = DEFAULTS.timeout_s,
    startup_timeout: flags.StartupTimeout = flags.STARTUP_TIMEOUT_S,
    allow_untested: flags.AllowUntested = False,
    as_json: flags.Json = False,
) -> None:
    """Check and then time dispatch and combine, with no experts between them."""
    counts = parse_tokens(tokens)
    options = parse_options(
        geometry, transport=transport, wire=wire, family=family, ll_max_tokens=ll_max_tokens,
        profile=profile, timeout_s=timeout, startup_timeout_s=startup_timeout,
        allow_untested=allow_untested,
    )  # fmt: skip
    setup, num_gpus = set_up(
        options, model=find_model(model, dtype), ranks=ranks, device=device, counts=counts,
        capacity=capacity or max(counts), routing=routing, seed=seed, mode=mode, warmup=warmup,
        rounds=rounds,
    )  # fmt: skip
    from ep_plugin.tools.bench.dispatch import time_dispatch
    from ep_plugin.tools.ranks.launcher import launch

    with showing_progress() as show:
        job = partial(time_dispatch, setup, counts)
        report = launch(job, setup.processes, num_gpus, options, show)
    if as_json:
        print_document(report)
    elif is_first():
        _print_report(report)


def _print_report(report: "Report") -> None:
    where = report.provenance
    print(
        f"{report.transport} with {report.wire}, {report.model.name} on {report.ranks} rank(s) "
        f"({where.gpu}{', shared' if report.shared_gpus else ''}), {where.mode}, {where.routing} "
        f"routing; the mean of {report.rounds} rounds"
    )
    for row in report.rows:
        parts = [f"pair {row.pair}", f"dispatch {row.dispatch}"]
        parts += [f"convert {row.convert}"] if row.convert else []
        parts += [f"combine {row.combine}", f"{row.pair.gb_per_s:.3g} GB/s"]
        parts += [f"slowest p95 {row.pair.rank_max_p95_us:.1f} us", f"received {row.received}"]
        parts += [f"NOISY: the mean is over {NOISY:g} x the min"] * row.noisy
        family = f" ({row.family})" if row.family else ""
        print(f"{row.tokens:>6} tokens{family}: {', '.join(parts)}", flush=True)

"""`ep-plugin bench metrics`: its options, their defaults, and its report."""

from functools import partial
from typing import TYPE_CHECKING, Annotated

from typer import Option

from ep_plugin.cli import flags
from ep_plugin.cli.arguments import parse_options, parse_tokens
from ep_plugin.cli.flags import DEFAULTS
from ep_plugin.cli.output import print_document, showing_progress
from ep_plugin.cli.timed import set_up
from ep_plugin.tools.bench.experts.formats import IN_PROFILES, default_format, read_format
from ep_plugin.tools.ranks.torchrun import is_first
from ep_plugin.tools.workloads.models import find_model

if TYPE_CHECKING:
    from ep_plugin.tools.bench.metrics.cost import Report


def metrics(
    model: flags.Model = "v2-lite",
    tokens: Annotated[str, Option(help="Tokens per rank, a point for each count.")] = "1,64",
    ranks: flags.Ranks = None,
    transport: flags.Transport = "auto",
    format: Annotated[
        str | None, Option(help="Of the experts' weights.", show_default="the model's")
    ] = None,
    stamped: Annotated[
        bool, Option("--stamped", help="Measure the experts as kernels that are not ours.")
    ] = False,
    soak: Annotated[
        int, Option(min=0, help="Also run so many steps at the first count, and watch memory.")
    ] = 0,
    device: flags.Device = "auto",
    seed: flags.Seed = 0,
    warmup: flags.Warmup = 10,
    rounds: flags.Rounds = 100,
    timeout: flags.Timeout = DEFAULTS.timeout_s,
    startup_timeout: flags.StartupTimeout = flags.STARTUP_TIMEOUT_S,
    allow_untested: flags.AllowUntested = False,
    as_json: flags.Json = False,
) -> None:
    """Time whole layers with metrics on and off, and a scrape of eight ranks."""
    counts, shape = parse_tokens(tokens), find_model(model, "bfloat16")
    format = read_format(format or default_format(shape), shape)
    shape = shape.with_format(IN_PROFILES.get(format, format))
    options = parse_options(
        None, transport=transport, experts="plugin", timeout_s=timeout,
        startup_timeout_s=startup_timeout, allow_untested=allow_untested,
    )  # fmt: skip
    setup, num_gpus = set_up(
        options, model=shape, ranks=ranks, device=device, counts=counts, capacity=max(counts),
        routing="uniform", seed=seed, mode="auto", warmup=warmup, rounds=rounds,
    )  # fmt: skip
    from ep_plugin.tools.bench.metrics.cost import Request, time_metrics
    from ep_plugin.tools.ranks.launcher import launch

    with showing_progress() as show:
        job = partial(time_metrics, setup, Request(counts, format, stamped, soak))
        report = launch(job, setup.processes, num_gpus, options, show)
    if as_json:
        print_document(report)
    elif is_first():
        _print_report(report)


def _print_report(report: "Report") -> None:
    where, scrape = report.provenance, report.scrape
    print(
        f"{report.transport}, {report.model.name} in {report.format} on {report.ranks} rank(s) "
        f"({where.gpu}{', shared' if report.shared_gpus else ''}), {where.mode}"
        f"{', stamped experts' if report.stamped else ''}; {report.rounds} pairs of runs"
    )
    for row in report.rows:
        low, high = row.cost_quartiles_us
        print(
            f"{row.tokens:>6} tokens: a layer takes {row.off_us:.1f} us, and metrics add "
            f"{row.cost_us:.2f} ({low:.2f} to {high:.2f}); they report a mean of "
            f"{row.reported_mean_us:.1f} us, and an outside timer {row.outside_mean_us:.1f}"
        )
    print(
        f"A scrape of {scrape.ranks} ranks ({scrape.series} series) takes {scrape.scrape_ms:g} ms, "
        f"and a rank's refresh {scrape.refresh_ms:g} ms."
    )
    if soak := report.soak:
        print(
            f"Of {soak.steps} steps {soak.counted} were counted. Memory grew by "
            f"{soak.host_growth_bytes} bytes on the host and {soak.device_growth_bytes} on the GPU."
        )

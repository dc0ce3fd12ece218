"""`ep-plugin bench dispatch`, `bench metrics` and `bench overlap`, which start ranks."""

from functools import partial
from typing import TYPE_CHECKING, Annotated

from typer import Option

from ep_plugin.cli import flags
from ep_plugin.cli.arguments import parse_tokens
from ep_plugin.cli.output import print_report, showing_progress
from ep_plugin.cli.shared_flags import RankFlags, TimingFlags, with_shared_flags
from ep_plugin.options import OVERLAP_MIN_TOKENS
from ep_plugin.tools.bench.stats import NOISY
from ep_plugin.tools.workloads.formats import default_format, in_format, read_format
from ep_plugin.tools.workloads.models import find_model

if TYPE_CHECKING:
    from ep_plugin.tools.bench.dispatch import DispatchReport
    from ep_plugin.tools.bench.metrics.cost import MetricsReport
    from ep_plugin.tools.bench.overlap import OverlapReport

Tokens = Annotated[str, Option(help="Tokens per rank, a point for each count.")]
Format = Annotated[str | None, Option(help="Of the experts' weights.", show_default="the model's")]


@with_shared_flags
def dispatch(
    shared: TimingFlags,
    tokens: Tokens = "4,64",
    capacity: flags.Capacity = None,
    profile: flags.Profile = None,
    geometry: flags.Geometry = None,
) -> None:
    """Check and then time dispatch and combine, with no experts between them."""
    counts, options = parse_tokens(tokens), shared.options(geometry, profile=profile)
    model = find_model(shared.model, shared.dtype)
    setup = shared.set_up(options, model, counts, capacity or max(counts))
    from ep_plugin.tools.bench.dispatch import time_dispatch

    with showing_progress() as show:
        report = setup.launch(partial(time_dispatch, setup, counts), show)
    print_report(report, shared.as_json, _print_dispatch)


def _print_dispatch(report: "DispatchReport") -> None:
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
        print(f"{row.tokens:>6} tokens{family}: {', '.join(parts)}")


@with_shared_flags
def metrics(
    shared: RankFlags,
    tokens: Tokens = "1,64",
    format: Format = None,
    stamped: Annotated[
        bool, Option("--stamped", help="Measure the experts as kernels that are not ours.")
    ] = False,
    soak: Annotated[
        int, Option(min=0, help="Also run so many steps at the first count, and watch memory.")
    ] = 0,
    warmup: flags.Warmup = 10,
    rounds: flags.Rounds = 100,
) -> None:
    """Time whole layers with metrics on and off, and a scrape of eight ranks."""
    counts, shape = parse_tokens(tokens), find_model(shared.model, "bfloat16")
    format = read_format(format or default_format(shape), shape)
    shape = in_format(shape, format)
    timing = TimingFlags(**vars(shared), warmup=warmup, rounds=rounds)
    setup = timing.set_up(timing.options(None, experts="plugin"), shape, counts, max(counts))
    from ep_plugin.tools.bench.metrics.cost import MetricsRequest, time_metrics

    request = MetricsRequest(counts, format, stamped, soak)
    with showing_progress() as show:
        report = setup.launch(partial(time_metrics, setup, request), show)
    print_report(report, shared.as_json, _print_metrics)


def _print_metrics(report: "MetricsReport") -> None:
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


@with_shared_flags
def overlap(
    shared: RankFlags,
    tokens: Tokens = "4,64,512,4096",
    format: Format = None,
    routing: flags.Routing = "uniform",
    warmup: flags.Warmup = 1,
    rounds: flags.Rounds = 7,
) -> None:
    """Check and then time dispatch, experts and combine, with and without overlap."""
    counts, shape = parse_tokens(tokens), find_model(shared.model, "bfloat16")
    format = read_format(format or default_format(shape), shape)
    timing = TimingFlags(**vars(shared), routing=routing, warmup=warmup, rounds=rounds)
    options = timing.options(None, experts="plugin", overlap=True)
    setup = timing.set_up(options, in_format(shape, format), counts, max(counts))
    from ep_plugin.tools.bench.overlap import time_overlap

    with showing_progress() as show:
        report = setup.launch(partial(time_overlap, setup, counts, format), show)
    print_report(report, shared.as_json, _print_overlap)


def _print_overlap(report: "OverlapReport") -> None:
    where = report.provenance
    print(
        f"{report.model.name} in {report.format} on {report.ranks} ranks ({where.gpu}"
        f"{', shared' if report.shared_gpus else ''}), {where.routing} routing; the median of "
        f"{report.rounds} runs. A server overlaps from {OVERLAP_MIN_TOKENS} tokens, if asked to."
    )
    for row in report.rows:
        print(
            f"{row.tokens:>6} tokens: {row.off.us:.1f} us without overlap and {row.on.us:.1f} "
            f"with it ({row.off.us / row.on.us:.3f}x); {row.off.returned_bytes / 1e6:.3g} and "
            f"{row.on.returned_bytes / 1e6:.3g} MB come back to a rank"
        )

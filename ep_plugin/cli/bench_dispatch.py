"""`ep-plugin bench dispatch`: its options, their defaults, and its report."""

from functools import partial
from typing import TYPE_CHECKING, Annotated

from typer import Option

from ep_plugin.cli import flags
from ep_plugin.cli.arguments import parse_tokens
from ep_plugin.cli.output import print_report, showing_progress
from ep_plugin.cli.shared_flags import TimingFlags, with_shared_flags
from ep_plugin.tools.bench.stats import NOISY
from ep_plugin.tools.workloads.models import find_model

if TYPE_CHECKING:
    from ep_plugin.tools.bench.dispatch import DispatchReport


@with_shared_flags
def dispatch(
    shared: TimingFlags,
    tokens: Annotated[str, Option(help="Tokens per rank, a point for each count.")] = "4,64",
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
    print_report(report, shared.as_json, _print_report)


def _print_report(report: "DispatchReport") -> None:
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

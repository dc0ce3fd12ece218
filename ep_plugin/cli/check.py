"""`ep-plugin check`: its options, their defaults, and its report."""

from typing import Annotated, Literal

from typer import Option

from ep_plugin.cli import flags
from ep_plugin.cli.arguments import check_counts, need_torch, parse_tokens
from ep_plugin.cli.output import print_report, print_table, showing_progress
from ep_plugin.cli.shared_flags import TransportFlags, with_shared_flags
from ep_plugin.tools.check.report import CheckReport, CheckRequest
from ep_plugin.tools.workloads.models import find_model


@with_shared_flags
def check(
    shared: TransportFlags,
    tokens: Annotated[
        str | None,
        Option(help="Tokens per rank, such as 1,64,513.", show_default="small, and both families"),
    ] = None,
    capacity: flags.Capacity = None,
    rounds: Annotated[int, Option(min=1, help="Repeats, each with new data and routes.")] = 1,
    placement: Annotated[
        Literal["linear", "round-robin"], Option(help="Of the experts on the ranks.")
    ] = "linear",
    profile: flags.Profile = None,
    geometry: flags.Geometry = None,
) -> None:
    """Check that a transport delivers every token bit for bit, and returns it to its sender."""
    model = find_model(shared.model, shared.dtype)
    options = shared.options(geometry, profile=profile)
    counts, num_ranks = () if tokens is None else parse_tokens(tokens), shared.num_ranks(model)
    check_counts(counts, capacity)
    need_torch()
    from ep_plugin.tools.check.strict import launch_check

    request = CheckRequest(model, counts, capacity or 0, rounds, shared.seed, placement)
    with showing_progress() as show:
        report = launch_check(request, num_ranks, shared.device, options, show)
    print_report(report, shared.as_json, _print_report, report.error)


def _print_report(report: CheckReport) -> None:
    titles = ("tokens", "family", "steps passed", "sent", "delivered", "error / bound")
    rows = [
        (r.tokens, r.family or "-", r.steps, r.sent, r.delivered, f"{r.worst_error:.2f}")
        for r in report.rows
    ]
    print_table(titles, rows, right=titles)
    hosts = f" of {report.hosts} hosts" if report.hosts > 1 else ""
    print(
        f"{'ok' if report.ok else 'FAILED'}: {report.transport} with {report.wire}, "
        f"{report.model.name} on {report.ranks} rank(s){hosts} "
        f"({report.device}{', shared' if report.shared_gpus else ''}), {report.seconds:g} s"
    )

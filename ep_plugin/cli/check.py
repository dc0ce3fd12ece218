"""`ep-plugin check`: its options, their defaults, and its report."""

from functools import partial
from typing import Annotated, Literal

import typer
from rich.console import Console
from rich.table import Table
from typer import Option

from ep_plugin.cli import flags
from ep_plugin.cli.arguments import (
    check_counts,
    check_ranks,
    default_ranks,
    given_ranks,
    need_torch,
    parse_options,
    parse_tokens,
)
from ep_plugin.cli.flags import DEFAULTS
from ep_plugin.cli.output import print_document, print_error, showing_progress
from ep_plugin.options import LL_MAX_TOKENS, Options
from ep_plugin.tools.check.report import Report, Request
from ep_plugin.tools.ranks.torchrun import is_first
from ep_plugin.tools.workloads.models import find_model


def check(
    model: flags.Model = "v2-lite",
    ranks: flags.Ranks = None,
    transport: flags.Transport = "auto",
    wire: flags.Wire = "auto",
    family: flags.Family = "auto",
    dtype: flags.Dtype = "auto",
    device: flags.Device = "auto",
    tokens: Annotated[
        str | None,
        Option(help="Tokens per rank, such as 1,64,513.", show_default="small, and both families"),
    ] = None,
    capacity: flags.Capacity = None,
    rounds: Annotated[int, Option(min=1, help="Repeats, each with new data and routes.")] = 1,
    seed: flags.Seed = 0,
    placement: Annotated[
        Literal["linear", "round-robin"], Option(help="Of the experts on the ranks.")
    ] = "linear",
    ll_max_tokens: flags.LlMaxTokens = None,
    profile: flags.Profile = None,
    geometry: flags.Geometry = None,
    timeout: flags.Timeout = DEFAULTS.timeout_s,
    startup_timeout: flags.StartupTimeout = flags.STARTUP_TIMEOUT_S,
    allow_untested: flags.AllowUntested = False,
    as_json: flags.Json = False,
) -> None:
    """Check that a transport delivers every token bit for bit, and returns it to its sender."""
    shape, num_ranks = find_model(model, dtype), given_ranks(ranks)
    counts = None if tokens is None else parse_tokens(tokens)
    options = parse_options(
        geometry,
        transport=transport,
        wire=wire,
        family=family,
        ll_max_tokens=ll_max_tokens,
        profile=profile,
        timeout_s=timeout,
        startup_timeout_s=startup_timeout,
        allow_untested=allow_untested,
    )
    check_counts(counts, capacity)
    check_ranks(num_ranks, shape, transport)

    need_torch()
    from ep_plugin.tools.check import strict as checker
    from ep_plugin.tools.ranks import launcher
    from ep_plugin.tools.workloads import payload

    num_gpus = launcher.count_gpus(device, options)
    num_ranks = num_ranks or default_ranks(shape, transport, num_gpus)
    counts = counts or default_tokens(options, capacity, num_gpus > 0)
    request = Request(shape, counts, capacity or max(counts), rounds, seed, placement)
    payload.check_fit(shape.hidden, request.capacity)
    with showing_progress() as show:
        job = partial(checker.check, request)
        report = launcher.launch(job, num_ranks, num_gpus, options, show)

    if as_json:
        print_document(report)
    elif is_first():
        _print_report(report)
    if report.error:
        if is_first("LOCAL_RANK"):
            print_error(report.error)
        raise typer.Exit(1)


def default_tokens(options: Options, capacity: int | None, on_gpus: bool) -> tuple[int, ...]:
    """A given capacity is filled. No transport has families on a CPU."""
    counts = {1, 7, 65}
    if on_gpus:
        switch = options.ll_max_tokens or LL_MAX_TOKENS
        counts |= {switch, switch + 1, 2048}
    if capacity:
        counts = {count for count in counts if count < capacity} | {capacity}
    return tuple(sorted(counts))


def _print_report(report: Report) -> None:
    table = Table(box=None, pad_edge=False)
    for title in ("tokens", "family", "steps passed", "sent", "delivered", "error / bound"):
        table.add_column(title, justify="right")
    for row in report.rows:
        counts = (row.tokens, row.family or "-", row.steps, row.sent, row.delivered)
        table.add_row(*map(str, counts), f"{row.worst_error:.2f}")
    Console(highlight=False).print(table)
    hosts = f" of {report.hosts} hosts" if report.hosts > 1 else ""
    print(
        f"{'ok' if report.ok else 'FAILED'}: {report.transport} with {report.wire}, "
        f"{report.model.name} on {report.ranks} rank(s){hosts} "
        f"({report.device}{', shared' if report.shared_gpus else ''}), {report.seconds:g} s",
        flush=True,
    )

"""`ep-plugin check`: its options, their defaults, and its report."""

from functools import partial
from typing import Annotated, Literal

import typer
from rich.console import Console
from rich.table import Table
from typer import Option

from ep_plugin.bench.errors import InputError
from ep_plugin.bench.models import PRESETS, find_model
from ep_plugin.bench.report import Report, Request
from ep_plugin.bench.torchrun import is_first
from ep_plugin.cli.arguments import given_ranks, need_torch, parse_options, parse_tokens
from ep_plugin.cli.output import print_document, print_error, showing_progress
from ep_plugin.options import Options

_DEFAULTS = Options()


def check(
    model: Annotated[
        str, Option(help=f"A preset ({', '.join(PRESETS)}), or a model's folder.")
    ] = "v2-lite",
    ranks: Annotated[
        int | None,
        Option(
            help="Ranks to start here.", show_default="torchrun's, or one per GPU and 2 at least"
        ),
    ] = None,
    transport: Annotated[
        Literal["auto", "local", "peer", "collective", "mori"], Option(help="As when serving.")
    ] = "auto",
    wire: Annotated[Literal["auto", "bf16", "fp8"], Option(help="Dispatch payload.")] = "auto",
    family: Annotated[Literal["auto", "ll", "ht"], Option(help="Kernel family.")] = "auto",
    device: Annotated[
        Literal["auto", "cuda", "cpu"], Option(help="cuda is also ROCm. auto takes GPUs if it can.")
    ] = "auto",
    tokens: Annotated[
        str | None,
        Option(help="Tokens per rank, such as 1,64,513.", show_default="small, and both families"),
    ] = None,
    capacity: Annotated[
        int | None,
        Option(
            min=1, help="Tokens per rank that the buffers hold.", show_default="the most tokens"
        ),
    ] = None,
    rounds: Annotated[int, Option(min=1, help="Repeats, each with new data and routes.")] = 1,
    seed: Annotated[int, Option(help="Of all data and routes.")] = 0,
    placement: Annotated[
        Literal["linear", "round-robin"], Option(help="Of the experts on the ranks.")
    ] = "linear",
    ll_max_tokens: Annotated[
        int, Option(min=1, help="Where --family auto switches.")
    ] = _DEFAULTS.ll_max_tokens,
    geometry: Annotated[
        str | None, Option(help='As when serving: {"dispatch": {"blocks": 32}}.')
    ] = None,
    timeout: Annotated[
        float, Option(help="Longest wait for a rank, in seconds.")
    ] = _DEFAULTS.timeout_s,
    startup_timeout: Annotated[
        float, Option(help="The same while the ranks connect.")
    ] = _DEFAULTS.startup_timeout_s,
    allow_untested: Annotated[
        bool, Option("--allow-untested", help="Run on a MORI version that was not checked.")
    ] = False,
    as_json: Annotated[bool, Option("--json", help="Print one JSON document.")] = False,
) -> None:
    """Check that a transport delivers every token bit for bit, and returns it to its sender."""
    shape, num_ranks = find_model(model), given_ranks(ranks)
    counts = None if tokens is None else parse_tokens(tokens)
    options = parse_options(
        geometry,
        transport=transport,
        wire=wire,
        family=family,
        ll_max_tokens=ll_max_tokens,
        timeout_s=timeout,
        startup_timeout_s=startup_timeout,
        allow_untested=allow_untested,
    )
    if counts and capacity and max(counts) > capacity:
        raise InputError(f"--tokens {max(counts)} is over --capacity {capacity}. Raise that.")
    if num_ranks and num_ranks > shape.num_experts:
        raise InputError(
            f"{num_ranks} ranks are more than the model's {shape.num_experts} experts. Use fewer."
        )
    if num_ranks and transport != "auto" and (transport == "local") != (num_ranks == 1):
        needs = "one rank" if transport == "local" else "two ranks or more"
        raise InputError(
            f"--transport {transport} needs {needs}, not {num_ranks}. Change --ranks, or use auto."
        )

    need_torch()
    from ep_plugin.bench import check as checker
    from ep_plugin.bench import launcher, payload

    num_gpus = launcher.count_gpus(device, options)
    if num_ranks is None:
        num_ranks = 1 if transport == "local" else min(max(2, num_gpus), shape.num_experts)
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
        counts |= {options.ll_max_tokens, options.ll_max_tokens + 1, 2048}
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

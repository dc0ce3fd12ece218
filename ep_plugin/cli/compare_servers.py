"""`ep-plugin compare-servers`: its options, and what it prints."""

import math
from pathlib import Path
from typing import Annotated

import msgspec
from typer import Argument, Option

from ep_plugin.cli import flags
from ep_plugin.cli.arguments import check_seconds
from ep_plugin.cli.output import print_report, print_table, showing_progress
from ep_plugin.errors import InputError
from ep_plugin.tools.compare_servers.client import Client
from ep_plugin.tools.compare_servers.comparison import ComparisonReport, compare
from ep_plugin.tools.compare_servers.scoring import read_texts
from ep_plugin.tools.compare_servers.verdict import GapLimits

DEFAULTS = GapLimits()
MAX_SECONDS = 86_400


def compare_servers(
    baseline: Annotated[str, Argument(help="The server without the flag, such as localhost:8000.")],
    candidate: Annotated[str, Argument(help="The server with the flag.")],
    text: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="UTF-8 text. Can be repeated.", show_default="a sample"),
    ] = None,
    prompt: Annotated[
        list[str] | None, Option(metavar="TEXT", help="A text itself. Can be repeated.")
    ] = None,
    api_key: Annotated[str, Option(envvar="VLLM_API_KEY", help="Of both servers.")] = "",
    candidate_api_key: Annotated[
        str | None, Option(envvar="CANDIDATE_API_KEY", help="If the candidate has another.")
    ] = None,
    no_plugin_check: Annotated[
        bool, Option("--no-plugin-check", help="Do not ask /metrics which server has the plugin.")
    ] = False,
    max_mean_gap: Annotated[
        float, Option(help="Of a token's two log-probabilities, in nats.")
    ] = DEFAULTS.max_mean_gap,
    max_p99_gap: Annotated[
        float, Option(help="The same for the 99th percentile.")
    ] = DEFAULTS.max_p99_gap,
    min_top1_percent: Annotated[
        float, Option(max=100, help="Places at which both find the same token most likely.")
    ] = DEFAULTS.min_top1_percent,
    max_perplexity_percent: Annotated[
        float, Option(help="Change in perplexity, up or down.")
    ] = DEFAULTS.max_perplexity_percent,
    timeout: Annotated[float, Option(help="Longest wait for a reply, in seconds.")] = 1800.0,
    as_json: flags.Json = False,
) -> None:
    """Compare two running servers, without and with the flag, on real text before you switch."""
    limits = GapLimits(max_mean_gap, max_p99_gap, min_top1_percent, max_perplexity_percent)
    for name, value in msgspec.structs.asdict(limits).items():
        if not 0 <= value < math.inf:
            raise InputError(f"--{name.replace('_', '-')} {value:g} is no limit. Give 0 or more.")
    check_seconds("--timeout", timeout, MAX_SECONDS)
    candidate_key = api_key if candidate_api_key is None else candidate_api_key
    theirs = Client("baseline", baseline, timeout, api_key)
    ours = Client("candidate", candidate, timeout, candidate_key)
    texts = read_texts(text or [], prompt or [])
    with showing_progress() as show:
        report = compare(theirs, ours, texts, limits, not no_plugin_check, show)
    print_report(report, as_json, _print_report, report.error)


def _print_report(report: ComparisonReport) -> None:
    titles = ("steps", "tokens", "median gap", "mean gap", "p99 gap", "worst gap", "same top-1")
    rows = []
    for stage, row in (("prefill", report.prefill), ("decode", report.decode)):
        gaps = (f"{gap:.4f}" for gap in (row.median_gap, row.mean_gap, row.p99_gap, row.worst_gap))
        rows.append((stage, row.tokens, *gaps, f"{row.top1_percent:.1f}%"))
    print_table(titles, rows, right=titles[1:])
    found = report.perplexity
    print(
        f"perplexity: baseline {found.baseline:.6g}, candidate {found.candidate:.6g} "
        f"({found.change_percent:+.2f}%, standard error {found.standard_error_percent:.2f}%)"
    )
    for note in report.notes:
        print(f"note: {note}")
    verdict = "ok: {} agrees with {}" if report.ok else "FAILED: {} disagrees with {}"
    unchecked = "" if report.plugin_checked else " (not checked: which has the plugin on)"
    print(verdict.format(report.candidate.url, report.baseline.url) + unchecked)

"""One comparison, from two addresses to its report."""

from collections.abc import Sequence

import msgspec

from ep_plugin.errors import InputError
from ep_plugin.text import printable
from ep_plugin.tools.compare_servers.client import Client
from ep_plugin.tools.compare_servers.scoring import ScorePair, generate, make_batches, rescore
from ep_plugin.tools.compare_servers.verdict import Agreement, Figures, GapLimits, Perplexity
from ep_plugin.tools.ranks.supervisor import ShowProgress, StatusUpdate


class ServerInfo(msgspec.Struct):
    url: str
    model: str
    root: str


class ComparisonReport(msgspec.Struct):
    ok: bool
    error: str | None
    baseline: ServerInfo
    candidate: ServerInfo
    plugin_checked: bool
    prefill: Agreement
    decode: Agreement
    perplexity: Perplexity
    limits: GapLimits
    notes: list[str]


def compare(
    baseline: Client,
    candidate: Client,
    texts: Sequence[str],
    limits: GapLimits,
    plugin_check: bool,
    show: ShowProgress,
) -> ComparisonReport:
    if baseline.url == candidate.url:
        raise InputError(
            f"both addresses are {baseline.url}. Give the server without the flag, and then the "
            "one with it."
        )
    theirs, ours = (
        ServerInfo(s.url, s.model.id, s.model.root or s.model.id) for s in (baseline, candidate)
    )
    if plugin_check:
        check_plugin(baseline, candidate)
    batches = make_batches([baseline, candidate], texts)
    prefill: list[ScorePair] = []
    decode: list[ScorePair] = []
    for done, batch in enumerate(batches):
        show(StatusUpdate(f"scoring {len(batch.passages)} passage(s)", done, len(batches)))
        pairs = rescore(baseline, batch, generate(candidate, batch))
        prefill += pairs[0]
        decode += pairs[1]

    notes = []
    if theirs.root != ours.root:
        notes.append(
            printable(f"the baseline loaded {theirs.root} and the candidate {ours.root}. ")
            + "Unless those hold the same weights, the gaps are not the plugin's alone."
        )
    figures = Figures.of(prefill, decode)
    error = None
    if failures := "; ".join(figures.failures(limits)):
        error = (
            f"the servers disagree: {failures}. Do not switch yet. Check that they differ in "
            "nothing but the flag."
        )
    stages = (figures.prefill, figures.decode, figures.perplexity)
    return ComparisonReport(not error, error, theirs, ours, plugin_check, *stages, limits, notes)


def check_plugin(baseline: Client, candidate: Client) -> None:
    """Two servers that run the same code agree, and that would say nothing of the plugin."""
    match baseline.has_plugin(), candidate.has_plugin():
        case True, True:
            raise InputError(
                "both servers have the plugin on. Start the first without the flag, or give "
                "--no-plugin-check to compare two set-ups of the plugin."
            )
        case True, False:
            raise InputError(
                f"{baseline} has the plugin on, and {candidate} does not. Give the server "
                "without the flag first."
            )
        case False, False:
            raise InputError(
                f"{candidate} does not show the plugin in its /metrics. Start it with "
                "--additional-config '{\"ep_plugin\": {}}'. If it has that flag but its metrics "
                "are off or elsewhere, give --no-plugin-check."
            )

"""`ep-plugin profiles audit`: judges saved trials again."""

from pathlib import Path
from statistics import median
from typing import Annotated

from msgspec.structs import asdict
from typer import Argument

from ep_plugin.cli import flags
from ep_plugin.cli.output import print_report, print_table
from ep_plugin.tools.tuner.gates import GateVerdict, judge
from ep_plugin.tools.tuner.trials import PointKey, read_trials


def audit(
    file: Annotated[Path, Argument(help="A CSV with the columns of the tuner's trials.csv.")],
    as_json: flags.Json = False,
) -> None:
    """Judge a CSV of trials by the four gates."""
    verdicts = {point: judge(trials) for point, trials in sorted(read_trials(file).items())}
    gains = [verdict.gain_percent for verdict in verdicts.values() if verdict.accepted]
    document = {
        "proposed": len(verdicts),
        "accepted": len(gains),
        "min_gain_percent": min(gains, default=None),
        "median_gain_percent": median(gains) if gains else None,
        "max_gain_percent": max(gains, default=None),
        "points": [point._asdict() | asdict(verdict) for point, verdict in verdicts.items()],
    }
    print_report(document, as_json, lambda _: _print_verdicts(verdicts, gains))


def _print_verdicts(verdicts: dict[PointKey, GateVerdict], gains: list[float]) -> None:
    figures = (*PointKey._fields, "reference us", "candidate us", "gain")
    rows = [
        (
            *point,
            f"{verdict.reference_us:.1f}",
            f"{verdict.candidate_us:.1f}",
            f"{verdict.gain_percent:.1f}%",
            "accepted" if verdict.accepted else f"failed {', '.join(verdict.failed_gates)}",
        )
        for point, verdict in verdicts.items()
    ]
    print_table((*figures, "verdict"), rows, right=figures)
    summary = f"accepted {len(gains)} of {len(verdicts)}"
    if gains:
        summary += f", gains {min(gains):.1f}-{max(gains):.1f}%, median {median(gains):.1f}%"
    print(summary)

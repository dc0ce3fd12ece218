"""Makes a table for docs/data, and prints the speed-ups, from `ep-plugin bench experts --json`."""

import argparse
import csv
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import msgspec

from ep_plugin.tools.bench.experts.report import ExpertsReport, ExpertsRow

RANGES = {"1 to 8": range(1, 9), "9 to 1,023": range(9, 1024), "from 1,024": range(1024, 1 << 62)}


class Curve(NamedTuple):
    """What the points of one line have in common."""

    model: str
    ep_ranks: int
    tp_ranks: int
    routing: str
    timed: str
    format: str

    @property
    def shape(self) -> str:
        ways = {"EP": self.ep_ranks, "TP": self.tp_ranks}
        return " ".join([self.model, *(f"{kind}{n}" for kind, n in ways.items() if n > 1)])

    def __str__(self) -> str:
        return f"{self.shape}, {self.format}"


Curves = dict[Curve, dict[int, ExpertsRow]]  # by tokens, in order


def over_fastest(row: ExpertsRow) -> float | None:
    times = [stats.mean_us for stats in row.baselines.values()]
    return min(times) / row.experts.mean_us if times else None


def over_default(row: ExpertsRow) -> float | None:
    times = [stats.mean_us for name, stats in row.baselines.items() if name.endswith("(default)")]
    return times[0] / row.experts.mean_us if times else None


SPEEDUPS = {"over the fastest": over_fastest, "over the default": over_default}


def read(paths: Sequence[Path]) -> list[ExpertsReport]:
    reports = [msgspec.json.decode(path.read_bytes(), type=ExpertsReport) for path in paths]
    if len(devices := {report.device for report in reports}) > 1:
        raise SystemExit(f"These are from several devices: {', '.join(sorted(devices))}.")
    return reports


def curves_of(reports: Sequence[ExpertsReport]) -> Curves:
    curves: Curves = defaultdict(dict)
    for report in reports:
        timed = "block" if report.block else "experts"
        common = (report.model.name, report.ranks, report.tp, report.routing, timed)
        for row in report.rows:
            curve = Curve(*common, row.format.upper())
            if curves[curve].setdefault(row.tokens, row) is not row:
                raise SystemExit(f"{curve} is given twice at {row.tokens} tokens.")
    return {curve: dict(sorted(rows.items())) for curve, rows in curves.items()}


def table(curves: Curves) -> Iterator[list[object]]:
    tokens = sorted({count for rows in curves.values() for count in rows})
    counts = (f"at_{count}_tokens" for count in tokens)
    yield [*Curve._fields, "kernel", "unit", *counts, "worst_relative_l2_error"]
    for curve, rows in curves.items():
        cells: dict[tuple[str, str], dict[int, str]] = defaultdict(dict)
        errors: dict[str, float] = defaultdict(float)
        for count, row in rows.items():
            for name, stats in {"ep-plugin": row.experts, **row.baselines}.items():
                cells[name, "us"][count] = f"{stats.mean_us:.1f}"
                errors[name] = max(errors[name], row.errors.get(name, row.error))
        for count, row in rows.items():
            if row.floor:
                cells["floor", "us"][count] = f"{row.floor.us:.1f}"
            for name, speedup in SPEEDUPS.items():
                if ratio := speedup(row):
                    cells[f"speed-up {name}", "ratio"][count] = f"{ratio:.2f}"
        for (name, unit), own in cells.items():
            error = f"{errors[name]:.4f}" if name in errors else ""
            yield [*curve, name, unit, *(own.get(count, "") for count in tokens), error]


def summary(curves: Curves) -> Iterator[str]:
    """Geometric means, each with the number of its points, and then what they might hide."""
    groups = {str(curve): list(rows.values()) for curve, rows in curves.items()}
    groups["all"] = [row for rows in curves.values() for row in rows.values()]
    for title, speedup in SPEEDUPS.items():
        yield f"| speed-up {title}, tokens | {' | '.join(RANGES)} | all |"
        yield "|---|" + "--:|" * (len(RANGES) + 1)
        for name, rows in groups.items():
            parts = [[row for row in rows if row.tokens in counts] for counts in RANGES.values()]
            yield f"| {name} | {' | '.join(_mean(speedup, part) for part in [*parts, rows])} |"
        yield ""
    points = [(curve, row) for curve, rows in curves.items() for row in rows.values()]
    if ratios := [(ratio, str(c), row.tokens) for c, row in points if (ratio := over_fastest(row))]:
        yield "The worst point is {:.3f}x its fastest peer: {}, {} tokens.".format(*min(ratios))
    yield from (f"Noisy: {curve}, {row.tokens} tokens." for curve, row in points if row.noisy)
    yield from dict.fromkeys(
        f"Absent from {curve}: {name}: {why}."
        for curve, row in points
        for name, why in row.absent_baselines.items()
    )


def _mean(speedup: Callable[[ExpertsRow], float | None], rows: Sequence[ExpertsRow]) -> str:
    ratios = list(filter(None, map(speedup, rows)))
    return f"{geometric_mean(ratios):.3f} ({len(ratios)})" if ratios else ""


def main() -> None:
    parser = argparse.ArgumentParser("python -m integration.speedups", description=__doc__)
    parser.add_argument("table", type=Path, help="the CSV file to write")
    parser.add_argument("reports", type=Path, nargs="+")
    given = parser.parse_args()
    curves = curves_of(read(given.reports))
    with given.table.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(table(curves))
    print(*summary(curves), sep="\n")


if __name__ == "__main__":
    main()

"""Draws the README's plot, from the output of `ep-plugin bench experts --peers --json`."""

import argparse
from pathlib import Path

import msgspec
from matplotlib.figure import Figure

from ep_plugin.tools.bench.experts.report import ExpertsReport

LOOKS = {"bf16": ("#0072b2", "o"), "fp8": ("#d55e00", "s"), "mxfp4": ("#009e73", "^")}


def draw(reports: list[ExpertsReport]) -> Figure:
    figure = Figure(figsize=(7.5, 3.6), layout="constrained")
    axes = figure.subplots()
    for report in reports:
        shape = report.model.name + (f", EP{report.ranks}" if report.ranks > 1 else "")
        for format, (colour, marker) in LOOKS.items():
            if rows := [row for row in report.rows if row.format == format and row.baselines]:
                axes.plot(
                    [row.tokens for row in rows],
                    [
                        min(p.mean_us for p in row.baselines.values()) / row.experts.mean_us
                        for row in rows
                    ],
                    "-" if report.ranks > 1 else "--",
                    color=colour,
                    marker=marker,
                    label=f"{shape}, {format.upper()}",
                )
    tokens = sorted({row.tokens for report in reports for row in report.rows})
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    axes.set_xticks(tokens, [f"{count:,}" for count in tokens])
    axes.minorticks_off()
    axes.set(xlabel="tokens", ylabel="speed-up over vLLM's fastest kernel")
    axes.set_title(f"One routed layer, {reports[0].device}")
    axes.grid(alpha=0.3)
    axes.legend(loc="upper center", ncols=2, frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser("python -m integration.plot_speedups", description=__doc__)
    parser.add_argument("image", type=Path)
    parser.add_argument("reports", type=Path, nargs="+")
    given = parser.parse_args()
    reports = [msgspec.json.decode(path.read_bytes(), type=ExpertsReport) for path in given.reports]
    draw(reports).savefig(given.image, dpi=110)


if __name__ == "__main__":
    main()

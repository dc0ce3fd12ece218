"""Draws the README's plot, from the output of `ep-plugin bench experts --peers --json`."""

import argparse
from pathlib import Path

from matplotlib.figure import Figure

from ep_plugin.tools.bench.experts.report import ExpertsReport
from integration.speedups import SPEEDUPS, curves_of, read

LOOKS = {
    "BF16": ("#0072b2", "o"),
    "FP8": ("#d55e00", "s"),
    "MXFP4": ("#009e73", "^"),
    "MXFP4_FP8": ("#cc79a7", "v"),
}
COLUMNS = 3


def draw(reports: list[ExpertsReport]) -> Figure:
    """A panel for each shape."""
    curves = {curve: rows for curve, rows in curves_of(reports).items() if curve.format in LOOKS}
    titles = {c: f"{c.shape}, {'whole block' if c.timed == 'block' else c.timed}" for c in curves}
    order = list(dict.fromkeys(titles.values()))
    lines = -(-len(order) // COLUMNS)
    figure = Figure(figsize=(9, 1 + 2.3 * lines), layout="constrained")
    panels = {title: figure.add_subplot(lines, COLUMNS, 1 + n) for n, title in enumerate(order)}
    legend = {}
    for curve, rows in curves.items():
        axes, (colour, marker) = panels[titles[curve]], LOOKS[curve.format]
        styles = (f"{marker}-", ":")
        for (name, speedup), style in zip(SPEEDUPS.items(), styles, strict=True):
            ratios = {tokens: ratio for tokens, row in rows.items() if (ratio := speedup(row))}
            (line,) = axes.plot(list(ratios), list(ratios.values()), style, color=colour, ms=4)
            legend[curve.format, name] = line
    ticks = [1, 8, 64, 512, 4096]
    for title, axes in panels.items():
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set_xscale("log")
        axes.set_xticks(ticks, [f"{count:,}" for count in ticks])
        axes.minorticks_off()
        axes.set_title(title, fontsize="medium")
        axes.set_xlabel("tokens")
        axes.grid(alpha=0.3)
    figure.suptitle(f"Speed-up over vLLM's kernels in one MoE layer, {reports[0].device}")
    labels, formats = [" ".join(key) for key in legend], len(legend) // len(SPEEDUPS)
    figure.legend(legend.values(), labels, loc="outside lower center", ncols=formats, frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser("python -m integration.plot_speedups", description=__doc__)
    parser.add_argument("image", type=Path)
    parser.add_argument("reports", type=Path, nargs="+")
    given = parser.parse_args()
    draw(read(given.reports)).savefig(given.image, dpi=110)


if __name__ == "__main__":
    main()

"""The tables, means and plot that the documents' figures come from."""

import pytest

from ep_plugin.tools.bench.experts.report import ExpertsReport, ExpertsRow
from ep_plugin.tools.bench.stats import Stats
from ep_plugin.tools.workloads.blocks import BLOCKS
from ep_plugin.tools.workloads.models import PRESETS
from integration import speedups


def row(tokens, ours, absent=None, **theirs):
    peers = {
        name.replace("_default", " (default)"): Stats.of([[us]]) for name, us in theirs.items()
    }
    errors = dict.fromkeys(peers, 0.01 * tokens)
    return ExpertsRow(
        tokens, "fp8", "", 0, 0, 1, 1, "", "", 0.005, Stats.of([[ours]]), False, {}, peers, errors,
        absent or {}, None,
    )  # fmt: skip


def report(*rows):
    return ExpertsReport(
        PRESETS["r1"], 1, 256, "H200", "", "graph", "uniform", 0, list(rows), True, 8, BLOCKS["r1"]
    )


REPORTS = [
    report(row(1024, 100, {"A (default)": "it is off FP32"}, B=90)),
    report(row(8, 10, A_default=80, B=40), row(1, 10, A_default=10, B=30)),
]


def test_the_table_joins_reports_and_leaves_a_missing_point_empty():
    head, *lines = speedups.table(speedups.curves_of(REPORTS))
    assert head[8:-1] == ["at_1_tokens", "at_8_tokens", "at_1024_tokens"]
    assert {tuple(line[:6]) for line in lines} == {("r1", 1, 8, "uniform", "block", "FP8")}
    assert [line[6:] for line in lines] == [
        ["ep-plugin", "us", "10.0", "10.0", "100.0", "0.0050"],
        ["A (default)", "us", "10.0", "80.0", "", "0.0800"],
        ["B", "us", "30.0", "40.0", "90.0", "10.2400"],
        ["speed-up over the fastest", "ratio", "1.00", "4.00", "0.90", ""],
        ["speed-up over the default", "ratio", "1.00", "8.00", "", ""],
    ]


def test_the_summary_has_geometric_means_the_worst_point_and_what_is_absent():
    lines = list(speedups.summary(speedups.curves_of(REPORTS)))
    assert [line for line in lines if line.startswith("| all")] == [
        "| all | 2.000 (2) |  | 0.900 (1) | 1.533 (3) |",
        "| all | 2.828 (2) |  |  | 2.828 (2) |",
    ]
    assert lines[-2:] == [
        "The worst point is 0.900x its fastest peer: r1 TP8, FP8, 1024 tokens.",
        "Absent from r1 TP8, FP8: A (default): it is off FP32.",
    ]


def test_no_point_replaces_another():
    with pytest.raises(SystemExit, match="given twice at 1024 tokens"):
        speedups.curves_of([*REPORTS, report(row(1024, 50, B=90))])


def test_the_plot_has_the_same_ratios():
    pytest.importorskip("matplotlib")
    from integration.plot_speedups import draw

    (axes,) = draw(REPORTS).axes
    assert axes.get_title() == "r1 TP8, whole block"
    assert [list(line.get_ydata()) for line in axes.lines[:2]] == [[1, 4, 0.9], [1, 8]]

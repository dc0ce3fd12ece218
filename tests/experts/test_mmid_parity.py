"""The grouped route against the legacy ones: the same seeded inputs, in a process for each."""

import os
import sys
from collections import Counter

import pytest
import torch
from support.parity_child import FORMATS, WIDTHS
from support.toolchains import ROOT, run

from ep_plugin.experts import routes
from ep_plugin.ops.device import describe

pytestmark = pytest.mark.slow

NMSE_LIMIT = 5e-4


def run_child(results, grouped, simt):
    variables = {routes.VARIABLE: grouped, "PYTHONPATH": os.environ.get("PYTHONPATH", "")}
    if simt:
        variables["TRITON_INTERPRET"] = "1"
    command = [sys.executable, "-m", "support.parity_child", results, *simt]
    run(*command, cwd=ROOT / "tests", **variables)
    return torch.load(results)


@pytest.mark.parametrize("place", ["wave32", "wave64", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_grouped_matches_legacy(place, request, tmp_path, record_property):
    if place == "gpu":
        simt, device = [], describe(torch.device("cuda"))
        if problem := routes.why_not_grouped(device):
            pytest.skip(problem)
        place = device.name
    else:
        pytest.importorskip("triton")
        simt = [request.getfixturevalue("simt")(int(place[4:]))]
    legacy, grouped = (run_child(tmp_path / f"{on}.pt", on, simt) for on in "01")

    taken, worst = Counter(), 0.0
    for case in [(format, width) for format in FORMATS for width in WIDTHS]:
        taken[legacy[case][0][1]] += 1
        for (old, old_route), (new, new_route) in zip(legacy[case], grouped[case], strict=True):
            assert new_route == "grouped", case
            assert old.any(), case
            if old_route == "per_pair":
                assert old.numpy().tobytes() == new.numpy().tobytes(), case
            else:
                assert old_route == "tiled", case
                nmse = float((new.double() - old).square().sum() / old.double().square().sum())
                assert nmse <= NMSE_LIMIT, case
                worst = max(worst, nmse)
    assert set(taken) == {"per_pair", "tiled"}
    record_property(
        "summary",
        f"MMID parity on {place}: grouped ran in {taken.total()} cases; {taken['per_pair']} have "
        f"the bytes of per_pair, and {taken['tiled']} are within NMSE {worst:.1e} of tiled",
    )

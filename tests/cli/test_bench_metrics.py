"""`ep-plugin bench metrics`, on a small model."""

import pytest
from support import commands

from ep_plugin.tools.bench.metrics.export import MOE_LAYERS


@pytest.mark.parametrize(
    ("device", "arguments", "transport"),
    [
        ("cpu", ["--ranks=2"], "collective"),
        pytest.param("cuda", ["--ranks=2"], "peer", marks=pytest.mark.gpu),
        pytest.param("cuda", ["--ranks=1", "--stamped"], "local", marks=pytest.mark.gpu),
    ],
)
def test_the_report(tmp_path, device, arguments, transport):
    arguments = [*arguments, f"--model={commands.small_model(tmp_path)}", f"--device={device}"]
    arguments += ["--tokens=2,9", "--rounds=2", "--warmup=1", "--soak=100", "--json"]
    report = commands.run("bench", "metrics", *arguments).document
    assert report["transport"] == transport
    assert [row["tokens"] for row in report["rows"]] == [2, 9]
    for row in report["rows"]:  # the layers lie within the outside timer's span
        assert 0 < row["reported_mean_us"] <= row["outside_mean_us"] and row["off_us"] > 0
    assert report["soak"]["counted"] == report["soak"]["steps"] == 128
    assert 8 * (500 + len(MOE_LAYERS)) < report["scrape"]["series"] <= 8 * 600

"""`ep-plugin bench overlap`, on a small model."""

import pytest
from support import commands


@pytest.mark.gpu
def test_both_ways_are_timed_and_their_returned_rows_counted(tmp_path, hopper):
    model = commands.small_model(tmp_path, num_experts_per_tok=4)
    arguments = [f"--model={model}", "--ranks=4", "--tokens=1,600", "--rounds=2", "--json"]
    few, many = commands.run("bench", "overlap", *arguments).document["rows"]
    assert (few["tokens"], many["tokens"]) == (1, 600)
    for times in (few["off"], few["on"], many["off"], many["on"]):
        assert times["us"] > 0 and min(times["phases_us"].values()) > 0
    # Of a token's 4 experts in 8, 3 are elsewhere, and a rank holds none in 15 cases of 70.
    rows = [many[way]["returned_bytes"] / (600 * 256 * 2) for way in ("off", "on")]
    assert rows == pytest.approx([3 * 55 / 70, 3], rel=0.03)


def test_another_transport_is_refused(tmp_path):
    model = commands.small_model(tmp_path)
    outcome = commands.run("bench", "overlap", f"--model={model}", "--ranks=2", "--device=cpu")
    assert outcome.status and "overlap needs the transport peer" in outcome.stderr

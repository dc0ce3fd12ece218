"""`ep-plugin bench dispatch` as a user runs it. No test judges a time."""

import re

import numpy as np
import pytest
import torch
from support.commands import on_hosts, run, small_model

from ep_plugin.tools.bench.stats import Stats
from ep_plugin.tools.workloads.models import find_model
from ep_plugin.tools.workloads.workload import Workload

gpu = pytest.mark.gpu
PHASES = ("dispatch", "combine", "pair")
QUICK = ("--device=cpu", "--warmup=1", "--rounds=5")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return small_model(tmp_path_factory.mktemp("bench"))


def bench(*args, **variables):
    outcome = run("bench", "dispatch", "--json", *args, **variables)
    assert outcome.status == 0, outcome.stderr
    return outcome.document


@pytest.fixture(scope="module")
def report(model):
    return bench(f"--model={model}", "--tokens=4,33", "--ranks=3", "--wire=fp8", *QUICK)


def assert_sound(row, ranks, rounds):
    for phase in PHASES:
        stats, samples = row[phase], np.array(row[phase]["samples_us"])
        assert samples.shape == (ranks, rounds) and samples.min() > 0
        p50, p95, p99 = np.percentile(samples, [50, 95, 99], axis=1)
        wanted = {"mean_us": samples.mean(), "min_us": samples.min(1).mean(), "p50_us": p50.mean()}
        wanted |= {"p95_us": p95.mean(), "p99_us": p99.mean(), "rank_max_p95_us": p95.max()}
        assert {name: stats[name] for name in wanted} == pytest.approx(wanted)
    dispatch, combine, pair = (np.array(row[phase]["samples_us"]) for phase in PHASES)
    assert pair == pytest.approx(dispatch + combine)


def rows_for_each_rank(model, ranks, tokens):
    """Counted apart from any transport."""
    model = find_model(str(model))
    ids = torch.cat([Workload(model).ids(rank, tokens) for rank in range(ranks)])
    shares = torch.arange(model.num_experts).tensor_split(ranks)
    return [int(torch.isin(ids, share).any(1).sum()) for share in shares]


def test_every_statistic_follows_from_the_samples(report, model):
    assert [row["tokens"] for row in report["rows"]] == [4, 33]
    for row in report["rows"]:
        assert_sound(row, ranks=3, rounds=5)
        received = rows_for_each_rank(model, 3, row["tokens"])
        assert (row["received_per_rank"], row["received"]) == (received, sum(received))
        for phase, row_bytes in (("dispatch", 256 + 2 * 4), ("combine", 2 * 256)):
            rates = np.array(received) * row_bytes / np.mean(row[phase]["samples_us"], 1) / 1e3
            assert row[phase]["gb_per_s"] == pytest.approx(rates.mean())
        assert np.shape(row["convert"]["samples_us"]) == (3, 5)


def test_a_point_does_not_depend_on_the_others_or_on_the_wire(report, model):
    other = bench(f"--model={model}", "--tokens=33,7,4", "--ranks=3", *QUICK[:2], "--rounds=101")
    ours, theirs = (
        {row["tokens"]: (row["routing_digest"], row["received"]) for row in document["rows"]}
        for document in (report, other)
    )
    assert ours.items() < theirs.items() and len(set(theirs.values())) == 3
    assert other["rows"][0]["convert"] is None
    assert_sound(other["rows"][0], ranks=3, rounds=101)  # more than one warm-up is good for


def test_the_mean_leads_and_the_min_trails_on_one_rank_too():
    outcome = run("bench", "dispatch", "--device=cpu", "--ranks=1")
    assert outcome.status == 0, outcome.stderr
    _, *lines = outcome.stdout.splitlines()
    for tokens, line in zip((4, 64), lines, strict=True):
        mean, least = re.match(rf" *{tokens} tokens: pair (\S+) us \(min (\S+)\)", line).groups()
        assert float(mean) >= float(least)


def test_a_mean_far_above_the_min_is_flagged():
    assert not Stats.of([[10, 11, 12], [20, 21, 22]]).noisy
    assert Stats.of([[10, 11, 12], [20, 21, 99]]).noisy


def test_a_wrong_transport_is_not_timed(model):
    arguments = ("bench", "dispatch", f"--model={model}", "--tokens=9", "--json", *QUICK)
    error = run(*arguments, planted="flipped_bit").error(1)
    assert "dispatch is wrong on rank 1: payload[200]" in error and "Nothing was timed" in error


@pytest.mark.parametrize(
    ("args", "text"),
    [
        (["--mode=graph"], "needs a GPU"),
        (["--tokens=0,4"], "nothing to time"),
        (["--tokens=65", "--capacity=64"], "over --capacity"),
    ],
)
def test_bad_input_is_refused(args, text):
    assert text in run("bench", "dispatch", "--device=cpu", "--json", *args).error(2)


@gpu
@pytest.mark.parametrize("mode", ["graph", "eager"])
@pytest.mark.parametrize(
    ("transport", "ranks", "wire"),
    [
        ("peer", 4, "bf16"),
        ("peer", 2, "fp8"),
        ("peer", 2, "fp4"),
        ("collective", 2, "fp8"),
        ("local", 1, "auto"),
    ],
)
def test_on_gpus(transport, ranks, wire, mode):
    options = (f"--transport={transport}", f"--ranks={ranks}", f"--wire={wire}", f"--mode={mode}")
    report = bench("--device=cuda", "--tokens=4,600", "--warmup=2", "--rounds=5", *options)
    for row in report["rows"]:
        assert_sound(row, ranks, rounds=5)
        assert row["received_per_rank"] == rows_for_each_rank("v2-lite", ranks, row["tokens"])
        assert (row["convert"] is not None) == (wire in ("fp8", "fp4"))
    if transport == "peer":
        assert [row["family"] for row in report["rows"]] == ["ll", "ht"]


@gpu
def test_peer_ranks_as_processes():
    (outcome,) = on_hosts(1, 2, "bench", "dispatch", "--tokens=4", "--rounds=5", "--json")
    assert outcome.status == 0, outcome.stderr
    assert outcome.document["transport"] == "peer"
    assert_sound(outcome.document["rows"][0], ranks=2, rounds=5)

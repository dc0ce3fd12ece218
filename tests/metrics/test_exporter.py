"""From a rank's counters to the text of a scrape."""

import math
import re
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families
from support.scrapes import Worker, samples, totals

from ep_plugin.metrics import directory, on_host
from ep_plugin.metrics.catalogue import METRICS, PROFILE_STATUS, RANK_LABELS
from ep_plugin.metrics.counters import EDGES_NS
from ep_plugin.metrics.window import QUANTILES, STEP_S, WINDOW_S
from ep_plugin.options import Options

STATUSES = [dict.fromkeys(PROFILE_STATUS.labels, family) for family in ("ll", "ht")]


@pytest.fixture(autouse=True)
def pages(tmp_path, monkeypatch):
    monkeypatch.setenv(directory.VARIABLE, str(tmp_path))


def take(worker, times_ns):
    """As combine, with 1 to 8 tokens."""
    for ns, count in zip(*np.unique(times_ns, return_counts=True), strict=True):
        for _ in range(count):
            on_host.observe(worker.counters, 2, 0, int(ns))


def quantiles(worker, after_s=1):
    worker.refresh(after_s)
    found = totals(samples(), "phase_latency_seconds", "quantile", phase="combine", batch="1-8")
    return [found[str(q)] for q in QUANTILES]


@pytest.mark.parametrize(
    ("times_ns", "wanted"),
    [
        ([30_000] * 1000, [30e-6] * 4),
        ([100_000] * 980 + [50_000_000] * 20, [100e-6, 100e-6, 50e-3, 50e-3]),
        ([100_000] * 19 + [30 * 10**9], [100e-6, 100e-6, 30, 30]),
    ],
    ids=["constant", "2% slow", "one at the timeout"],
)
def test_the_tail_shows(times_ns, wanted):
    worker = Worker()
    take(worker, times_ns)
    assert quantiles(worker) == pytest.approx(wanted, rel=0.05)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, 99), st.integers(1, 3000), st.floats(0.01, 4))
def test_quantiles_are_within_5_percent_and_buckets_and_sums_are_exact(seed, count, spread):
    worker = Worker()
    times_ns = np.random.default_rng(seed).lognormal(12, spread, count).clip(2000, 5e11).astype(int)
    times_ns[::7] = 32_000  # on an edge
    take(worker, times_ns)
    wanted = np.quantile(times_ns / 1e9, QUANTILES, method="inverted_cdf")
    assert quantiles(worker) == pytest.approx(wanted, rel=0.05)

    found = samples()
    for le, seen in totals(found, "phase_duration_seconds_bucket", "le").items():
        assert seen == (times_ns / 1e9 <= float(le)).sum()
    for name in ("phase_duration_seconds", "phase_latency_seconds"):
        assert totals(found, f"{name}_count") == {"0": count}
        assert totals(found, f"{name}_sum") == {"0": pytest.approx(times_ns.sum() / 1e9)}


def test_every_bucket_from_2_us_is_narrow_enough_and_the_exported_ones_are_geometric():
    assert (EDGES_NS[16:] / EDGES_NS[15:-1]).max() < 1.07
    Worker().refresh()
    for name in ("phase", "layer"):
        *edges, last = map(float, totals(samples(), f"{name}_duration_seconds_bucket", "le"))
        assert np.divide(edges[1:], edges[:-1]) == pytest.approx(2)
        assert edges[0] <= 16e-6 and Options().timeout_s <= edges[-1] < last == math.inf


def test_the_window_slides_and_is_nan_when_empty():
    worker = Worker()
    assert np.isnan(quantiles(worker)).all()
    take(worker, [50_000_000] * 10)
    for _ in range(round(WINDOW_S) - 1):
        take(worker, [100_000] * 10)
        assert quantiles(worker)[-1] == pytest.approx(50e-3, rel=0.05)
    tails = [quantiles(worker)[-1] for _ in range(round(WINDOW_S + STEP_S) + 1)]
    assert tails[round(STEP_S) + 1] == pytest.approx(100e-6, rel=0.05) and math.isnan(tails[-1])
    assert totals(samples(), "phase_latency_seconds_count") == {"0": 600}


def test_what_came_before_the_start_is_left_out_but_its_routes_are_listed():
    worker = Worker(per_expert=True)
    worker.counters.words[5:] += 7
    worker.counters.routes[:-1] = 0
    worker.begin()
    worker.refresh()
    counted = [s for s in samples() if s.name.endswith(("_total", "_count", "_sum", "_bucket"))]
    assert counted and not any(sample.value for sample in counted)
    assert totals(counted, "expert_routes_total", "reason") == {"few_tokens": 0}
    worker.counters.routes[0] += 2
    worker.refresh()
    assert totals(samples(), "expert_routes_total", "reason") == {"cpu": 2, "few_tokens": 0}


def test_each_counter_reaches_its_own_series():
    worker = Worker(1, 3, (3, 5), buffer_bytes=2**40 + 1, per_layer=True, per_expert=True)
    counters = worker.counters
    counters.tokens[...], counters.invalid_ids[...], counters.nonfinite[...] = 1, 2, 3
    counters.sent_bytes[:], counters.wait_ticks[:3] = (4, 2**53), (10**8, 0, 10**6)
    counters.phase_starts[:] = 0, 1000, 3000
    on_host.finish_layer(counters, 1, 5, False, 7000)
    on_host.count_load(counters, 5, np.array([[2, 3], [3, 0]]), np.array([-1, -1, 0, 1]), 2)
    worker.refresh()
    found = samples()
    names = ("tokens_total", "invalid_ids_total", "nonfinite_outputs_total", "buffer_bytes")
    assert [totals(found, name)["1"] for name in names] == [1, 2, 3, 2**40 + 1]
    assert totals(found, "sent_bytes_total", "phase") == {"dispatch": 4, "combine": 2**53}
    assert totals(found, "peer_wait_seconds_total", "peer") == pytest.approx({"0": 1, "2": 0.01})
    assert totals(found, "expert_tokens_total", "layer") == {"3": 0, "5": 3}
    assert totals(found, "per_expert_tokens_total", "expert", layer="5") == {"2": 1, "3": 2}
    assert totals(found, "per_layer_calls_total", "layer") == {"3": 0, "5": 1}
    phases = {"dispatch": 1e-6, "experts": 2e-6, "combine": 4e-6}
    assert totals(found, "per_layer_seconds_total", "phase", layer="5") == phases
    assert totals(found, "phase_duration_seconds_sum", "phase", batch="9-64") == phases
    assert totals(found, "layer_duration_seconds_sum", batch="9-64") == {"1": 7e-6}


def test_a_stall_grows_only_inside_a_step_and_not_with_the_rest_before_it():
    worker = Worker()

    def stall(after_s):
        worker.refresh(after_s)
        return totals(samples(), "stall_seconds")["0"]

    def progress():
        return totals(samples(), "last_progress_timestamp_seconds")["0"]

    assert stall(3600) == 0
    at_the_start = progress()
    for worker.step in range(3):  # empty ones, while all requests wait for their KV cache
        assert stall(20) == 0
    assert [stall(1), stall(5)] == [1, 6] and progress() == at_the_start
    worker.step, worker.counters.phase_starts[0] = None, 50  # the host is ahead of its GPU
    assert stall(1) == 0 and (in_the_layer := progress()) > at_the_start
    assert [stall(2), stall(20)] == [2, 22] and progress() == in_the_layer
    assert totals(samples(), "last_export_timestamp_seconds")["0"] > in_the_layer
    worker.counters.ended[...] = 60
    assert [stall(1), stall(100)] == [0, 0]


def test_the_largest_model_on_the_most_peers_has_at_most_600_series_on_a_rank():
    """V4 Pro with its MTP layer, and as many routes as a GGUF with a dense layer can take."""
    worker = Worker(size=16, layers=range(62), profile_statuses=STATUSES * 2)
    worker.counters.routes[:5] = 1
    worker.refresh()
    assert 550 < len(samples()) <= 600


@pytest.mark.parametrize("model", ['a "b"\\\n} 1\n# HELP x', "\\n\\", "模型\t\r\x1b", "{engine}%s"])
def test_a_model_name_stays_text(model):
    Worker(model=model).refresh()
    assert {sample.labels["model_name"] for sample in samples()} == {model}


def test_a_model_name_that_is_no_utf8_does_not_spoil_the_scrape():
    Worker(model=b"caf\xe9".decode(errors="surrogateescape")).refresh()
    assert {sample.labels["model_name"] for sample in samples()} == {"caf?"}


def test_memory_stays_flat_over_a_million_steps(tmp_path):
    """Each refresh moves the start of the window."""
    worker, random = Worker(), np.random.default_rng(0)

    def run(refreshes):
        for _ in range(refreshes):
            np.add.at(worker.counters.buckets[1, 0], random.integers(400, size=5000), 1)
            worker.refresh(STEP_S)
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        assert -run(20) + run(180) < 50_000  # a snapshot of the buckets is as large
    finally:
        tracemalloc.stop()
    assert totals(samples(), "phase_duration_seconds_count") == {"0": 10**6}
    assert len(list(tmp_path.iterdir())) == 1


def test_the_reference_lists_exactly_what_is_exported():
    worker = Worker(per_layer=True, per_expert=True, profile_statuses=STATUSES)
    worker.counters.routes[0], worker.late = 1, [(1, 12.5, "vLLM's sample_tokens")]
    worker.refresh()
    exported = {}
    for family in text_string_to_metric_families(directory.scrape().decode()):
        (labels,) = {frozenset(s.labels) - {"le", "quantile"} for s in family.samples}
        assert labels >= set(RANK_LABELS)
        name = family.name + "_total" * (family.type == "counter")
        exported[name] = family.type, labels - set(RANK_LABELS)
    assert exported == {metric.name: (metric.type, set(metric.labels)) for metric in METRICS}

    page = (Path(__file__).parents[2] / "docs/metrics.md").read_text()
    rows = re.findall(r"^\| `(ep_plugin_\w+)` \| (\w+) \|([^|]*)\|", page, re.MULTILINE)
    assert len(rows) == len(exported)
    assert {
        name: (type, set(re.findall(r"\w+", labels))) for name, type, labels in rows
    } == exported

"""From the kernels' clock to a scrape."""

import os
import subprocess
import sys

import pytest
import torch
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector, mark_process_dead
from prometheus_client.parser import text_string_to_metric_families
from support import harness

from ep_plugin.metrics import histogram
from ep_plugin.metrics.directory import DirectoryCollector
from ep_plugin.metrics.exporter import export_constant, open_files
from ep_plugin.metrics.routes import ROUTES
from ep_plugin.ops import extension
from ep_plugin.ops.timers import Timers, clock_hz, stamp

CPU = torch.device("cpu")


@pytest.fixture
def kernels(simt, monkeypatch):
    module = harness.load(simt(64))
    monkeypatch.setattr(extension, "_module", module)
    yield module
    module.freeze_clock(0)


@pytest.mark.parametrize(
    ("ns", "bucket"),
    [(0, 0), (4000, 0), (4010, 1), (30_000, 3), (50_000_000, 14), (33 * 10**9, 23), (10**12, 24)],
)
def test_kernels_and_the_host_put_a_time_in_the_same_bucket(kernels, ns, bucket):
    timers = Timers(CPU)
    timers.set_clock(clock_hz(CPU))
    span = timers.span("combine", 600)
    for close, ticks in [(False, 2**60), (True, 2**60 + ns // 10)]:
        kernels.freeze_clock(ticks)
        stamp(span.counters, span.series, close)

    on_host = [0] * histogram.NUM_COUNTERS
    histogram.observe(on_host, span.series, ns)
    assert timers.read() == on_host + [0] * len(ROUTES)
    assert on_host[-26:] == [int(i == bucket) for i in range(25)] + [ns]


def test_an_unknown_clock_rate_is_measured(kernels, monkeypatch):
    monkeypatch.setattr(kernels, "clock_khz", lambda: 0)
    assert clock_hz(CPU) == pytest.approx(1e8, rel=0.5)


def test_batch_classes():
    bounds = [1, 8, 9, 64, 65, 512, 513, 16384]
    labels = [histogram.SERIES[histogram.series_index("experts", n)] for n in bounds]
    assert labels == [("experts", b) for b in ("1-8", "9-64", "65-512", "513+") for _ in range(2)]


def test_disabled_timers_count_nothing():
    timers = Timers(CPU, enabled=False)
    with timers.span("experts", 1).around():
        pass
    assert not any(timers.read())


@pytest.mark.parametrize("several_api_servers", [False, True])
def test_each_rank_is_scraped_once(tmp_path, several_api_servers):
    model = 'a "model"\\\n'
    for rank in (0, 1):
        files = open_files(tmp_path, {"model_name": model, "ep_rank": str(rank)}, ["experts"])
        counters = [0] * (histogram.NUM_COUNTERS + len(ROUTES))
        for ns in [30_000] * 3 + [50_000_000] * rank:
            histogram.observe(counters, histogram.series_index("experts", 9), ns)
            counters[histogram.NUM_COUNTERS + ROUTES.index(("grouped", "default"))] += 1
            for file in files:
                file.write(counters)

    registry = CollectorRegistry()
    if several_api_servers:
        MultiProcessCollector(registry, str(tmp_path))
    else:
        registry.register(DirectoryCollector(tmp_path))
    families = text_string_to_metric_families(generate_latest(registry).decode())
    routes, family = sorted(families, key=lambda family: family.name)
    assert (routes.type, len(routes.samples)) == ("counter", 2 * len(ROUTES))
    assert {
        (s.name, s.labels["ep_rank"], s.labels["route"], s.labels["reason"], s.value)
        for s in routes.samples
        if s.value
    } == {("ep_plugin_expert_routes_total", str(r), "grouped", "default", 3 + r) for r in (0, 1)}
    assert (family.name, family.type) == ("ep_plugin_phase_duration_seconds", "histogram")
    assert {(s.labels["model_name"], s.labels["phase"]) for s in family.samples} == {
        (model, "experts")
    }

    def by_rank(suffix, **labels):
        labels |= {"batch": "9-64"}
        found = [s for s in family.samples if s.name.endswith(suffix)]
        found = [s for s in found if labels.items() <= s.labels.items()]
        return [s.value for s in sorted(found, key=lambda s: s.labels["ep_rank"])]

    assert by_rank("_count") == [3, 4]
    assert by_rank("_sum") == pytest.approx([90e-6, 0.05009])
    assert by_rank("_bucket", le="1.6e-05") == [0, 0]
    assert by_rank("_bucket", le="3.2e-05") == [3, 3]
    assert by_rank("_bucket", le="0.065536") == [3, 4]


@pytest.mark.parametrize("several_api_servers", [False, True])
def test_a_constant_gauge_is_one_series_for_its_labels(tmp_path, monkeypatch, several_api_servers):
    monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(tmp_path))
    for outcome in ("hit", "miss", "miss"):
        export_constant("status", "help", {"outcome": outcome})
    mark_process_dead(os.getpid(), str(tmp_path))  # as vLLM does when an API server ends
    if several_api_servers:
        (family,) = MultiProcessCollector(None, str(tmp_path)).collect()
    else:
        (family,) = DirectoryCollector(tmp_path).collect()
    assert family.type == "gauge"
    assert sorted((*s.labels.items(), s.value) for s in family.samples) == [
        (("outcome", "hit"), 1),
        (("outcome", "miss"), 1),
    ]


def test_the_private_directory_is_made_only_for_metrics_and_is_removed(tmp_path):
    script = """
import os, sys
from prometheus_client import generate_latest
from ep_plugin.engines.vllm import register
from ep_plugin.metrics.directory import worker_directory
register()
assert b"ep_plugin" not in generate_latest() and not os.listdir(sys.argv[1])
assert worker_directory().stat().st_mode & 0o777 == 0o700 and os.listdir(sys.argv[1])
"""
    environment = {k: v for k, v in os.environ.items() if "EP_PLUGIN" not in k}
    environment["TMPDIR"] = str(tmp_path)
    subprocess.run([sys.executable, "-c", script, tmp_path], env=environment, check=True)
    assert not list(tmp_path.iterdir())

"""The benchmark of the metrics, as one process runs it."""

import os
import statistics
from tempfile import TemporaryDirectory

import msgspec
import psutil
import torch

from ep_plugin.abi import WHOLE_LAYER
from ep_plugin.metrics import directory
from ep_plugin.metrics.exporter import Exporter
from ep_plugin.tools.bench.metrics import export
from ep_plugin.tools.bench.metrics.layers import LAYERS, TimedLayers, make_experts
from ep_plugin.tools.bench.traffic import BenchTraffic
from ep_plugin.tools.provenance import RunReport
from ep_plugin.tools.ranks.local_ranks import LocalRanks
from ep_plugin.tools.ranks.setup import BenchSetup
from ep_plugin.tools.ranks.world import CommWorld

RUNS_IN_A_ROW = 8  # of a soak, between two meetings of the ranks


class MetricsRequest(msgspec.Struct, frozen=True):
    counts: tuple[int, ...]
    format: str
    stamped: bool
    soak: int


class MetricsRow(msgspec.Struct, frozen=True):
    """Each time is of one layer on rank 0."""

    tokens: int
    off_us: float  # the median
    cost_us: float  # the median of on less off, in pairs
    cost_quartiles_us: tuple[float, float]
    outside_mean_us: float  # with metrics on
    reported_mean_us: float  # by the metrics, of the same calls


class SoakResult(msgspec.Struct, frozen=True):
    steps: int
    counted: int
    host_growth_bytes: int  # of the resident set, after the first tenth
    device_growth_bytes: int


class MetricsReport(RunReport, frozen=True, kw_only=True):
    format: str
    stamped: bool
    rows: list[MetricsRow]
    scrape: export.ScrapeCost
    soak: SoakResult | None


def time_metrics(setup: BenchSetup, request: MetricsRequest, world: CommWorld) -> MetricsReport:
    world.ranks.agree({f"--{name}": v for name, v in msgspec.structs.asdict(request).items()})
    local, rows, soak = LocalRanks(setup, world), [], None
    with local.build() as built, TemporaryDirectory() as folder:
        os.environ[directory.VARIABLE] = folder
        world.show(str(built[0]))
        experts = [make_experts(local, built, i, request.format) for i in range(len(built))]
        for done, tokens in enumerate(request.counts):
            world.show(f"{tokens} tokens", done, len(request.counts))
            BenchTraffic(local, tokens).check(built)  # which also loads the transport's kernels
            layers = TimedLayers(local, built, experts, tokens, request.stamped)
            rows.append(_compare(local, layers, tokens))
            if request.soak and done == 0:
                soak = _soak(local, layers, request.soak)
            del layers  # NCCL cannot close while a graph holds it
        scrape = export.time_scrape()
    asked = {"format": request.format, "stamped": request.stamped}
    return MetricsReport.of(local, built[0], **asked, rows=rows, scrape=scrape, soak=soak)


def _compare(local: LocalRanks, layers: TimedLayers, tokens: int) -> MetricsRow:
    method = local.setup.method
    for number in range(method.warmup):
        layers.time_us(number % 2 == 0)
    local.meet()
    before, pairs = layers.timers[0].read(), []
    for number in range(method.rounds):
        order = (False, True) if number % 2 else (True, False)  # so that a drift cancels
        pairs.append({on: layers.time_us(on) for on in order})
    local.meet()
    counted = layers.timers[0].read().since(before)
    costs = [pair[True] - pair[False] for pair in pairs]
    low, middle, high = statistics.quantiles(costs * (2 if len(costs) == 1 else 1))
    reported_ns = counted.total_ns[WHOLE_LAYER].sum() / counted.buckets[WHOLE_LAYER].sum()
    return MetricsRow(
        tokens=tokens,
        off_us=round(statistics.median(pair[False] for pair in pairs), 2),
        cost_us=round(middle, 2),
        cost_quartiles_us=(round(low, 2), round(high, 2)),
        outside_mean_us=round(statistics.mean(pair[True] for pair in pairs), 2),
        reported_mean_us=round(float(reported_ns) / 1e3, 2),
    )


def _soak(local: LocalRanks, layers: TimedLayers, steps: int) -> SoakResult:
    """With the exporter's thread running, as it does in a server."""
    device, timers = local.world.device, layers.timers[0]

    def memory() -> tuple[int, int]:
        free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0
        return psutil.Process().memory_info().rss, -free

    local.world.show(f"{steps} steps, to see whether memory grows")
    before = timers.read()
    exporter = Exporter(export.describe_rank(0), timers.read)
    exporter.start()
    rounds, first = -(-steps // (LAYERS * RUNS_IN_A_ROW)), memory()
    for number in range(rounds):
        if number == rounds // 10:
            first = memory()
        layers.run(True, RUNS_IN_A_ROW)
        local.meet()
    last = memory()
    exporter.stop(wait=True)
    counted = int(timers.read().since(before).buckets[WHOLE_LAYER].sum())
    return SoakResult(
        rounds * LAYERS * RUNS_IN_A_ROW, counted, last[0] - first[0], last[1] - first[1]
    )

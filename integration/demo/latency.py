"""Scrapes /metrics once a server is at rest, and reads the plugin's histogram from that."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families

from ep_plugin.metrics.catalogue import LAST_EXPORT, LAST_PROGRESS, STALL
from ep_plugin.metrics.exporter import INTERVAL_S

NAME = "ep_plugin_phase_duration_seconds"
QUIET_S = 3 * INTERVAL_S  # a step must span two readings to show as a stall
GIVE_UP_S = 300


@dataclass(frozen=True)
class Histogram:
    cumulative: dict[float, float]  # upper edge in seconds -> observations up to it

    @property
    def count(self) -> int:
        return int(self.cumulative[float("inf")])

    def since(self, earlier: "Histogram") -> "Histogram":
        return Histogram({le: n - earlier.cumulative[le] for le, n in self.cumulative.items()})

    def quantile(self, q: float) -> float:
        """Interpolated within a bucket, as PromQL's histogram_quantile() does."""
        wanted, lower, below = q * self.count, 0.0, 0.0
        for upper, upto in sorted(self.cumulative.items())[:-1]:
            if upto >= wanted and upto > below:
                return lower + (upper - lower) * (wanted - below) / (upto - below)
            lower, below = upper, upto
        return lower


def parse(scrape: str) -> dict[tuple[int, str], Histogram]:
    """By rank and phase, summed over the batch classes."""
    found: dict[tuple[int, str], Counter[float]] = defaultdict(Counter)
    for family in text_string_to_metric_families(scrape):
        for name, labels, value, *_ in family.samples:
            if name == f"{NAME}_bucket":
                found[int(labels["ep_rank"]), labels["phase"]][float(labels["le"])] += int(value)
    return {key: Histogram(dict(buckets)) for key, buckets in found.items()}


def settled(get: Callable[[str], str], ranks: int = 0) -> str:
    """A scrape that holds all earlier work and at least that many ranks, once none takes any more
    steps. vLLM's DP engines go on with dummy steps after an answer, for seconds on a busy CPU."""
    called = time.time()
    while True:
        at_rest = _at_rest(scrape := get("/metrics"), called)
        if len(at_rest) >= ranks and all(at_rest.values()):
            return scrape
        if time.time() > called + GIVE_UP_S:
            raise TimeoutError(f"after {GIVE_UP_S} s, not all ranks are at rest: {at_rest}")
        time.sleep(INTERVAL_S / 2)


def _at_rest(scrape: str, since: float) -> dict[str, bool]:
    ranks: dict[str, dict[str, float]] = defaultdict(dict)
    for family in text_string_to_metric_families(scrape):
        if family.name in (LAST_EXPORT.name, LAST_PROGRESS.name, STALL.name):
            for sample in family.samples:
                ranks[sample.labels["ep_rank"]][family.name] = sample.value
    return {
        rank: not gauges[STALL.name]
        and gauges[LAST_EXPORT.name] >= max(since, gauges[LAST_PROGRESS.name]) + QUIET_S
        for rank, gauges in ranks.items()
    }

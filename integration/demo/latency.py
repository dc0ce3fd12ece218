"""Reads the plugin's histogram from a scrape of /metrics."""

import time
from collections import Counter, defaultdict
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families

from integration.demo.server import Server

NAME = "ep_plugin_phase_duration_seconds"
VISIBLE_WITHIN_S = 5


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


def settled(server: Server) -> dict[tuple[int, str], Histogram]:
    """The histograms, once all that ran before this call has had its time to appear."""
    time.sleep(VISIBLE_WITHIN_S)
    return parse(server.get("/metrics"))

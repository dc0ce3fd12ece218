"""Whether a run is like real serving. One whose tokens share a few experts reads few weights."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families

from ep_plugin.metrics.catalogue import PER_EXPERT_TOKENS

LEAST_EXPERTS = 0.75
LEAST_DISTINCT = 0.5
MOST_GAP = 0.25  # servers with unrelated weights are about 1 apart


@dataclass(frozen=True)
class Validity:
    experts: int
    effective_experts: float
    distinct_tokens: float  # the least of any batch
    gaps_to_stock: dict[str, float]  # by server

    def problems(self) -> list[str]:
        found = []
        if self.effective_experts < LEAST_EXPERTS * self.experts:
            found.append(
                f"the routing is not spread: one layer's load is that of "
                f"{self.effective_experts:.1f} of its {self.experts} experts"
            )
        if self.distinct_tokens < LEAST_DISTINCT:
            found.append(
                f"concurrent requests decode the same tokens: {self.distinct_tokens:.0%} differ"
            )
        return found + [
            f"{name} does not answer as stock does: its log-probabilities are {gap:.2f} away"
            for name, gap in self.gaps_to_stock.items()
            if not gap <= MOST_GAP
        ]


def effective_experts(scrape: str) -> float:
    """In the worst layer, the number of evenly used experts among which two tokens would meet as
    often. Zero if nothing was counted."""
    layers: dict[str, Counter[str]] = defaultdict(Counter)
    for family in text_string_to_metric_families(scrape):
        for name, labels, value, *_ in family.samples:
            if name == PER_EXPERT_TOKENS.name:
                layers[labels["layer"]][labels["expert"]] += int(value)
    return min(
        (load.total() ** 2 / max(1, sum(n * n for n in load.values())) for load in layers.values()),
        default=0.0,
    )


def distinct_tokens(answers: Sequence[Sequence[int]]) -> float:
    """The mean share of different tokens among those at one position of a batch's answers."""
    return statistics.fmean(len(set(step)) / len(step) for step in zip(*answers, strict=True))


def median_gap(ours: Sequence[float], theirs: Sequence[float]) -> float:
    return statistics.median(abs(a - b) for a, b in zip(ours, theirs, strict=True))

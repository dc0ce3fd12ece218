"""What each rank last exported, from the text of one scrape."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from ep_plugin.metrics import catalogue as m
from ep_plugin.tools.http import GIVE_THE_PORT, RequestError

MOST_RANKS = 2**16

QUANTILES = m.PHASE_LATENCY.name
CALLS, SECONDS = f"{QUANTILES}_count", f"{QUANTILES}_sum"

# The series that are read, with the labels that tell a rank's apart.
_PLAIN = (m.PEER_WAIT, m.TOKENS, m.EXPERT_TOKENS, m.INVALID_IDS, m.NONFINITE, m.TIMEOUTS)
_COUNTERS = {metric.name: metric.labels for metric in _PLAIN}
_COUNTERS |= dict.fromkeys((CALLS, SECONDS), m.PHASE_LATENCY.labels)
_GAUGES = (QUANTILES, m.LAST_EXPORT.name, m.STALL.name, m.LATE.name, m.INFO.name)
_PREFIXES = tuple(f"{name}{{" for name in (*_COUNTERS, *_GAUGES))

Series = tuple[str, ...]  # a name, and the values of its labels


@dataclass
class RankReading:
    rank: int
    model: str
    engine: str
    stage: str  # of a pipeline, or empty
    exported_at: float = math.nan  # by the clock of the rank's own host
    stall_s: float = 0.0
    late: dict[int, tuple[float, str]] = field(default_factory=dict)  # seconds and place, by rank
    group_size: int = 0
    layers: int = 0  # of this rank, if it says
    info: dict[str, str] = field(default_factory=dict)
    counters: dict[Series, float] = field(default_factory=dict)
    quantiles: dict[tuple[str, str, float], float] = field(default_factory=dict)

    def add(self, sample: Sample) -> None:
        name, labels, value = sample.name, sample.labels, float(sample.value)
        if not math.isfinite(value):  # a quantile of an empty window
            return
        if name == m.PEER_WAIT.name:
            self.counters[name, str(int(labels["peer"]))] = value
        elif name in _COUNTERS:
            self.counters[name, *(labels[label] for label in _COUNTERS[name])] = value
        elif name == QUANTILES:
            self.quantiles[labels["phase"], labels["batch"], float(labels["quantile"])] = value
        elif name == m.LAST_EXPORT.name:
            self.exported_at = value
        elif name == m.STALL.name:
            self.stall_s = value
        elif name == m.LATE.name:
            self.late[int(labels["peer"])] = value, labels["place"]
        else:
            self.info, self.group_size = labels, int(labels["ranks"])
            self.layers = int(labels.get("layers", 0))
            if not 0 < self.group_size <= MOST_RANKS:
                raise ValueError(f"no group has {self.group_size} ranks")


def parse(text: str) -> list[RankReading]:
    # The parser is slow, and most lines are histogram buckets. Only a line feed ends a line.
    lines = text.split("\n")
    wanted = "\n".join(line for line in lines if line.startswith(_PREFIXES))
    readings: dict[tuple[int, str, str, str], RankReading] = {}
    try:
        families = text_string_to_metric_families(wanted)
        for sample in (sample for family in families for sample in family.samples):
            labels, stage = sample.labels, sample.labels.get(m.STAGE_LABEL, "")
            key = int(labels["ep_rank"]), labels["model_name"], labels["engine"], stage
            readings.setdefault(key, RankReading(*key)).add(sample)
    except (ValueError, LookupError) as error:
        raise RequestError(
            f"has ep-plugin metrics that cannot be read ({type(error).__name__}: "
            f"{str(error)[:80]}). Use the server's version of ep-plugin."
        ) from None
    if dated := [reading for reading in readings.values() if math.isfinite(reading.exported_at)]:
        return dated
    raise RequestError(_why_no_ranks(lines))


def by_label(values: dict[Series, float], *prefix: str) -> dict[str, float]:
    """Sums the series that start with `prefix`, by the label that follows it."""
    sums: dict[str, float] = defaultdict(float)
    for series, value in values.items():
        if series[: len(prefix)] == prefix:
            sums[series[len(prefix)]] += value
    return dict(sums)


def _why_no_ranks(lines: list[str]) -> str:
    if any(line.startswith("ep_plugin_") for line in lines):
        return f"has no {m.LAST_EXPORT.name}. Use the server's version of ep-plugin."
    if any(line.startswith(("vllm:", "# HELP vllm:")) for line in lines):
        return (
            "is a vLLM without ep-plugin's metrics. Serve with --additional-config "
            "'{\"ep_plugin\": {}}' and metrics on, and run `ep-plugin doctor` on its host."
        )
    if any(line.startswith("# TYPE ") for line in lines):
        return f"has metrics, but none of vLLM or ep-plugin. {GIVE_THE_PORT}"
    return f"does not answer with Prometheus metrics. {GIVE_THE_PORT}"

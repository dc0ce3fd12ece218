"""Follows each rank from scrape to scrape, and turns its counters into rates."""

from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from ep_plugin.errors import InputError
from ep_plugin.tools.top.readings import RankReading, Series

SILENT_AFTER_S = 4.0  # a healthy rank exports each second


@dataclass(frozen=True)
class Trend:
    reading: RankReading  # the latest
    state: Literal["measured", "measuring", "silent"]
    rates: dict[Series, float]  # per second; empty unless measured


class History:
    def __init__(self, window_s: float) -> None:
        self._window_s = window_s
        # A rank's distinct readings, each with the time at which it was first seen here.
        self._seen: dict[int, deque[tuple[float, RankReading]]] = {}

    def update(self, readings: Iterable[RankReading], now: float) -> list[Trend]:
        """A rank that is absent is forgotten, since what returns may be another process."""
        latest = _one_for_each_rank(readings)
        self._seen = {rank: self._seen.get(rank, deque()) for rank in latest}
        return [self._follow(latest[rank], now) for rank in sorted(latest)]

    def _follow(self, reading: RankReading, now: float) -> Trend:
        seen = self._seen[reading.rank]
        if seen and _restarted(seen[-1][1], reading):
            seen.clear()
        if not seen or reading.exported_at > seen[-1][1].exported_at:
            seen.append((now, reading))
        while len(seen) > 2 and seen[1][0] <= now - self._window_s:
            seen.popleft()

        if now - seen[-1][0] >= SILENT_AFTER_S:
            return Trend(reading, "silent", {})
        if len(seen) == 1:
            return Trend(reading, "measuring", {})
        first = seen[0][1]
        seconds = reading.exported_at - first.exported_at
        rates = {
            series: (value - first.counters.get(series, 0)) / seconds
            for series, value in reading.counters.items()
        }
        return Trend(reading, "measured", rates)


def measured_stages(trends: Iterable[Trend]) -> list[list[Trend]]:
    """The ranks that have rates. In a pipeline, only those of one stage can be compared."""
    stages: dict[str, list[Trend]] = defaultdict(list)
    for trend in trends:
        if trend.state == "measured":
            stages[trend.reading.stage].append(trend)
    return list(stages.values())


def _restarted(before: RankReading, after: RankReading) -> bool:
    return after.exported_at < before.exported_at or any(
        after.counters.get(series, 0) < value for series, value in before.counters.items()
    )


def _one_for_each_rank(readings: Iterable[RankReading]) -> dict[int, RankReading]:
    latest: dict[int, RankReading] = {}
    for reading in sorted(readings, key=lambda reading: reading.exported_at):
        other = latest.get(reading.rank, reading)
        if (other.model, other.engine) != (reading.model, reading.engine):
            raise InputError(
                f"rank {reading.rank} is in engine {other.engine!r} of {other.model!r}, and in "
                f"engine {reading.engine!r} of {reading.model!r}. Give the hosts of one group."
            )
        latest[reading.rank] = reading
    return latest

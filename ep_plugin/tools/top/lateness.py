"""Who waits, and for whom. All figures are shares of wall time."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Literal

from ep_plugin.metrics.catalogue import PEER_WAIT
from ep_plugin.tools.top.history import Trend, measured_stages
from ep_plugin.tools.top.readings import CALLS, SECONDS, by_label

# Some rank always comes last. It is late if the others lose this much to it, and that is so many
# times what they lose to the next.
MATERIAL_SHARE = 0.2
DOMINANCE = 2.0

Basis = Literal["measured", "inferred"]


@dataclass(frozen=True)
class Lateness:
    basis: Basis | None = None  # None if there is nothing to compare
    waiting: dict[int, float] = field(default_factory=dict)  # by the rank that waits
    late_rank: int | None = None
    share: float | None = None  # that the others wait for the late rank


def judge(trends: Sequence[Trend]) -> Lateness:
    each = [_judge_stage(stage) for stage in measured_stages(trends)]
    worst = max(each, key=lambda one: (one.share or 0, bool(one.basis)), default=Lateness())
    return replace(worst, waiting={r: share for one in each for r, share in one.waiting.items()})


def _judge_stage(measured: Sequence[Trend]) -> Lateness:
    waits = {trend.reading.rank: by_label(trend.rates, PEER_WAIT.name) for trend in measured}
    return _from_waits(waits) if any(waits.values()) else _from_phases(measured)


def _from_waits(waits: dict[int, dict[str, float]]) -> Lateness:
    waiting = {rank: sum(by_rank.values()) for rank, by_rank in waits.items()}
    if len(waits) < 2:  # the others may wait as long for this one
        return Lateness(None, waiting)
    ranks = {*waits, *(int(other) for by_rank in waits.values() for other in by_rank)}
    lost_to = {
        other: fmean([by[str(other)] for by in waits.values() if str(other) in by] or [0])
        for other in ranks
    }
    worst, second, *_ = sorted(ranks, key=lambda other: -lost_to[other])
    if lost_to[worst] >= max(MATERIAL_SHARE, DOMINANCE * lost_to[second]):
        return Lateness("measured", waiting, worst, lost_to[worst])
    return Lateness("measured", waiting)


def _from_phases(trends: Sequence[Trend]) -> Lateness:
    """The rank that comes last finds the others there, so its dispatch and combine are shortest.

    Times are compared per call. The ranks make the same calls, but their windows are up to a
    second apart, which would look like waiting whenever traffic starts or stops.
    """
    per_call, call_rates = {}, []
    for trend in trends:
        seconds = by_label(trend.rates, SECONDS)
        if calls := by_label(trend.rates, CALLS).get("dispatch"):
            exchange = seconds.get("dispatch", 0) + seconds.get("combine", 0)
            per_call[trend.reading.rank] = exchange / calls
            call_rates.append(calls)
    if len(per_call) < 2:
        return Lateness()
    shortest, *others = sorted(per_call, key=lambda rank: per_call[rank])
    waiting = {rank: (per_call[rank] - per_call[shortest]) * min(call_rates) for rank in per_call}
    if waiting[others[0]] >= MATERIAL_SHARE:
        return Lateness("inferred", waiting, shortest, fmean(waiting[rank] for rank in others))
    return Lateness("inferred", waiting)

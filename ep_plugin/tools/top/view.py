"""The state of a group at one moment, which is also the JSON document."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal

import msgspec

from ep_plugin.abi import PHASES
from ep_plugin.metrics import catalogue as m
from ep_plugin.tools.top.history import Trend, measured_stages
from ep_plugin.tools.top.lateness import Basis, judge
from ep_plugin.tools.top.readings import CALLS, by_label

STALLED_AFTER_S = 2.0  # progress is sampled, so a shorter stall may be none

State = Literal["active", "idle", "stalled", "silent", "measuring"]


class Latency(msgspec.Struct):
    p50_s: float | None
    p99_s: float | None


class RankRow(msgspec.Struct):
    rank: int
    engine: str
    state: State
    phases: dict[str, Latency]
    calls_per_s: float | None
    tokens_per_s: float | None
    load_share: float | None
    wait_share: float | None
    stall_s: float
    invalid_ids: int
    nonfinite_outputs: int
    timeouts: int


class HoldUp(msgspec.Struct):
    """A rank because of which the group makes no progress at all."""

    rank: int
    seconds: float
    place: str


class View(msgspec.Struct):
    ok: bool
    error: str | None
    late_rank: int | None
    late_share: float | None
    late_basis: Basis | None
    held_up_by: list[HoldUp]
    model: str | None
    transport: str | None
    wire: str | None
    group_size: int
    missing_ranks: list[int]
    batch: str | None
    imbalance: float | None
    ranks: list[RankRow]


def make_view(trends: Sequence[Trend], errors: Sequence[str], batch: str | None) -> View:
    """`batch` is the class whose quantiles are shown, or None for the busiest."""
    batch = batch or _busiest_batch(trends)
    lateness = judge(trends)
    readings = [trend.reading for trend in trends]
    stages = [_load_shares(stage) for stage in measured_stages(trends)]
    shares = {rank: share for stage in stages for rank, share in stage.items()}
    size = max((reading.group_size for reading in readings), default=0)
    heard = [trend.reading for trend in trends if trend.state != "silent"]
    late = {rank: hold for reading in heard for rank, hold in reading.late.items()}
    return View(
        ok=not errors,
        error=" ".join(errors) or None,
        late_rank=lateness.late_rank,
        late_share=lateness.share,
        late_basis=lateness.basis,
        held_up_by=[HoldUp(rank, *late[rank]) for rank in sorted(late)],
        model=_distinct([reading.model for reading in readings]),
        transport=_distinct([reading.info.get("transport") for reading in readings]),
        wire=_distinct([reading.info.get("wire") for reading in readings]),
        group_size=size,
        missing_ranks=sorted(set(range(size)) - {reading.rank for reading in readings}),
        batch=batch,
        imbalance=max(
            (share * len(stage) for stage in stages for share in stage.values()), default=None
        ),
        ranks=[_row(trend, batch, shares, lateness.waiting) for trend in trends],
    )


def _load_shares(stage: Sequence[Trend]) -> dict[int, float]:
    loads = {t.reading.rank: sum(by_label(t.rates, m.EXPERT_TOKENS.name).values()) for t in stage}
    total = sum(loads.values())
    return {rank: load / total for rank, load in loads.items()} if total else {}


def _layers(trend: Trend) -> int:
    """The stages of a pipeline have different ones."""
    reading = trend.reading
    return max(reading.layers, len(by_label(reading.counters, m.EXPERT_TOKENS.name)), 1)


def _row(
    trend: Trend,
    batch: str | None,
    shares: dict[int, float],
    waiting: dict[int, float],
) -> RankRow:
    reading, measured = trend.reading, trend.state == "measured"
    calls = by_label(trend.rates, CALLS).get("experts", 0.0)
    # A token is counted in each layer that it passes.
    tokens = trend.rates.get((m.TOKENS.name,), 0.0) / _layers(trend)
    quantiles = {} if trend.state == "silent" else reading.quantiles
    phases: dict[str, Latency] = {
        phase: Latency(*(quantiles.get((phase, batch or "", q)) for q in (0.5, 0.99)))
        for phase in PHASES
        if phase in by_label(reading.counters, CALLS)
    }
    return RankRow(
        rank=reading.rank,
        engine=reading.engine,
        state=_state(trend, calls),
        phases=phases,
        calls_per_s=calls if measured else None,
        tokens_per_s=tokens if measured else None,
        load_share=shares.get(reading.rank),
        wait_share=waiting.get(reading.rank),
        stall_s=reading.stall_s,
        invalid_ids=int(reading.counters.get((m.INVALID_IDS.name,), 0)),
        nonfinite_outputs=int(reading.counters.get((m.NONFINITE.name,), 0)),
        timeouts=int(reading.counters.get((m.TIMEOUTS.name,), 0)),
    )


def _state(trend: Trend, calls: float) -> State:
    if trend.state != "silent" and trend.reading.stall_s >= STALLED_AFTER_S:
        return "stalled"
    if trend.state != "measured":
        return trend.state
    return "active" if calls else "idle"


def _busiest_batch(trends: Sequence[Trend]) -> str | None:
    """Of those that have quantiles: by the calls now, and on an idle server by all so far."""
    now: Counter[str] = Counter()
    ever: Counter[str] = Counter()
    for trend in trends:
        now.update(by_label(trend.rates, CALLS, "experts"))
        ever.update(by_label(trend.reading.counters, CALLS, "experts"))
    batches = {batch for trend in trends for _, batch, _ in trend.reading.quantiles}
    return max(sorted(batches), key=lambda batch: (now[batch], ever[batch]), default=None)


def _distinct(values: Sequence[str | None]) -> str | None:
    return ", ".join(dict.fromkeys(filter(None, values))) or None

"""One rank's figures as lines of Prometheus's text format.

A worker writes these itself. Through prometheus_client a scrape of eight ranks takes hundreds of
milliseconds, during which the API server holds its interpreter's lock and sends no token.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from prometheus_client.utils import floatToGoString

from ep_plugin.abi import PHASES, WHOLE_LAYER, Phase
from ep_plugin.metrics import catalogue as m
from ep_plugin.metrics.counters import BATCHES, EDGES_NS, Counters
from ep_plugin.metrics.routes import ROUTES
from ep_plugin.metrics.window import QUANTILES

# Up to 33.6 s, which is past the default silence timeout.
PHASE_EDGES_NS = [4000 << doublings for doublings in range(24)]
LAYER_EDGES_NS = PHASE_EDGES_NS[2:]


@dataclass(frozen=True)
class Rank:
    """What is known of a rank once its model is loaded."""

    labels: Mapping[str, str]  # catalogue.RANK_LABELS, and perhaps STAGE_LABEL
    info: Mapping[str, str]
    phases: Sequence[Phase]
    layers: Mapping[int, Mapping[int, int]]  # for each, its local places and their expert ids
    # Those that a wait can be blamed on: each one's number in the transport, and its label.
    peers: Mapping[int, int] = field(default_factory=dict)
    profile_statuses: Sequence[Mapping[str, str]] = field(default_factory=tuple)
    buffer_bytes: int = 0
    per_layer: bool = False
    per_expert: bool = False
    unseen: Sequence[m.Metric] = ()  # that nothing counts here, and that are left out


class Reading(NamedTuple):
    counters: Counters
    quantiles: NDArray[np.float64]  # [phase, batch, quantile]
    last_progress: float
    stall_s: float
    timeouts: int
    now: float
    late: Sequence[tuple[int, float, str]] = ()  # rank, seconds and place


Values = Callable[[Reading], ArrayLike]
Row = tuple[str, Mapping[str, object]]  # a suffix for the name, and labels


class Page:
    """Names and labels are spelled once, so that a refresh takes little of the worker's time."""

    def __init__(self, rank: Rank, routes: Sequence[int]) -> None:
        self.rank, self.routes = rank, routes
        self._parts: list[tuple[str, list[str], Values]] = []
        self._add_times()
        self._add_work()
        self._add_health()

    def render(self, reading: Reading) -> dict[str, str]:
        """Each metric's lines, by its name."""
        page = {
            name: "".join(
                f"{start}{value if value == value else 'NaN'}\n"
                for start, value in zip(starts, np.ravel(values(reading)).tolist(), strict=True)
            )
            for name, starts, values in self._parts
        }
        if reading.late:
            page[m.LATE.name] = "".join(
                f"{self._start(m.LATE.name, {'peer': peer, 'place': place})}{seconds}\n"
                for peer, seconds, place in reading.late
            )
        return page

    def _add_times(self) -> None:
        rank = self.rank
        timed = [PHASES.index(phase) for phase in rank.phases]
        series = _grid(phase=rank.phases, batch=BATCHES)
        self._add_histogram(m.PHASE_DURATION, series, timed, PHASE_EDGES_NS)
        self._add_histogram(m.LAYER_DURATION, _grid(batch=BATCHES), [WHOLE_LAYER], LAYER_EDGES_NS)
        self._add_distribution(
            m.PHASE_LATENCY, series, [("", {"quantile": q}) for q in QUANTILES], timed,
            lambda r: r.quantiles[timed],
        )  # fmt: skip
        peers, layers = list(rank.peers), list(rank.layers)
        self._add(m.PEER_WAIT, _grid(peer=rank.peers.values()), lambda r: r.counters.wait_s[peers])
        if rank.per_layer:
            rows = _grid(layer=layers, phase=rank.phases)
            cells = np.ix_(layers, timed)
            self._add(m.PER_LAYER_SECONDS, rows, lambda r: r.counters.layer_ns[cells] / 1e9)
            rows = _grid(layer=layers)
            self._add(m.PER_LAYER_CALLS, rows, lambda r: r.counters.layer_calls[layers])

    def _add_work(self) -> None:
        rank, routes = self.rank, list(self.routes)
        layers = list(rank.layers)
        self._add(m.TOKENS, [{}], lambda r: r.counters.tokens)
        self._add(m.EXPERT_TOKENS, _grid(layer=layers), lambda r: r.counters.expert_tokens[layers])
        if "dispatch" in rank.phases:
            rows = _grid(phase=("dispatch", "combine"))
            self._add(m.SENT_BYTES, rows, lambda r: r.counters.sent_bytes)
        rows = [{"route": ROUTES[i].name, "reason": ROUTES[i].reason} for i in routes]
        self._add(m.ROUTES, rows, lambda r: r.counters.routes[routes])
        if rank.per_expert:
            cells = [(layer, place) for layer in layers for place in rank.layers[layer]]
            rows = [{"layer": layer, "expert": rank.layers[layer][at]} for layer, at in cells]
            index = tuple(np.array(cells, dtype=int).reshape(-1, 2).T)
            self._add(m.PER_EXPERT_TOKENS, rows, lambda r: r.counters.per_expert[index])

    def _add_health(self) -> None:
        rank = self.rank
        self._add(m.INVALID_IDS, [{}], lambda r: r.counters.invalid_ids)
        self._add(m.NONFINITE, [{}], lambda r: r.counters.nonfinite)
        self._add(m.TIMEOUTS, [{}], lambda r: r.timeouts)
        self._add(m.LAST_PROGRESS, [{}], lambda r: r.last_progress)
        self._add(m.STALL, [{}], lambda r: r.stall_s)
        self._add(m.LAST_EXPORT, [{}], lambda r: r.now)
        self._add(m.BUFFER_BYTES, [{}], lambda _: rank.buffer_bytes)
        self._add(m.INFO, [rank.info], lambda _: 1)
        statuses = rank.profile_statuses
        self._add(m.PROFILE_STATUS, statuses, lambda _: [1] * len(statuses))

    def _add_histogram(
        self, metric: m.Metric, series: list[dict[str, Any]], timed: list[int], edges: list[int]
    ) -> None:
        places = [*EDGES_NS.searchsorted(edges), -1]
        bounds = [*(floatToGoString(ns / 1e9) for ns in edges), "+Inf"]
        self._add_distribution(
            metric, series, [("_bucket", {"le": le}) for le in bounds], timed,
            lambda r: r.counters.buckets[timed].cumsum(axis=-1)[..., places],
        )  # fmt: skip

    def _add_distribution(
        self,
        metric: m.Metric,
        series: list[dict[str, Any]],
        points: Sequence[Row],
        timed: list[int],
        values: Callable[[Reading], NDArray[Any]],
    ) -> None:
        def with_totals(reading: Reading) -> ArrayLike:
            counters = reading.counters
            totals = [counters.total_ns[timed] / 1e9, counters.buckets[timed].sum(axis=-1)]
            return np.dstack([values(reading), *totals])

        rows = [*points, ("_sum", {}), ("_count", {})]
        spelled = [(suffix, {**one, **more}) for one in series for suffix, more in rows]
        self._add_rows(metric, spelled, with_totals)

    def _add(
        self, metric: m.Metric, series: Iterable[Mapping[str, object]], values: Values
    ) -> None:
        self._add_rows(metric, [("", labels) for labels in series], values)

    def _add_rows(self, metric: m.Metric, rows: Sequence[Row], values: Values) -> None:
        starts = [self._start(metric.name + suffix, labels) for suffix, labels in rows]
        if starts and metric not in self.rank.unseen:
            self._parts.append((metric.name, starts, values))

    def _start(self, name: str, labels: Mapping[str, object]) -> str:
        return f"{name}{{{_spell({**self.rank.labels, **labels})}}} "


def _grid(**choices: Iterable[object]) -> list[dict[str, Any]]:
    return [dict(zip(choices, values, strict=True)) for values in product(*choices.values())]


def _spell(labels: Mapping[str, object]) -> str:
    return ",".join(f'{name}="{_escape(str(value))}"' for name, value in sorted(labels.items()))


def _escape(text: str) -> str:
    """A model's path may hold bytes that are no UTF-8, for which Prometheus drops a scrape."""
    text = text.encode(errors="replace").decode()
    return text.replace("\\", r"\\").replace("\n", r"\n").replace('"', r"\"")

"""One rank's metrics: its counters, what it learns of itself at load, and their export."""

from collections.abc import Callable, Iterable, Sequence

import torch

from ep_plugin.abi import PHASES
from ep_plugin.experts.traits import AnyExperts
from ep_plugin.health.messages import LateRank
from ep_plugin.metrics.catalogue import EXPERT_TOKENS, PER_EXPERT_TOKENS, SENT_BYTES, STAGE_LABEL
from ep_plugin.metrics.counters import Counters, layer_row
from ep_plugin.metrics.exporter import Exporter
from ep_plugin.metrics.page import Rank
from ep_plugin.ops.library import synchronize
from ep_plugin.ops.timers import Timers
from ep_plugin.options import Metrics
from ep_plugin.runtime.connect import Connection
from ep_plugin.runtime.description import EngineSpec, KeptLayer
from ep_plugin.transports.base import Transport
from ep_plugin.tuning.profile_use import ProfileUse
from ep_plugin.version import installed_version


class Telemetry:
    _timers: Timers  # made with the first layer

    def __init__(
        self, engine: EngineSpec, metrics: Metrics, late_ranks: Callable[[], Sequence[LateRank]]
    ) -> None:
        self._engine, self._metrics, self._late_ranks = engine, metrics, late_ranks
        self._layers: dict[int, dict[int, int]] = {}
        self._transports: list[Transport] = []
        self._kept: list[KeptLayer] = []
        self._uses: list[ProfileUse] = []
        self._profile = ""
        self._device_work = 0
        self._exporter: Exporter | None = None

    def add_layer(
        self, index: int, experts: AnyExperts, connection: Connection, uses: Sequence[ProfileUse]
    ) -> Timers:
        if connection.transport not in self._transports:
            self._transports.append(connection.transport)
        device, profile = experts.traits.device, connection.profile_name
        return self._add(index, device, experts.places(), profile, uses)

    def keep_layer(self, layer: KeptLayer, profile: str, uses: Sequence[ProfileUse]) -> Timers:
        self._kept.append(layer)
        return self._add(layer.index, layer.device, layer.places, profile, uses)

    def _add(
        self,
        index: int,
        device: torch.device,
        places: list[int],
        profile: str,
        uses: Sequence[ProfileUse],
    ) -> Timers:
        if not self._layers:
            # No layer has more local experts than the whole model has. A draft model might.
            self._per_expert, self._device = len(places) * self._metrics.per_expert, device
            self._timers = Timers(device, self._metrics.enabled, self._per_expert)
        held = enumerate(places)
        self._layers[layer_row(index)] = {at: e for e, at in held if 0 <= at < self._per_expert}
        self._uses += uses
        self._profile = profile or self._profile
        if self._exporter is not None:
            self._exporter.rank = self._describe()
        return self._timers

    def start(self) -> None:
        if self._exporter is None and self._metrics.enabled and self._layers:
            synchronize(self._device)  # warm-up's last kernels may still be running
            step = self._engine.activity.current_step
            self._exporter = Exporter(
                self._describe(), self._read, step, late_ranks=self._late_ranks
            )
            self._exporter.start()

    def stop(self) -> None:
        if self._exporter is not None:
            self._exporter.stop()

    def _read(self) -> Counters:
        """While the counters move, a host that waits for its GPU gets on too."""
        counters, before = self._timers.read(), self._device_work
        self._device_work = sum(counters.phase_starts.tolist()) + int(counters.ended)
        if self._device_work != before:
            self._engine.activity.note_work()
        return counters

    def _describe(self) -> Rank:
        engine, transports, kept = self._engine, self._transports, self._kept
        rank, size = engine.ranks.rank, engine.ranks.size
        carriers = [t for t in transports if "dispatch" in t.timed_phases]
        names = [t.name for t in transports] + [layer.transport or "local" for layer in kept]
        unseen = [] if carriers else [SENT_BYTES]
        if not transports and not any(layer.shows_load for layer in kept):
            unseen += [EXPERT_TOKENS, PER_EXPERT_TOKENS]
        info = {
            "version": installed_version(),
            "ranks": str(size),
            "layers": str(len(self._layers)),
            "transport": _each_once(names),
            "wire": _each_once(t.shape.wire for t in carriers),
            "profile": self._profile,
            "source": _each_once(use.source for use in self._uses),
        }
        statuses = {tuple(_status(self._profile, use).items()): None for use in self._uses}
        members = engine.own_stage.members
        blames = any(transport.blames_peers for transport in transports)
        labels = {
            "model_name": engine.model_name,
            "engine": str(engine.index),
            "ep_rank": str(rank),
        }
        if engine.stage is not None:
            labels[STAGE_LABEL] = str(engine.stage.number)
        return Rank(
            labels=labels,
            info=info,
            phases=PHASES if carriers or any(k.phases_apart for k in kept) else ("experts",),
            layers=dict(sorted(self._layers.items())),
            peers={at: other for at, other in enumerate(members) if blames and other != rank},
            profile_statuses=[dict(status) for status in statuses],
            buffer_bytes=sum(transport.buffer_bytes for transport in transports),
            per_layer=self._metrics.per_layer,
            per_expert=self._metrics.per_expert,
            unseen=unseen,
        )


def _each_once(words: Iterable[str]) -> str:
    return ",".join(dict.fromkeys(words))


def _status(profile: str, use: ProfileUse) -> dict[str, str]:
    return {
        "family": use.key.family,
        "capacity": str(use.key.capacity),
        "profile": profile,
        "outcome": use.outcome,
        "source": use.source,
        "differing": ",".join(use.differing),
        "capacities": ",".join(map(str, use.capacities)),
    }

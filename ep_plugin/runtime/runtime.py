"""What the layers of one rank share: transports, launch settings, the heartbeat and the metrics."""

import logging
from dataclasses import replace

import torch

from ep_plugin.experts.traits import AnyExperts
from ep_plugin.health.heartbeat import Heartbeat
from ep_plugin.health.messages import Call
from ep_plugin.layer import RoutedLayer
from ep_plugin.ops import extension, wgmma
from ep_plugin.ops.device import describe
from ep_plugin.options import Options
from ep_plugin.ranks import Ranks
from ep_plugin.runtime.connect import Connection, connect
from ep_plugin.runtime.description import EngineSpec, LayerSpec
from ep_plugin.runtime.profiles.files import profile_path
from ep_plugin.runtime.profiles.selection import select_profile
from ep_plugin.runtime.self_check import self_check
from ep_plugin.runtime.telemetry import Telemetry
from ep_plugin.runtime.tuned_tiles import in_rows, prove_tiles
from ep_plugin.transports.base import NO_DEADLINE, Transport
from ep_plugin.tuning.profile_use import ExpertKey, ProfileUse, choose
from ep_plugin.tuning.settings import TileSpan

Spans = tuple[TileSpan, ...]

_SET_UP = "the plugin's set-up"  # in which a rank compiles, checks itself and meets the others

logger = logging.getLogger(__name__)


class Runtime:
    """All ranks make theirs together, before they read any weight, and then make the same calls in
    the same order."""

    def __init__(self, engine: EngineSpec, options: Options) -> None:
        self.activity = engine.activity
        self._engine, self._options = engine, options
        self._connections: dict[object, Connection] = {}
        self._checked: dict[object, Spans] = {}
        self._announced: set[object] = set()
        self._profile_checked = self._stopped = False
        with self.activity.during(_SET_UP, "start-up"):
            self._heartbeat = Heartbeat(
                engine.ranks, engine.timeouts, self._sample, engine.role, engine.policy
            )
        self._telemetry = Telemetry(engine, options.metrics_settings, lambda: self._heartbeat.late)

    def check_profile(self, dispatches: bool) -> None:
        """An engine calls this as it builds a layer, so that a bad file costs no weight loading."""
        if not self._profile_checked:
            with self.activity.during(_SET_UP, "start-up"):
                select_profile(self._options, self._ranks(dispatches))
            self._profile_checked = True

    def add_layer(self, layer: LayerSpec, experts: AnyExperts) -> RoutedLayer:
        """Connects the layer, compiles its kernels and checks it, unless a like one came before.
        An engine calls this before it sizes its KV cache, since the buffers are made here."""
        with self.activity.during(_SET_UP, "start-up"):
            connection = self._connect(layer, experts)
            variant = (connection.transport, experts.traits)
            uses: tuple[ProfileUse, ...] = ()
            if variant not in self._checked:
                uses = self._use_profile(connection, experts)
                spans = tuple(span for use in uses for span in use.tiles)
                self._checked[variant] = self._prove(layer, experts, connection.transport, spans)
            timers = self._telemetry.add_layer(layer.index, experts, connection, uses)
        return RoutedLayer(layer.index, connection.transport, timers, self._checked[variant])

    def start_metrics(self) -> None:
        """Counting starts here, so an engine calls it when its warm-up has ended."""
        self._telemetry.start()

    def stop(self, wait: bool = True) -> None:
        """Tells the other ranks not to miss this one, and ends the metrics."""
        self._stopped = True
        self._heartbeat.close(wait)
        self._telemetry.stop()

    def close(self) -> None:
        """Also frees the buffers. All ranks call it, with no step under way."""
        try:
            with self.activity.during("the plugin's shutdown", "wait"):
                for connection in self._connections.values():
                    connection.transport.close()
        finally:
            self.stop()

    def _sample(self) -> tuple[bool, Call | None]:
        if self._stopped:
            return False, None
        serving = self._engine.is_ready() and not self.activity.is_slow()
        return serving, self.activity.current_call() or self._engine.feeder_call()

    def _ranks(self, dispatches: bool) -> Ranks | None:
        return self._engine.ranks if dispatches else None

    def _connect(self, layer: LayerSpec, experts: AnyExperts) -> Connection:
        engine, ranks, held = self._engine, self._ranks(layer.dispatches), experts.held()
        fp8_experts = self._options.wire == "auto" and experts.traits.input_encoding is not None
        key = (layer.shape, tuple(held), fp8_experts)
        is_new = (key, layer.weights) not in self._announced
        if is_new and ranks is not None:
            ranks.agree({**engine.facts, "weights": layer.weights})
        if key not in self._connections:
            deadline = replace(NO_DEADLINE, policy=engine.policy)
            self._connections[key] = connection = connect(
                self._options, layer.shape, experts.traits.device, ranks, held, deadline,
                fp8_experts, invariant=engine.batch_invariant, wording=engine.wording,
            )  # fmt: skip
            self._heartbeat.watch(connection.transport.position)
        if is_new and engine.ranks.rank == 0:
            self._announce(layer, experts, self._connections[key])
        self._announced.add((key, layer.weights))
        return self._connections[key]

    def _use_profile(self, connection: Connection, experts: AnyExperts) -> tuple[ProfileUse, ...]:
        """Also says in the log what became of the profile."""
        profile, transport, wording = connection.profile, connection.transport, self._engine.wording
        known, no_tiles = experts.traits, experts.why_no_tiles(transport.shape.dtype, wording)
        key = ExpertKey(known.num_global, known.inner, known.format)
        uses = choose(self._options, connection.tiers, transport.plans, profile, key, no_tiles)
        for use in uses:
            if use not in self._announced and profile is not None and self._engine.ranks.rank == 0:
                logger.log(logging.WARNING if use.differing else logging.INFO, "ep-plugin: %s", use)
            self._announced.add(use)
        return uses

    def _prove(
        self, layer: LayerSpec, experts: AnyExperts, transport: Transport, spans: Spans
    ) -> Spans:
        """Compiles the experts' kernels and checks the layer. Gives the tilings that passed."""
        engine, ranks = self._engine, self._ranks(layer.dispatches)
        shape, buffers, size = transport.shape, transport.buffers(), ranks.size if ranks else 1
        replay, index, wording = engine.replays_graphs, layer.index, engine.wording
        experts.compile(shape.dtype, shape.topk, size * shape.capacity, buffers, size, shape.fp8)
        self_check(index, experts, transport, ranks, replay, engine.batch_invariant, wording)
        if self._options.profile is not None:
            file = profile_path(self._options.profile)
            prove_tiles(index, experts, spans, transport, ranks, file, wording)
        return tuple(in_rows(span, size) for span in spans)

    def _announce(self, layer: LayerSpec, experts: AnyExperts, connection: Connection) -> None:
        known = experts.traits
        kernels = extension.load().BACKEND if known.device.type == "cuda" else "reference"
        gpu, metrics = describe(known.device), self._options.metrics_settings.enabled
        share = f"{known.num_local} of {layer.shape.num_experts} on each rank"
        logger.info(
            f"ep-plugin: {connection} experts={known.owner} ({layer.weights}, {share}"
            f"{layer.reason and f'; {layer.reason}'}) kernels={kernels} ({gpu.arch}) "
            f"capacity={layer.shape.capacity} metrics={'on' if metrics else 'off'}"
        )
        if gpu.sm == 90 and known.format in wgmma.FORMATS and not wgmma.is_built():
            logger.warning("ep-plugin: %s. %s", wgmma.NOT_BUILT, wgmma.TO_BUILD)
        if torch.version.hip:
            logger.warning("ep-plugin: this release has never run on an AMD GPU; check its output.")

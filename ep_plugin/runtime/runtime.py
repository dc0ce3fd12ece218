"""What the layers of one rank share: transports, launch settings, the heartbeat and the metrics."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace

import torch
from msgspec.structs import replace as replace_fields

from ep_plugin.errors import LoadError
from ep_plugin.experts.traits import AnyExperts
from ep_plugin.formats import WeightFormat
from ep_plugin.health.heartbeat import Heartbeat
from ep_plugin.health.messages import Call
from ep_plugin.layer import RoutedLayer
from ep_plugin.ops import extension, wgmma
from ep_plugin.ops.device import describe
from ep_plugin.ops.meter import Meter
from ep_plugin.options import Options
from ep_plugin.ranks import Ranks
from ep_plugin.runtime.connect import Connection, agree_on_options, connect, layer_of
from ep_plugin.runtime.description import EngineSpec, KeptLayer, LayerSpec
from ep_plugin.runtime.planning import check_kept, plan
from ep_plugin.runtime.profiles.files import profile_path
from ep_plugin.runtime.profiles.selection import select_profile
from ep_plugin.runtime.self_check import self_check
from ep_plugin.runtime.telemetry import Telemetry
from ep_plugin.runtime.trial.chooser import Chooser
from ep_plugin.runtime.tuned_tiles import in_rows, prove_tiles
from ep_plugin.transports.base import NO_DEADLINE, Shape, Transport
from ep_plugin.transports.borrowed import BorrowedTransport
from ep_plugin.transports.facts import ALONE, Site
from ep_plugin.transports.topology import find_topology
from ep_plugin.tuning.profile_use import ExpertKey, ProfileUse, choose
from ep_plugin.tuning.settings import TileSpan

Spans = tuple[TileSpan, ...]

_SET_UP = "the plugin's set-up"  # in which a rank compiles, checks itself and meets the others

logger = logging.getLogger(__name__)


class Runtime:
    """All ranks make theirs together, before they read any weight, and then make the same calls in
    the same order."""

    chooser: Chooser  # if the engine has named its device, and its ranks stay together

    def __init__(self, engine: EngineSpec, options: Options) -> None:
        self.activity = engine.activity
        self._engine, self._options = engine, options
        self._connections: dict[object, Connection] = {}
        self._borrowed: dict[Shape, Connection] = {}
        self._checked: dict[object, Spans] = {}
        self._announced: set[object] = set()
        self._stopped = False
        self.stage = engine.own_stage.ranks
        self._heartbeat: Heartbeat | None = None
        self._topology = ALONE
        with self.activity.during(_SET_UP, "start-up"):
            if engine.outlives_ranks:  # and the others may have started long ago
                select_profile(options, None)
            else:
                # Each rank chooses its layers' parts by these, and so its collectives.
                agree_on_options(engine.ranks, options, engine.facts)
                select_profile(options, engine.ranks if engine.ranks.size > 1 else None)
                self._heartbeat = Heartbeat(
                    engine.ranks, engine.timeouts, self._sample, engine.role, engine.policy,
                    stage=engine.own_stage.number,
                )  # fmt: skip
            if engine.device is not None and not engine.outlives_ranks:
                self.chooser = Chooser(engine, engine.device)
                if options.profile is not None and self.stage.size > 1:
                    self._topology = find_topology(self.stage, engine.device)
        self._telemetry = Telemetry(
            engine,
            options.metrics_settings,
            lambda: self._heartbeat.late if self._heartbeat else (),
        )

    def foresee_tiles(
        self,
        shape: Shape,
        device: torch.device,
        dispatches: bool,
        format: WeightFormat,
        inner: int,
        places: Sequence[int],
    ) -> Spans:
        """Those that add_layer() would give the plugin's experts, if the planned transport then
        connects. It waits for no other rank."""
        if (profile := select_profile(self._options, None)) is None:
            return ()
        options = replace_fields(self._options, require_profile=False)
        layer = layer_of(shape, format.activations == "fp8", [0] * sum(p >= 0 for p in places))
        site = Site([describe(device)], hip=torch.version.hip, wording=self._engine.wording)
        if dispatches:
            layer, site = replace(layer, owners=None), replace(site, topology=self._topology)
        try:
            planned = plan(layer, options, site, profile)
        except LoadError:  # which the load raises too, if it holds for the experts that it gets
            return ()
        key = ExpertKey(shape.num_experts, inner, format.name)
        uses = choose(options, planned.tiers, planned.launches, profile, key)
        return tuple(in_rows(span, site.topology.size) for use in uses for span in use.tiles)

    def add_layer(self, layer: LayerSpec, experts: AnyExperts) -> RoutedLayer:
        """Connects the layer, compiles its kernels and checks it, unless a like one came before.
        An engine calls this before it sizes its KV cache, since the buffers are made here."""
        with self.activity.during(_SET_UP, "start-up"):
            connection, carrier = self._connect(layer, experts)
            variant = (connection.transport, experts.traits)
            uses: tuple[ProfileUse, ...] = ()
            if variant not in self._checked:
                known, wording = experts.traits, self._engine.wording
                key = ExpertKey(known.num_global, known.inner, known.format)
                no_tiles = experts.why_no_tiles(layer.shape.dtype, wording)
                uses = self._use_profile(connection, key, no_tiles)
                spans = tuple(span for use in uses for span in use.tiles)
                self._checked[variant] = self._prove(layer, experts, connection.transport, spans)
            timers = self._telemetry.add_layer(layer.index, experts, carrier, uses)
        tuned, overlap_from = self._checked[variant], self._options.overlap_from
        return RoutedLayer(layer.index, carrier.transport, timers, tuned, overlap_from)

    def keep_layer(self, layer: KeptLayer) -> Meter | None:
        """Announces a layer that stays on the engine's path, and gives its meter unless the metrics
        are off. It waits for no other rank."""
        options, wording, shape = self._options, self._engine.wording, layer.shape
        check_kept(options, layer.reason, layer.transport is not None, wording)
        held = [expert for expert, place in enumerate(layer.places) if place >= 0]
        transport = f"transport={layer.transport} ({wording.engine}'s)"
        uses: tuple[ProfileUse, ...] = ()
        profile = ""
        if layer.transport is None:
            connection = self._connection(shape, layer.device, None, held, False)
            transport, profile = str(connection), connection.profile_name
        if (variant := (transport, layer.kernels, layer.reason)) not in self._announced:
            self._announced.add(variant)
            experts = f"engine ({layer.kernels}, {_share(len(held), shape)}; {layer.reason})"
            self._announce(f"{transport} experts={experts} path={wording.engine}")
            if layer.transport is None:
                key = ExpertKey(shape.num_experts, layer.inner, "engine")
                uses = self._use_profile(connection, key, f"{wording.engine}'s experts run")
            elif options.profile is not None and self.stage.rank == 0:
                logger.warning("ep-plugin: the profile is not used on %s's path.", wording.engine)
        if not options.metrics_settings.enabled:
            return None
        timers = self._telemetry.keep_layer(layer, profile, uses)
        places = layer.places if layer.shows_load else None
        return Meter(timers, layer.index, layer.device, places, layer.lanes)

    def announce(self, parts: str) -> None:
        """A further start-up line, unless a layer before has had the same."""
        if parts not in self._announced and self.stage.rank == 0:
            logger.info("ep-plugin: %s", parts)
        self._announced.add(parts)

    def start_metrics(self) -> None:
        """Counting starts here, so an engine calls it when its warm-up has ended."""
        self._telemetry.start()

    def stop(self, wait: bool = True) -> None:
        """Tells the other ranks not to miss this one, and ends the metrics."""
        self._stopped = True
        if self._heartbeat is not None:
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
        return self.stage if dispatches else None

    def _connect(self, layer: LayerSpec, experts: AnyExperts) -> tuple[Connection, Connection]:
        """The one that the self-check runs over, and the one that carries a step's tokens."""
        engine, ranks, held = self._engine, self._ranks(layer.dispatches), experts.held()
        fp8_experts = self._options.wire == "auto" and experts.traits.input_encoding is not None
        shape, device = layer.shape, experts.traits.device
        variant = (shape, tuple(held), fp8_experts, layer.weights)
        if variant not in self._announced and ranks is not None:
            ranks.agree({"weights": layer.weights})
        carrier = connection = self._connection(shape, device, ranks, held, fp8_experts)
        if layer.borrowed is not None:
            if shape not in self._borrowed:
                gather, scatter, reason = layer.borrowed
                transport = BorrowedTransport(shape, device, gather, scatter)
                reason = f"{engine.wording.engine}'s; {reason}"
                self._borrowed[shape] = self._watch(
                    replace(connection, transport=transport, reason=reason)
                )
            carrier = self._borrowed[shape]
        if variant not in self._announced:
            self._announced.add(variant)
            self._announce_layer(layer, experts, carrier)
        return connection, carrier

    def _connection(
        self, shape: Shape, device: torch.device, ranks: Ranks | None, held: list[int], fp8: bool
    ) -> Connection:
        engine, key = self._engine, (shape, ranks is None, tuple(held), fp8)
        if key not in self._connections:
            deadline = replace(NO_DEADLINE, policy=engine.policy)
            connection = connect(
                self._options, shape, device, ranks, held, deadline, fp8,
                invariant=engine.batch_invariant, wording=engine.wording,
            )  # fmt: skip
            self._connections[key] = self._watch(connection)
        return self._connections[key]

    def _watch(self, connection: Connection) -> Connection:
        if self._heartbeat is not None:
            self._heartbeat.watch(connection.transport.position)
        return connection

    def _use_profile(
        self, connection: Connection, key: ExpertKey, no_tiles: str | None
    ) -> tuple[ProfileUse, ...]:
        """Also says in the log what became of the profile."""
        profile, transport = connection.profile, connection.transport
        uses = choose(self._options, connection.tiers, transport.plans, profile, key, no_tiles)
        for use in uses:
            if use not in self._announced and profile is not None and self.stage.rank == 0:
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
        invariant, overlap_from = engine.batch_invariant, self._options.overlap_from
        probation = layer.probation or nullcontext
        with probation():
            experts.compile(
                shape.dtype, shape.topk, size * shape.capacity, buffers, size, shape.encoding
            )
        if layer.probation and ranks is not None:  # the others may read their weights for long
            ranks.wait_for_all()
        with probation():
            self_check(index, experts, transport, ranks, replay, invariant, wording, overlap_from)
        if self._options.profile is not None:
            file = profile_path(self._options.profile)
            prove_tiles(index, experts, spans, transport, ranks, file, wording)
        return tuple(in_rows(span, size) for span in spans)

    def _announce_layer(self, layer: LayerSpec, experts: AnyExperts, carrier: Connection) -> None:
        known, reason = experts.traits, layer.reason and f"; {layer.reason}"
        kernels = extension.load().BACKEND if known.device.type == "cuda" else "reference"
        gpu, share = describe(known.device), _share(known.num_local, layer.shape)
        self._announce(
            f"{carrier} experts={known.owner} ({layer.weights}, {share}{reason}) "
            f"kernels={kernels} ({gpu.arch}) capacity={layer.shape.capacity}"
        )
        lacks_hopper = gpu.sm == 90 and known.format in wgmma.FORMATS and not extension.has_hopper()
        if lacks_hopper and self.stage.rank == 0:
            logger.warning("ep-plugin: %s. %s", wgmma.NOT_BUILT, wgmma.TO_BUILD)

    def _announce(self, parts: str) -> None:
        """The start-up line, from the first rank of each stage."""
        if self.stage.rank != 0:
            return
        metrics = "on" if self._options.metrics_settings.enabled else "off"
        logger.info("ep-plugin: %s metrics=%s", parts, metrics)
        if torch.version.hip:
            logger.warning("ep-plugin: this release has never run on an AMD GPU; check its output.")


def _share(num_local: int, shape: Shape) -> str:
    return f"{num_local} of {shape.num_experts} on each rank"

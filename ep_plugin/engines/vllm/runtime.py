"""What the layers of one worker share: transports, the heartbeat and the metrics."""

import logging
import re
from typing import Any, ClassVar

import torch
import vllm
from vllm import envs
from vllm.config import CUDAGraphMode

from ep_plugin.engines.vllm.compatibility import same_engine
from ep_plugin.engines.vllm.health import WorkerHealth
from ep_plugin.engines.vllm.logs import log_as_vllm_does
from ep_plugin.engines.vllm.telemetry import Telemetry
from ep_plugin.engines.vllm.wording import VLLM
from ep_plugin.experts.traits import AnyExperts
from ep_plugin.layer import RoutedLayer
from ep_plugin.ops import extension, wgmma
from ep_plugin.ops.device import describe
from ep_plugin.options import Options
from ep_plugin.ranks import Ranks
from ep_plugin.runtime.connect import Connection, connect
from ep_plugin.runtime.profiles.files import profile_path
from ep_plugin.runtime.profiles.selection import select_profile
from ep_plugin.runtime.self_check import self_check
from ep_plugin.runtime.tuned_tiles import expert_key, in_rows, prove_tiles
from ep_plugin.transports import Shape
from ep_plugin.tuning.profile_use import ProfileUse, choose
from ep_plugin.tuning.tiles import TileSpan

logger = logging.getLogger(__name__)


class Runtime:
    _latest: ClassVar["Runtime | None"] = None

    @classmethod
    def of(cls, config: Any, options: Options) -> "Runtime":
        """One for each engine in the process. A draft model shares its target's."""
        if cls._latest is None or not same_engine(config, cls._latest._config):
            if cls._latest is not None:
                cls._latest._say_goodbye()
            cls._latest = cls(config, options)
        return cls._latest

    def __init__(self, config: Any, options: Options) -> None:
        log_as_vllm_does()
        self.health = WorkerHealth(config, options, on_shutdown=self._say_goodbye)
        self._config = config
        self._options = options
        self._connections: dict[tuple[Shape, tuple[int, ...], bool], Connection] = {}
        self._checked: dict[object, tuple[TileSpan, ...]] = {}
        self._announced: set[object] = set()
        self._profile_checked = False
        self._reported: set[ProfileUse] = set()
        self._telemetry: Telemetry | None = None

    def check_profile(self, dispatches: bool) -> None:
        """Called on all ranks as they build a layer, so that a bad file costs no weight loading."""
        if not self._profile_checked:
            select_profile(self._options, self.health.ranks() if dispatches else None)
            self._profile_checked = True

    def add_layer(
        self, name: str, moe: Any, experts: AnyExperts, dispatches: bool, weights: str, reason: str
    ) -> tuple[RoutedLayer, tuple[TileSpan, ...]]:
        """Called on all ranks in the same order, before vLLM sizes its KV cache. Also gives the
        profile's tilings for these experts. `weights` and `reason` are for the log."""
        known = experts.traits
        shares = moe.ep_size // moe.dp_size if dispatches else 1  # of an engine's batch
        capacity = -(-moe.max_num_tokens // shares)
        shape = Shape(
            moe.hidden_dim, moe.experts_per_token, moe.num_experts, capacity, moe.in_dtype
        )
        held = tuple(experts.held())
        fp8_experts = self._options.wire == "auto" and experts.input_encoding is not None
        key, ranks = (shape, held, fp8_experts), self.health.ranks() if dispatches else None
        is_new = (key, weights) not in self._announced
        if is_new and ranks is not None:
            facts = {"vLLM's version": vllm.__version__, "weights": weights}
            ranks.agree(facts | {"VLLM_BATCH_INVARIANT": envs.VLLM_BATCH_INVARIANT})
        if key not in self._connections:
            connection = connect(
                self._options, shape, known.device, ranks, list(held), self.health.deadline,
                fp8_experts, invariant=envs.VLLM_BATCH_INVARIANT,
            )  # fmt: skip
            self._connections[key] = connection
            self.health.watch(connection.transport)
        connection = self._connections[key]
        transport = connection.transport
        if is_new:
            self._announced.add((key, weights))
            self._announce(connection, moe, experts, weights, reason)

        number = re.search(r"\d+", name)
        index = int(number[0]) if number else 0
        variant = (key, known)
        choices: tuple[ProfileUse, ...] = ()
        if variant not in self._checked:
            choices = self._choose(connection, moe, experts)
            self._checked[variant] = self._prove(index, moe, experts, connection, ranks, choices)

        if self._telemetry is None:
            metrics = self._options.metrics_settings
            self._telemetry = Telemetry(self._config, metrics, moe, experts, self.health)
        self._telemetry.add_layer(index, experts, connection, choices)
        return RoutedLayer(index, transport, self._telemetry.timers), self._checked[variant]

    def _prove(
        self,
        index: int,
        moe: Any,
        experts: AnyExperts,
        connection: Connection,
        ranks: Ranks | None,
        choices: tuple[ProfileUse, ...],
    ) -> tuple[TileSpan, ...]:
        """Compiles the experts' kernels and checks the layer. Gives the tilings that passed."""
        transport, on_gpu = connection.transport, self._config.device_config.device_type == "cuda"
        replay = on_gpu and self._config.compilation_config.cudagraph_mode != CUDAGraphMode.NONE
        shape, buffers = transport.shape, transport.buffers()
        size = 1 if ranks is None else ranks.size
        experts.compile(shape.dtype, shape.topk, size * shape.capacity, buffers, size, shape.fp8)
        self_check(index, experts, transport, ranks, replay, envs.VLLM_BATCH_INVARIANT, VLLM)
        spans = [span for choice in choices for span in choice.tiles]
        if self._options.profile is not None:
            file = profile_path(self._options.profile)
            prove_tiles(index, experts, spans, transport, ranks, file, VLLM)
        return tuple(in_rows(span, connection.tiers[0].key.ranks) for span in spans)

    def _choose(
        self, connection: Connection, moe: Any, experts: AnyExperts
    ) -> tuple[ProfileUse, ...]:
        """Also says in the log what became of the profile."""
        profile, plans = connection.profile, connection.transport.plans
        layer = expert_key(experts), experts.why_no_tiles(connection.transport.shape.dtype, VLLM)
        choices = choose(self._options, connection.tiers, plans, profile, *layer)
        for choice in choices:
            if choice in self._reported:
                continue
            self._reported.add(choice)
            if profile is not None and not (moe.ep_rank or moe.tp_rank):
                level = logging.WARNING if choice.differing else logging.INFO
                logger.log(level, "ep-plugin: %s", choice)
        return choices

    def _say_goodbye(self) -> None:
        self.health.close()
        if self._telemetry is not None:
            self._telemetry.stop()

    def _announce(
        self, connection: Connection, moe: Any, experts: AnyExperts, weights: str, reason: str
    ) -> None:
        if moe.ep_rank or moe.tp_rank:
            return
        known = experts.traits
        kernels = extension.load().BACKEND if known.device.type == "cuda" else "reference"
        logger.info(
            "ep-plugin: %s experts=%s (%s, %d of %d on each rank%s) kernels=%s (%s) "
            "capacity=%d metrics=%s",
            connection,
            known.owner,
            weights,
            known.num_local,
            moe.num_experts,
            reason and f"; {reason}",
            kernels,
            describe(known.device).arch,
            connection.transport.shape.capacity,
            "on" if self._options.metrics_settings.enabled else "off",
        )
        on_hopper = describe(known.device).sm == 90
        if on_hopper and known.format in wgmma.FORMATS and not wgmma.is_built():
            logger.warning("ep-plugin: %s. %s", wgmma.NOT_BUILT, wgmma.TO_BUILD)
        if torch.version.hip:
            logger.warning("ep-plugin: this release has never run on an AMD GPU; check its output.")

"""A worker's metrics: what it learns of itself at load, and when counting starts."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ep_plugin.engines.vllm import compatibility
from ep_plugin.engines.vllm.activity import current_step
from ep_plugin.engines.vllm.health import WorkerHealth
from ep_plugin.engines.vllm.stacks import caller
from ep_plugin.experts.traits import AnyExperts
from ep_plugin.metrics.counters import layer_row
from ep_plugin.metrics.exporter import Exporter
from ep_plugin.metrics.page import Rank
from ep_plugin.ops.library import synchronize
from ep_plugin.ops.timers import Timers
from ep_plugin.options import Metrics
from ep_plugin.runtime.connect import Connection
from ep_plugin.transports import Transport
from ep_plugin.tuning.profile_use import ProfileUse
from ep_plugin.version import installed_version


class Telemetry:
    """Made with a worker's first MoE layer."""

    def __init__(
        self, config: Any, metrics: Metrics, moe: Any, experts: AnyExperts, health: WorkerHealth
    ) -> None:
        self._metrics, self._health = metrics, health
        self._device = experts.traits.device
        # No layer has more local experts than the whole model has. A draft model might.
        self._per_expert = moe.num_experts * metrics.per_expert
        self.timers = Timers(self._device, metrics.enabled, self._per_expert)
        # Under TP alone vLLM's ep_rank is 0 on every worker, and their series would merge.
        self._rank, self._size = (
            (moe.ep_rank, moe.ep_size) if moe.use_ep else (moe.tp_rank, moe.tp_size)
        )
        self._labels = {
            "model_name": str(config.model_config.served_model_name),
            "engine": str(config.parallel_config.data_parallel_index),
            "ep_rank": str(self._rank),
        }
        self._layers: dict[int, dict[int, int]] = {}
        self._transports: list[Transport] = []
        self._choices: list[ProfileUse] = []
        self._profile = ""
        self._exporter: Exporter | None = None
        self._waits_for_warm_up = metrics.enabled and _after_warm_up(self._start)

    def add_layer(
        self, index: int, experts: AnyExperts, connection: Connection, choices: Sequence[ProfileUse]
    ) -> None:
        if not self._metrics.enabled:
            return
        places = range(experts.num_global)
        held = enumerate(places if experts.expert_map is None else experts.expert_map.tolist())
        self._layers[layer_row(index)] = {at: e for e, at in held if 0 <= at < self._per_expert}
        if connection.transport not in self._transports:
            self._transports.append(connection.transport)
        self._choices += choices
        self._profile = connection.profile.name if connection.profile else ""
        if self._exporter is not None:
            self._exporter.rank = self._describe()
        elif not self._waits_for_warm_up:  # a program that builds layers without vLLM's worker
            self._start()

    def stop(self) -> None:
        if self._exporter is not None:
            self._exporter.stop()

    def _start(self) -> None:
        synchronize(self._device)  # warm-up's last kernels may still be running
        self._exporter = Exporter(
            self._describe(),
            lambda: self._health.note_counters(self.timers.read()),
            current_step,
            late_ranks=self._health.late_ranks,
        )
        self._exporter.start()

    def _describe(self) -> Rank:
        transports, first = self._transports, self._transports[0]
        info = {
            "version": installed_version(),
            "ranks": str(self._size),
            "transport": _each_once(transport.name for transport in transports),
            "wire": _each_once(t.shape.wire for t in transports if "dispatch" in t.timed_phases),
            "profile": self._profile,
            "source": _each_once(choice.source for choice in self._choices),
        }
        statuses = {tuple(_status(self._profile, choice).items()): None for choice in self._choices}
        blames = any(transport.blames_peers for transport in transports)
        return Rank(
            labels=self._labels,
            info=info,
            phases=first.timed_phases,
            layers=dict(sorted(self._layers.items())),
            peers=[peer for peer in range(self._size) if blames and peer != self._rank],
            profile_statuses=[dict(status) for status in statuses],
            buffer_bytes=sum(transport.buffer_bytes for transport in transports),
            per_layer=self._metrics.per_layer,
            per_expert=self._metrics.per_expert,
        )


def _each_once(words: Iterable[str]) -> str:
    return ",".join(dict.fromkeys(words))


def _status(profile: str, choice: ProfileUse) -> dict[str, str]:
    return {
        "family": choice.key.family,
        "capacity": str(choice.key.capacity),
        "profile": profile,
        "outcome": choice.outcome,
        "source": choice.source,
        "differing": ",".join(choice.differing),
        "capacities": ",".join(map(str, choice.capacities)),
    }


def _after_warm_up(action: Callable[[], None]) -> bool:
    """Has the worker that is loading this model, if there is one, call `action` before it serves.

    vLLM has no hook for that, and no Python of ours runs in a replayed graph. A thread that polled
    would lose the first steps. So this wraps a method of that one worker, for one call.
    """
    loading = caller(compatibility.LOAD_FRAME)
    if loading is None:
        return False
    worker = loading.f_locals["self"]
    warm_up = worker.compile_or_warm_up_model

    def compile_or_warm_up_model(*args: Any, **kwargs: Any) -> Any:
        worker.compile_or_warm_up_model = warm_up
        result = warm_up(*args, **kwargs)
        action()
        return result

    worker.compile_or_warm_up_model = compile_or_warm_up_model
    return True

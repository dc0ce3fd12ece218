"""Puts a vLLM worker under the heartbeat, with timeouts that follow vLLM's own."""

import multiprocessing
from collections.abc import Callable
from math import inf
from typing import Any

from torch.autograd import profiler
from vllm import envs
from vllm.distributed import get_ep_group

from ep_plugin.engines.vllm.activity import Activity
from ep_plugin.engines.vllm.core_watch import ParentCore, announce_death
from ep_plugin.engines.vllm.server_exit import is_in_a_server
from ep_plugin.health.heartbeat import Heartbeat
from ep_plugin.health.messages import Call, LateRank, Role
from ep_plugin.health.timeouts import Timeouts
from ep_plugin.metrics.counters import Counters
from ep_plugin.options import Options
from ep_plugin.ranks import Ranks
from ep_plugin.transports import Transport
from ep_plugin.transports.base import NO_DEADLINE

BARRIER_MARGIN_S = 10.0  # lets the heartbeat report first: gloo cannot say which rank is missing


def timeouts_for(config: Any, options: Options, num_ranks: int) -> Timeouts:
    """vLLM gives a step on one rank as long as it takes."""
    parallel = config.parallel_config
    step_limit_s = max(
        envs.VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS,
        parallel.distributed_timeout_seconds or 0,
        parallel.cpu_distributed_timeout_seconds or 0,
        inf if num_ranks == 1 else 0,
    )
    return Timeouts.for_engine(options, step_limit_s, envs.VLLM_ENGINE_READY_TIMEOUT_S)


class WorkerHealth:
    """All workers of a server make theirs together, before they read any weight. vLLM's EP group
    has all of them, also where the experts are not parallel."""

    deadline = NO_DEADLINE

    def __init__(self, config: Any, options: Options, on_shutdown: Callable[[], None]) -> None:
        self._cache_config, self._on_shutdown = config.cache_config, on_shutdown
        num_ranks = get_ep_group().world_size
        self._timeouts = timeouts_for(config, options, num_ranks)
        self._activity, self._core = Activity(), ParentCore()
        self._layers = self._device_work = 0
        # A lone rank in the user's own process keeps nobody waiting while it is stopped.
        may_be_killed = num_ranks > 1 or multiprocessing.parent_process() is not None
        role = Role(self._core.pid, may_be_killed, ends_with_peers=is_in_a_server())
        self._heartbeat = Heartbeat(
            self.ranks(), self._timeouts, self._sample, role, announce_death
        )

    def ranks(self) -> Ranks:
        group = get_ep_group()
        timeout_s = self._timeouts.startup_s + BARRIER_MARGIN_S
        return Ranks(group.cpu_group, group.device_group, timeout_s)

    def watch(self, transport: Transport) -> None:
        self._heartbeat.watch(transport)

    def late_ranks(self) -> tuple[LateRank, ...]:
        return self._heartbeat.late

    def note_layer(self) -> None:
        """A step whose layers are called gets on, however long it is."""
        self._layers += 1

    def note_counters(self, counters: Counters) -> Counters:
        """Passes the metrics on. While they move, a host that waits for its GPU gets on too."""
        self._device_work = sum(counters.moments.tolist()) + int(counters.ended)
        return counters

    def close(self) -> None:
        self._heartbeat.close()

    def _sample(self) -> tuple[bool, Call | None]:
        activity = self._activity
        call = activity.sample((self._layers, self._device_work))
        if activity.is_shutting_down:  # vLLM may kill the process before that has ended
            self._on_shutdown()
            return False, None
        started = self._cache_config.num_gpu_blocks is not None
        serving = started and not activity.is_slow and not profiler._is_profiler_enabled
        return serving, call or self._core.call()

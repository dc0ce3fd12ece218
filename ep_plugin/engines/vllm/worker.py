"""One engine as this process knows it: the hooks on its worker, and the runtime that they feed."""

import multiprocessing
import weakref
from collections.abc import Callable
from math import inf
from typing import Any

import vllm
from torch.autograd import profiler
from vllm import envs
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.distributed import get_ep_group

from ep_plugin.engines.vllm import compatibility, core_watch, patches
from ep_plugin.engines.vllm.activity import ACTIVITY, report_calls
from ep_plugin.engines.vllm.logs import log_as_vllm_does
from ep_plugin.engines.vllm.reloads import ReloadGuard, note_executor_loop
from ep_plugin.engines.vllm.server_exit import is_in_a_server
from ep_plugin.engines.vllm.wording import VLLM
from ep_plugin.health.messages import Role
from ep_plugin.health.policy import ExitPolicy
from ep_plugin.health.timeouts import Timeouts
from ep_plugin.options import Options
from ep_plugin.ranks import Ranks
from ep_plugin.runtime.description import EngineSpec
from ep_plugin.runtime.runtime import Runtime

BARRIER_MARGIN_S = 10.0  # lets the heartbeat report first: gloo cannot say which rank is missing

_latest: "WorkerState | None" = None  # vLLM gives a layer its configuration, and not its worker


def state_of(config: VllmConfig) -> "WorkerState":
    """A draft model shares its target's. An engine takes the place of the process's last one."""
    global _latest
    if _latest is None or not compatibility.same_engine(config, _latest.config):
        if _latest is not None:
            _latest.stop(wait=True)
        _latest = WorkerState(config)
    return _latest


class WorkerState:
    def __init__(self, config: VllmConfig) -> None:
        self.config = config
        # It gives None in a program that builds layers by itself. A strong reference would keep
        # the KV cache of an engine that its program has dropped.
        self.worker: Callable[[], Any] = lambda: None
        self._runtime: Runtime | None = None

    def hook(self, worker: Any) -> None:
        self.worker = weakref.ref(worker)
        report_calls(patches.WORKER_CALLS, worker)
        report_calls(patches.CALLS_IN_A_WORKER)
        patches.WARM_UP.wrap(self._warm_up, worker)
        patches.WORKER_SHUTDOWN.wrap(self._shut_down, worker)
        patches.WORKER_LOOP.wrap(note_executor_loop)

    def runtime(self, options: Options) -> Runtime:
        """It is made with the first layer, on all ranks together."""
        if self._runtime is None:
            log_as_vllm_does()
            if (worker := self.worker()) is not None:
                ReloadGuard(worker)
            self._runtime = Runtime(self._describe(options), options)
        return self._runtime

    def stop(self, wait: bool) -> None:
        if self._runtime is not None:
            self._runtime.stop(wait)

    def _shut_down(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.stop(wait=False)
        return stock(*args, **kwargs)

    def _warm_up(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = stock(*args, **kwargs)
        if self._runtime is not None:
            self._runtime.start_metrics()
        return result

    def _is_ready(self) -> bool:
        started = self.config.cache_config.num_gpu_blocks is not None
        return started and not profiler._is_profiler_enabled

    def _describe(self, options: Options) -> EngineSpec:
        """vLLM's EP group has all workers of a server, also where the experts are not parallel."""
        config, group, core = self.config, get_ep_group(), core_watch.ParentCore()
        timeouts = timeouts_for(config, options, group.world_size)
        # A lone rank in the user's own process keeps nobody waiting while it is stopped.
        may_be_killed = group.world_size > 1 or multiprocessing.parent_process() is not None
        on_gpu = config.device_config.device_type == "cuda"
        return EngineSpec(
            Ranks(group.cpu_group, group.device_group, timeouts.startup_s + BARRIER_MARGIN_S),
            timeouts,
            model_name=str(config.model_config.served_model_name),
            index=config.parallel_config.data_parallel_index,
            wording=VLLM,
            activity=ACTIVITY,
            is_ready=self._is_ready,
            feeder_call=core.call,
            role=Role(core.pid, may_be_killed, ends_with_group=is_in_a_server()),
            policy=ExitPolicy(core_watch.announce_death),
            facts={
                "vLLM's version": vllm.__version__,
                "VLLM_BATCH_INVARIANT": envs.VLLM_BATCH_INVARIANT,
            },
            batch_invariant=envs.VLLM_BATCH_INVARIANT,
            replays_graphs=on_gpu
            and config.compilation_config.cudagraph_mode != CUDAGraphMode.NONE,
        )


def timeouts_for(config: VllmConfig, options: Options, num_ranks: int) -> Timeouts:
    """They follow vLLM's own, which gives a step on one rank as long as it takes."""
    parallel = config.parallel_config
    step_limit_s = max(
        envs.VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS,
        parallel.distributed_timeout_seconds or 0,
        parallel.cpu_distributed_timeout_seconds or 0,
        inf if num_ranks == 1 else 0,
    )
    return Timeouts.for_engine(options, step_limit_s, envs.VLLM_ENGINE_READY_TIMEOUT_S)

"""One engine as this process knows it: the hooks on its worker, and the runtime that they feed."""

import logging
import multiprocessing
import weakref
from collections.abc import Callable
from math import inf
from typing import Any

import torch
import vllm
from torch.autograd import profiler
from vllm import envs
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.distributed import get_ep_group, get_pp_group, get_world_group

from ep_plugin.engines.vllm import compatibility, core_watch, parts, patches
from ep_plugin.engines.vllm.activity import ACTIVITY, report_calls
from ep_plugin.engines.vllm.logs import log_as_vllm_does
from ep_plugin.engines.vllm.reloads import ReloadGuard, note_executor_loop
from ep_plugin.engines.vllm.server_exit import is_in_a_server, outlives_ranks
from ep_plugin.engines.vllm.wording import VLLM
from ep_plugin.health.messages import Role
from ep_plugin.health.policy import ExitPolicy
from ep_plugin.health.timeouts import Timeouts
from ep_plugin.options import Options
from ep_plugin.ranks import Ranks
from ep_plugin.runtime.description import EngineSpec, Stage
from ep_plugin.runtime.runtime import Runtime
from ep_plugin.transports.topology import find_topology
from ep_plugin.tuning.gpus import Gpu

logger = logging.getLogger(__name__)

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
        self.keeps_layers = False  # on vLLM's own path
        self.tried: dict[object, str | None] = {}  # what was wrong with each kind of a block's part
        self._runtime: Runtime | None = None
        self._guards = False
        self._has_layers = False
        self._nvidia_hosts: int | None = None

    def hook(self, worker: Any, options: Options) -> None:
        self.worker = weakref.ref(worker)
        report_calls(patches.WORKER_CALLS, worker)
        report_calls(patches.CALLS_IN_A_WORKER)
        patches.WARM_UP.wrap(self._warm_up, worker)
        patches.WORKER_SHUTDOWN.wrap(self._shut_down, worker)
        patches.WORKER_LOOP.wrap(note_executor_loop)
        if (
            self.config.parallel_config.pipeline_parallel_size > 1
            and self.config.model_config.is_moe
        ):
            self._start(options)  # now, as a stage may have no MoE layer

    def runtime(self, options: Options) -> Runtime:
        """For a layer that is being built. All ranks come here together with their first."""
        worker = self.worker()
        if not (self._guards or worker is None or outlives_ranks(self.config.parallel_config)):
            ReloadGuard(worker, lambda: self.keeps_layers)
        self._guards = True
        return self._start(options)

    def why_vllm_gathers(self, options: Options) -> str | None:
        """As runtime(), it is for all ranks together."""
        if self._nvidia_hosts is None:
            self._nvidia_hosts, on_gpu = 0, self.config.device_config.device_type == "cuda"
            has_dp = self.config.parallel_config.data_parallel_size > 1
            if has_dp and on_gpu and not torch.version.hip:
                ranks = self.runtime(options).stage
                self._nvidia_hosts = find_topology(ranks, torch.device("cpu")).num_hosts
        return parts.why_vllm_gathers(self.config, options, self._nvidia_hosts)

    def other_gpus(self, options: Options) -> list[Gpu]:
        """Those of this stage that are unlike this rank's. As runtime(), it is for all together."""
        return self.runtime(options).chooser.other_gpus

    def note_open_layer(self) -> None:
        self._has_layers = True
        if self._runtime is not None and self.worker() is None:  # so no warm-up follows
            self._runtime.start_metrics()

    def _start(self, options: Options) -> Runtime:
        if self._runtime is None:
            log_as_vllm_does()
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
        if not self._has_layers:
            log_as_vllm_does()
            logger.warning(
                "ep-plugin: no layer of this rank goes through vLLM's fused MoE, so it serves as "
                "without the flag, and exports none of the plugin's metrics."
            )
        return result

    def _is_ready(self) -> bool:
        started = self.config.cache_config.num_gpu_blocks is not None
        return started and not profiler._is_profiler_enabled

    def _describe(self, options: Options) -> EngineSpec:
        """vLLM's EP group has all workers of a stage, also where the experts are not parallel."""
        config, stage, core = self.config, get_ep_group(), core_watch.ParentCore()
        # The world is larger still where a trainer runs several servers in one.
        group, stages = get_world_group(), config.parallel_config.pipeline_parallel_size
        if stages == 1 or group.world_size != stages * stage.world_size:
            group = stage
        timeouts = timeouts_for(config, options, group.world_size)
        # A lone rank in the user's own process keeps nobody waiting while it is stopped.
        may_be_killed = group.world_size > 1 or multiprocessing.parent_process() is not None
        on_gpu = config.device_config.device_type == "cuda"
        everyone, own = (
            Ranks(some.cpu_group, some.device_group, timeouts.barrier_s) for some in (group, stage)
        )
        return EngineSpec(
            everyone,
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
            stage=None if group is stage else Stage(own, stage.ranks, get_pp_group().rank_in_group),
            outlives_ranks=outlives_ranks(config.parallel_config),
            device=torch.empty(0, device=config.device_config.device).device,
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

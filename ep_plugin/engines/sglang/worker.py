"""One rank's process: the hooks on its scheduler, and the runtime that they feed."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import sglang
import torch.distributed as dist
from sglang.srt.arg_groups.model_override_base import resolved_view
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.model_executor.cuda_graph_config import cuda_graph_fully_disabled
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_parallel, get_server_args

from ep_plugin.engines.sglang import patches
from ep_plugin.engines.sglang.division import OUR_BACKEND, Division
from ep_plugin.engines.sglang.layers import Layers
from ep_plugin.engines.sglang.patches import SEAM
from ep_plugin.engines.sglang.wording import SGLANG
from ep_plugin.errors import LoadError
from ep_plugin.health.activity import Activity
from ep_plugin.health.messages import Role
from ep_plugin.health.timeouts import Timeouts
from ep_plugin.options import Options
from ep_plugin.ranks import Ranks
from ep_plugin.runtime.description import EngineSpec, Stage
from ep_plugin.runtime.runtime import Runtime


class Worker:
    def __init__(self, options: Options, division: Division) -> None:
        self._args = resolved_view(get_server_args())
        if division.dispatches != (self._args.moe_a2a_backend == OUR_BACKEND):
            raise LoadError(
                "this rank and its launcher disagree on whether the plugin dispatches. Give both "
                "the same EP_PLUGIN, and start the server with `sglang serve` or sglang.Engine."
            )
        self._options, self._division = options, division
        self._layers = Layers(options, division)
        self._activity = Activity(patches.COLLECTIVES)
        self._serving = False

    def install(self) -> None:
        self._layers.install()
        patches.LOAD_MODEL.wrap(self._load_model)
        patches.EVENT_LOOP.wrap(self._serve)
        patches.RUN_BATCH.wrap(partial(self._activity.run, "SGLang's run_batch", "step"))
        patches.AWAIT_BATCH.wrap(
            partial(self._activity.run, "SGLang's process_batch_result", "wait")
        )
        if self._division.dispatches:
            # SGLang's own hooks also reach the modules that have imported a function by name.
            target = patches.SHARES_COUNTS.target.replace(":", ".")
            HookRegistry.register(target, lambda **_: True, HookType.REPLACE)
            HookRegistry.apply_hooks()

    @cached_property
    def runtime(self) -> Runtime:
        """All ranks make theirs together, as they begin to load."""
        with SEAM.blaming(self._options):
            return Runtime(self._describe(), self._options)

    def _load_model(self, stock: Callable[[Any], None], runner: Any) -> None:
        runtime = self.runtime  # made first, so that a bad profile costs no weight loading
        with self._activity.during("SGLang's load_model", "untimed"):
            stock(runner)
        found = [module for module in runner.model.modules() if isinstance(module, FusedMoE)]
        if not runner.is_draft_worker and not self._any_stage_has(bool(found)):
            raise LoadError(
                "EP_PLUGIN is set, but it has reached no MoE layer. Serve a DeepSeek V2, V3, R1 or "
                "V4 model, or unset EP_PLUGIN."
            )
        with runner.model_context():
            for layer in found:
                self._layers.open(layer, runtime)

    def _any_stage_has(self, layers: bool) -> bool:
        """A pipeline's first stage may have only the dense layers."""
        if self._args.pp_size == 1:
            return layers
        return any(self._ranks(get_parallel().world_group).share(layers))

    def _serve(self, stock: Callable[[Any], None], scheduler: Any) -> None:
        self.runtime.start_metrics()
        self._serving = True
        stock(scheduler)
        self.runtime.stop(wait=False)

    @cached_property
    def _timeouts(self) -> Timeouts:
        collectives_s = self._args.dist_timeout or 0
        step_limit_s = max(self._args.watchdog_timeout, collectives_s)
        return Timeouts.for_engine(self._options, step_limit_s, collectives_s)

    def _ranks(self, group: Any) -> Ranks:
        return Ranks(group.cpu_group, group.device_group, self._timeouts.barrier_s)

    def _describe(self) -> EngineSpec:
        args, parallel = self._args, get_parallel()
        ranks, stage = self._ranks(parallel.tp_group), None
        if args.pp_size > 1:
            stage = Stage(ranks, dist.get_process_group_ranks(ranks.host_group), parallel.pp_rank)
            ranks = self._ranks(parallel.world_group)
        return EngineSpec(
            ranks,
            self._timeouts,
            model_name=str(args.served_model_name),
            index=(parallel.dp_rank or 0) // args.attn_dp_size,  # among the replicas of --dp-size
            wording=SGLANG,
            activity=self._activity,
            is_ready=lambda: self._serving,
            role=Role(ends_with_group=True),  # after an exception, a rank leaves as if asked to
            facts={"SGLang's version": sglang.__version__},
            replays_graphs=args.device == "cuda" and not cuda_graph_fully_disabled(),
            stage=stage,
            outlives_ranks=args.elastic_ep_backend is not None,
        )

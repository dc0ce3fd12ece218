"""SGLang's own MoE block and weight loader, on a rank that has no scheduler and no attention."""

import sys
import time
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import sglang
import torch
from msgspec.structs import replace
from sglang.srt import runtime_context as context
from sglang.srt.batch_overlap.two_batch_overlap import MaybeTboDeepEPDispatcher
from sglang.srt.configs import model_execution
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.distributed import bootstrap
from sglang.srt.entrypoints import engine
from sglang.srt.layers import dp_attention
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.utils import current_moe_backends, initialize_moe_config
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.managers.scheduler_components import dp_attn
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.model_executor.runner_utils.capture_mode import model_capture_mode
from sglang.srt.model_loader import loader
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.models import deepseek_v2, registry  # noqa: F401  (once, and not in each fork)
from sglang.srt.models.deepseek_v2 import DeepseekV2MoE
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import prepare_server_args

from support.sglang_weights import Checkpoint

LAYER = 1
GRAPH_ROWS = 8
DISPATCH_S = 0.05


class Rank:
    """What run_scheduler_process() does, with one MoE block for a model."""

    def __init__(self, case, rank, folder):
        self.case, self.rank, self.device = case, rank, torch.device(case["device"])
        self.is_draft_worker, self.model_context = case["change"] == "draft", nullcontext
        Scheduler.__init__ = lambda scheduler: self._start()
        Scheduler.run_event_loop = lambda self: self.work()
        ModelRunner.load_model = lambda self: self._build()
        deepseek_v2.silu_and_mul_clamp = clamped_swiglu
        CHANGES[case["change"]]()
        load_plugins()
        self.args = prepare_server_args(["--model-path", folder, *case["arguments"]])
        self.args.resolve_once()
        self.args.check_server_args()
        ranks = context.SpawnRanks(world_rank=rank, gpu_id=rank * (self.device.type == "cpu"))
        context.publish(self.args, role="scheduler", ranks=ranks)
        if case["change"] == "killed on a later node":
            ended = SimpleNamespace(
                rust_listener_procs=[], block_until_scheduler_exits=lambda: None
            )
            processes = [SimpleNamespace(exitcode=code) for code in (0, -9)]
            engine._block_until_follower_schedulers_exit(ended, processes, "", False)
        self.scheduler = Scheduler()

    def _start(self):
        self.config = ModelConfig.from_server_args(self.args)
        port, target = self.case["port"], model_execution.ModelRole.TARGET
        bootstrap.init_parallel_runtime(
            server_args=self.args, device=self.device.type, dist_port=port
        )
        bootstrap.init_layer_runtime(model_config=self.config)
        initialize_moe_config()
        configs = model_execution.resolve_model_execution_configs({target: self.config})
        context.install_model_execution_configs(configs)
        self._scope = model_execution.model_role_scope(target)
        self._scope.__enter__()
        ModelRunner.load_model(self)

    def _build(self):
        parallel = context.get_parallel()
        if self.case["change"] == "dense model" or parallel.pp_rank < parallel.pp_size - 1:
            self.model = torch.nn.Linear(1, 1)
            return
        config = self.config.hf_config
        quantization = loader._get_quantization_config(self.config, LoadConfig())
        stream = torch.cuda.Stream() if self.device.type == "cuda" else None
        backends = replace(current_moe_backends(), is_draft=self.is_draft_worker)
        scope = context.get_model().override(moe_backends=backends)
        with set_default_torch_dtype(torch.bfloat16), self.device, scope:
            self.model = DeepseekV2MoE(
                config, LAYER, quantization, f"model.layers.{LAYER}.mlp", stream,
                is_deepseek_v4=config.model_type == "deepseek_v4",
            )  # fmt: skip
        self.model.topk.register_forward_hook(lambda *call: setattr(self, "routing", call[-1]))
        if self.case["change"] == "two batches":
            self.model.experts.dispatcher = in_two_batches(self.model.experts.dispatcher)
        self.load(seed=0)

    def load(self, seed):
        """By the names and calls of DeepSeek's load_weights()."""
        block, config = self.model, self.config.hf_config
        self.checkpoint = Checkpoint(config, self.case["format"], seed)
        parameters, tensors = dict(block.named_parameters()), self.checkpoint.tensors
        fused = block.num_fused_shared_experts
        if fused:
            last = f"experts.{config.n_routed_experts}"
            tensors = {name.replace("shared_experts", last): t for name, t in tensors.items()}
        mapping = FusedMoE.make_expert_params_mapping(
            "gate_proj", "down_proj", "up_proj", config.n_routed_experts + fused
        )
        for name, tensor in tensors.items():
            if name.startswith("experts."):
                ((ours, theirs, expert, shard),) = (row for row in mapping if row[1] in name)
                name = name.replace(theirs, ours)
                parameter = parameters[name]
                parameter.weight_loader(parameter, tensor, name, shard_id=shard, expert_id=expert)
            elif name.startswith("gate."):
                parameters[name].data.copy_(tensor)
            elif "down_proj" in name:
                parameters[name].weight_loader(parameters[name], tensor)
            else:
                parameter = parameters["shared_experts.gate_up_proj.weight"]
                parameter.weight_loader(parameter, tensor, int("up_proj" in name))
        loader.DefaultModelLoader.postprocess_weights(block, self.device)

    def work(self):
        if not isinstance(self.model, DeepseekV2MoE):
            return {}
        errors = [self._step(counts) for counts in self.case["steps"]]
        replay = self._capture() if self.device.type == "cuda" else None
        replays = [replay(), replay()] if replay else []
        self.load(seed=1)
        updated = [self._step(self.case["steps"][0]), *([replay()] if replay else [])]
        calls = (len(errors) + 1) * (2 if self.case["change"] == "two batches" else 1)
        return dict(
            errors=errors, replays=replays, updated=updated, scrape=scrape(calls),
            method=type(self.model.experts.quant_method).__name__,
            shares_counts=dp_attn.require_mlp_tp_gather(),
        )  # fmt: skip

    def _tokens(self, counts):
        """`counts` are those of the DP ranks. Without an all-to-all, SGLang gathers them first."""
        parallel = context.get_parallel()
        own = counts[parallel.attn_dp_rank]
        dp_attention.set_dp_buffer_len(sum(counts), own, False, counts)
        self._draws = getattr(self, "_draws", 0) + 1
        dispatched = self.model._enable_a2a_moe
        random = torch.Generator().manual_seed(self._draws + 1000 * self.rank * dispatched)
        rows = own // parallel.attn_tp_size if dispatched else sum(counts)
        x = torch.randn((rows, self.config.hidden_size), generator=random)
        return x.to(self.device, torch.bfloat16)

    def _step(self, counts):
        x = self._tokens(counts)
        if self.case["change"] != "two batches":
            return self._error(x, self.model(x.clone()))
        block, dispatcher, results = self.model, self.model.experts.dispatcher, []
        routing = block.topk(x, block.gate(x))
        lanes = [{"tbo_subbatch_index": lane} for lane in range(2)]
        for lane in lanes:
            dispatcher.dispatch_a(hidden_states=x.clone(), topk_output=routing, **lane)
        for lane in lanes:
            done = block.experts.run_moe_core(dispatcher.dispatch_b(**lane))
            dispatcher.combine_a(combine_input=done, **lane)
        for lane in lanes:
            routed = dispatcher.combine_b(**lane) * block.routed_scaling_factor
            results.append(self._error(x, routed + block.shared_experts(x)))
        return max(results)

    def _capture(self):
        """Gives a function that replays the graph on new tokens, and returns the error."""
        counts = [GRAPH_ROWS] * context.get_parallel().attn_dp_size
        x, graph = self._tokens(counts), torch.cuda.CUDAGraph()
        with model_capture_mode():
            self.model(x.clone())
            with torch.cuda.graph(graph):
                out = self.model(x.clone())
        routing = self.routing

        def replay():
            x.copy_(self._tokens(counts))
            graph.replay()
            self.routing = routing
            return self._error(x, out)

        return replay

    def _error(self, x, out):
        """The largest of any row, relative to its size."""
        assert out.shape == x.shape
        if len(x) == 0:
            return 0.0
        topk = self.config.hf_config.num_experts_per_tok
        ids, weights = self.routing.topk_ids[:, :topk], self.routing.topk_weights[:, :topk]
        wanted = self.checkpoint.block(x.cpu(), ids.cpu(), weights.cpu())
        error = (out.cpu().double() - wanted).norm(dim=1) / wanted.norm(dim=1)
        return float(error.nan_to_num(torch.inf).max())


def in_two_batches(standard):
    """SGLang's dispatcher for two batches, around stand-ins for DeepEP that dispatch slowly."""

    def half():
        sent, done = {}, {}
        return SimpleNamespace(
            dispatch_a=sent.update,
            dispatch_b=lambda: time.sleep(DISPATCH_S) or standard.dispatch(**sent),
            combine_a=done.update,
            combine_b=lambda: standard.combine(**done),
        )

    both = MaybeTboDeepEPDispatcher.__new__(MaybeTboDeepEPDispatcher)
    both._inners = [half(), half()]
    return both


def scrape(calls):
    """This rank's page, once it has counted that many calls. None if the plugin is off."""
    if (directory := sys.modules.get("ep_plugin.metrics.directory")) is None:
        return None
    give_up = time.monotonic() + 30
    while time.monotonic() < give_up:
        lines = directory.scrape().decode().splitlines()
        counts = [
            line for line in lines if line.startswith("ep_plugin_phase_duration_seconds_count")
        ]
        if sum(float(line.split()[-1]) for line in counts if '"experts"' in line) >= calls:
            break
        time.sleep(0.1)
    return directory.scrape().decode()


def clamped_swiglu(gate_up, out, limit):
    """For V4's shared expert, as SGLang has only a GPU kernel."""
    gate, up = gate_up.float().chunk(2, dim=1)
    out.copy_(torch.nn.functional.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit))


def _new_layer_argument():
    deepseek_v2.get_moe_impl_class = lambda config: partial(FusedMoE, with_bias=True)


CHANGES = {
    **dict.fromkeys([None, "dense model", "draft", "two batches"], lambda: None),
    "killed on a later node": lambda: None,
    "newer release": lambda: setattr(sglang, "__version__", "1.1.0"),
    "older release": lambda: setattr(sglang, "__version__", "0.5.9"),
    "new parameter": lambda: setattr(FusedMoE, "forward_impl", lambda self, x, routing: None),
    "function gone": lambda: delattr(engine, "_block_until_follower_schedulers_exit"),
    "new layer argument": _new_layer_argument,
}


@torch.no_grad()
def run(case, rank, folder):
    running, result = Rank(case, rank, folder), {}

    def work():
        result.update(running.work())
        torch.distributed.barrier(context.get_parallel().world_group.cpu_group)

    running.scheduler.work = work
    running.scheduler.run_event_loop()
    return result

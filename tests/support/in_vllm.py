"""A process set up as a vLLM worker is, to build models and single layers in."""

import os
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import torch

from support.processes import share_the_gpu


@dataclass
class Worker:
    rank: int
    model: object
    dp: int
    tp: int

    @property
    def device(self):
        return torch.device("cuda:0" if torch.cuda.is_available() else "cpu")

    def config(self, flag, **arguments):
        from vllm.engine.arg_utils import EngineArgs

        config = EngineArgs(
            model=str(self.model),
            enforce_eager=True,
            max_model_len=256,
            max_num_batched_tokens=256,
            additional_config={} if flag is None else {"ep_plugin": flag},
            **arguments,
        ).create_engine_config()
        parallel = config.parallel_config
        parallel.tensor_parallel_size, parallel.data_parallel_size = self.tp, self.dp
        parallel.data_parallel_rank = parallel.data_parallel_index = self.rank // self.tp
        parallel.disable_custom_all_reduce = True
        return config

    @contextmanager
    def building(self, config):
        from vllm.config import set_current_vllm_config
        from vllm.utils.torch_utils import set_default_torch_dtype

        with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16), self.device:
            torch.nn.Sequential(torch.nn.Identity())  # as a model has modules before its experts
            yield

    def build_model(self, config):
        from vllm.model_executor.model_loader.utils import initialize_model

        with self.building(config):
            return initialize_model(config)


def route_as_given(hidden_states, gating_output, topk, renormalize):
    weights, ids = gating_output[:, :topk].float(), gating_output[:, topk : 2 * topk].int()
    return weights.contiguous(), ids.contiguous()


def checkpoint_of(matrices):
    """Gate, up and down as a layer's load_weights() takes them."""
    scales = "weight_scale" if matrices[0].format == "mxfp4" else "weight_scale_inv"
    return [
        (f"{expert}.{name}_proj.{suffix}", tensor[expert])
        for name, matrix in zip(("gate", "up", "down"), matrices, strict=True)
        for suffix, tensor in (("weight", matrix.data), (scales, matrix.scales))
        for expert in range(matrix.num_experts)
        if tensor is not None
    ]


def balance(config, redundant):
    """Turns blocking EPLB on, past vLLM's check of the platform."""
    parallel = config.parallel_config
    parallel.enable_expert_parallel = parallel.enable_eplb = True
    parallel.eplb_config.num_redundant_experts = redundant
    parallel.eplb_config.use_async, parallel.eplb_config.communicator = False, "torch_gloo"
    return config


def without_trials():
    """A layer that needs a trial gets vLLM's experts, and the reason for the trial."""
    from ep_plugin.runtime.trial.chooser import Choice
    from ep_plugin.runtime.trial.verdict import Verdict

    def measure(*arguments):
        return Choice(Verdict(False, f"trial: {arguments[-1]}"), {})

    return mock.patch("ep_plugin.engines.vllm.measuring.measure", measure)


def become_worker(rank, model, store, dp=1, tp=1, eplb=False):
    from vllm.config import set_current_vllm_config
    from vllm.distributed import init_distributed_environment, initialize_model_parallel
    from vllm.distributed.parallel_state import set_custom_all_reduce
    from vllm.v1.worker.workspace import init_workspace_manager

    worker = Worker(rank, model, dp, tp)
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    share_the_gpu()
    set_custom_all_reduce(False)
    os.environ.update(VLLM_DIST_IDENT=str(os.getppid()), VLLM_ALLREDUCE_USE_SYMM_MEM="0")
    config = worker.config(None)
    # The whole world at once, where vLLM would offset each engine's ranks and use TCP.
    config.parallel_config.distributed_executor_backend = "external_launcher"
    config.parallel_config.enable_expert_parallel = dp > 1
    config.parallel_config.enable_eplb = eplb  # for its process group
    with set_current_vllm_config(config):
        init_distributed_environment(dp * tp, rank, f"file://{store}", 0, backend)
        initialize_model_parallel(tp)
    init_workspace_manager(worker.device)
    return worker

"""vLLM's own worker, reloading code and EPLB, around a model that is only MoE layers."""

import time
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import torch
from vllm.distributed import get_ep_group
from vllm.distributed.eplb import async_worker
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.reload.inplace import reload_weights
from vllm.model_executor.models.interfaces import MixtureOfExperts
from vllm.v1.worker.gpu.eplb_utils import EPLBController
from vllm.v1.worker.gpu_worker import Worker

from ep_plugin.engines.vllm.reloads import ReloadGuard
from support import stand_in_experts
from support.in_vllm import checkpoint_of


class Model(torch.nn.Module):
    set_eplb_state = MixtureOfExperts.set_eplb_state

    def __init__(self, runners):
        super().__init__()
        moe = runners[0].moe_config
        self.moe_layers, self.num_moe_layers = torch.nn.ModuleList(runners), len(runners)
        self.num_routed_experts = self.num_logical_experts = moe.num_logical_experts
        self.num_physical_experts, self.num_expert_groups = moe.num_experts, 1
        self.num_redundant_experts = moe.num_experts - moe.num_logical_experts

    def load_weights(self, weights):
        for name, tensor in weights:
            index, _, rest = name.partition(".")
            list(self.moe_layers[int(index)].load_weights([(rest, tensor)]))


def checkpoint(layers):
    """Layer by layer and expert by expert, as a file has them."""
    named = [(f"{i}.{n}", t) for i, layer in enumerate(layers) for n, t in checkpoint_of(layer)]
    return sorted(named, key=lambda item: item[0])


class Trainer:
    """Does what vLLM's nccl and ipc back ends do, without carrying the tensors."""

    def __init__(self, model, config, device):
        self.start_weight_update = lambda: reload.start_reload(model)
        self.update_weights = lambda update: model.load_weights(update["weights"])
        self.finish_weight_update = lambda: reload.finish_reload(model, config.model_config, device)
        self.reset_weight_update_target = lambda: None


class Served:
    """Each rearrangement that EPLB plans gives the next of `placements`."""

    def __init__(self, config, runners, device, placements=()):
        self.model = model = Model(runners)
        eplb = EPLBController(config.parallel_config, device)
        eplb.prepare_load()
        self.worker = worker = object.__new__(Worker)
        worker.vllm_config, worker.weight_transfer_engine = config, Trainer(model, config, device)
        worker._weight_update_active = worker._kv_cache_reclaimable = False
        worker._incomplete_weight_updates = set()
        worker._weight_update_kv_cache_loan = mock.Mock()
        worker.model_runner = SimpleNamespace(
            eplb=eplb,
            model=model,
            get_model=lambda: model,
            reload_weights=lambda *given: reload_weights(config, model, *given),
            on_target_weights_replaced=lambda: None,
        )
        ReloadGuard(worker)
        self.eplb = state = eplb.state
        if state is None:
            return
        planned = map(torch.tensor, placements)
        state.policy = mock.Mock(rebalance_experts=lambda *_: next(planned))
        state.device_index = 0
        state.add_model(model, config.model_config)
        state.prepare_forward(config.model_config, config.scheduler_config.max_num_batched_tokens)
        (self._layers,) = state.model_states.values()
        with mock.patch.object(async_worker, "EplbPolicyProcess", lambda policy: policy):
            state.start_async_loop()

    @property
    def placement(self):
        return self._layers.physical_to_logical_map.tolist()

    def step_when_due(self, retries=0):
        """The step at which a rearrangement is due, and that many more if it is put off."""
        state = self.eplb
        for _ in range(1 + retries):
            state.expert_rearrangement_step = state.expert_rearrangement_step_interval - 1
            state.step()
            if state.expert_rearrangement_step == 0:
                return

    def wait_for_a_copy(self):
        """Until the background thread of every rank has a layer in its buffer."""
        while self._layers.pending_result is None:
            assert self.eplb.async_worker.is_alive()
            time.sleep(0.01)
        get_ep_group().barrier()

    def finish_moving(self):
        while self._layers.rebalanced:
            self.wait_for_a_copy()
            self.eplb.step()


class ScaledFp8(stand_in_experts.Padded):
    """As vLLM's FP8 kernels, it reads the scales that it was built with."""

    expects_unquantized_inputs = True

    def apply(self, output, hidden_states, w1, w2, **rest):
        w1, w2 = (
            data.float() * scales.repeat_interleave(128, 1).repeat_interleave(128, 2)
            for data, scales in ((w1, self.w1_scale), (w2, self.w2_scale))
        )
        super().apply(output, hidden_states, w1, w2, **rest)


@contextmanager
def fp8_kernels():
    """vLLM has none for a CPU with only AVX2."""
    from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoeBackend

    choose = "vllm.model_executor.layers.quantization.fp8.select_fp8_moe_backend"
    standing_in = mock.patch(choose, return_value=(Fp8MoeBackend.TRITON, ScaledFp8))
    with nullcontext() if torch.cuda.is_available() else standing_in:
        yield

"""Lets vLLM's CPU build serve two of AMD's recipes, with its own loader, runner and kernels' glue:
--worker-extension-cls support.rocm_recipes.Mori"""

import sys
from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

import torch
import torch.nn.functional as F
from vllm.distributed import get_ep_group

from support import stand_in_experts
from support.stand_in_experts import MOE

_for_good = ExitStack()


def _patch(target, new):
    _for_good.enter_context(mock.patch(target, new, create=True))


class FusedSharedExperts:
    """As with AITER, the router gives each row one more id: the slot after the routed experts."""

    def init_worker_extension(self):
        from vllm.model_executor.layers.fused_moe.router.cpu_router import CPURouter

        route = CPURouter._compute_routing

        def with_shared(router, *args, **kwargs):
            weights, ids = route(router, *args, **kwargs)
            return F.pad(weights, (0, 1), value=1 / scale), F.pad(ids, (0, 1), value=slot)

        model = self.vllm_config.model_config.hf_text_config
        scale, slot = model.routed_scaling_factor, model.n_routed_experts
        CPURouter._compute_routing = with_shared
        _patch("vllm._aiter_ops.rocm_aiter_ops.is_fusion_moe_shared_experts_enabled", lambda: True)
        _patch(f"{MOE}.expert_map_manager.init_aiter_topK_meta_data", mock.Mock())


class _MoriOp:
    """MORI's two calls over gloo. Rows beyond a rank's own have no weight."""

    def dispatch(self, x, weights, scales, ids):
        group = get_ep_group()
        self._rows = int(group.all_gather(torch.tensor([len(x)]), dim=0).max())
        padded = (F.pad(part, (0, 0, 0, self._rows - len(x))) for part in (x, weights, ids))
        x, weights, ids = (group.all_gather(part, dim=0) for part in padded)
        return x, weights, None, ids, torch.tensor([len(x)])

    def combine(self, results, weights, ids):
        group = get_ep_group()
        return group.all_reduce(results.clone())[group.rank_in_group * self._rows :], None


class Mori:
    def init_worker_extension(self):
        sys.modules["mori"] = SimpleNamespace(ops=SimpleNamespace(EpDispatchCombineOp=_MoriOp))
        from vllm.model_executor.layers.fused_moe.prepare_finalize import mori

        _for_good.enter_context(stand_in_experts.offered("Aiter"))
        _patch(f"{MOE}.all2all_utils.MoriPrepareAndFinalize", mori.MoriPrepareAndFinalize)
        get_ep_group().device_communicator.all2all_manager.get_handle = lambda _: _MoriOp()

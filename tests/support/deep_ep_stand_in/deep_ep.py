"""Stands for DeepEP under vLLM's own low-latency back end, with this folder on the PYTHONPATH.

It has DeepEP's layout, a batch for each local expert, and moves the rows with NCCL. Its shapes are
fixed, so a graph can capture it.
"""

import torch
import torch.nn.functional as F

Config = EventOverlap = type("Unused", (), {})


class Buffer:
    def __init__(self, **settings):
        from vllm.distributed import get_ep_group

        self._group = get_ep_group()

    @staticmethod
    def get_low_latency_rdma_size_hint(**sizes):
        return 0

    def low_latency_dispatch(self, x, ids, capacity, num_experts, use_fp8, **settings):
        from vllm.logger import init_logger
        from vllm.v1.worker.ubatching import dbo_current_ubatch_id

        assert not use_fp8 and ids.dtype == torch.int64
        if dbo_current_ubatch_id():
            init_logger("vllm.deep_ep").info_once("a second micro-batch is dispatched")
        group, held = self._group, num_experts // self._group.world_size
        rows, all_ids = self._gather(x, capacity, 0), self._gather(ids, capacity, -1)
        own = group.rank_in_group * held + torch.arange(held, device=x.device)
        chosen = all_ids == own[:, None, None]  # [expert, row, slot]
        wanted = chosen.any(2)
        order = (~wanted).byte().argsort(dim=1, stable=True)
        return rows[order], wanted.sum(1).int(), (chosen, capacity), None, lambda: None

    def low_latency_combine(self, results, ids, weights, handle, out, **settings):
        chosen, capacity = handle
        wanted = chosen.any(2)
        places = (wanted.cumsum(1) - 1).clamp(min=0)
        by_row = results.gather(1, places[..., None].expand_as(results)).float()
        factors = (chosen * self._gather(weights, capacity, 0)).sum(2, keepdim=True)
        sums = torch.where(wanted[..., None], by_row * factors, 0).sum(0).to(out.dtype)
        out.copy_(self._group.reduce_scatter(sums, dim=0)[: len(out)])
        return out, None, lambda: None

    def destroy(self):
        pass

    def _gather(self, rows, capacity, filler):
        padded = F.pad(rows, (0, 0, 0, capacity - len(rows)), value=filler)
        return self._group.all_gather(padded, dim=0)

"""Lets the ranks of a vLLM server share GPU 0: --worker-cls support.gpu_worker.Worker"""

import torch
from vllm.distributed import get_dp_group
from vllm.v1.worker import gpu_worker
from vllm.v1.worker.workspace import current_workspace_manager

from support.processes import share_the_gpu


class Worker(gpu_worker.Worker):
    def init_device(self):
        share_the_gpu()
        config = self.parallel_config
        config.assigned_physical_gpu_ids = [0] * config.world_size_across_dp
        super().init_device()


class SizingWorker(Worker):
    """For DP ranks that size their own KV caches. vLLM would charge each for the others' memory
    too. They all allocate alike, so they stop together whenever it asks the driver what is free,
    and each is told its part of the answer. No other program may use the GPU meanwhile."""

    def init_device(self):
        ask_the_driver = torch.accelerator.get_memory_info

        def own_part(*device):
            group = get_dp_group()
            group.barrier()
            free, total = ask_the_driver(*device)
            group.barrier()
            return free // group.world_size, total

        torch.accelerator.get_memory_info = own_part
        super().init_device()

    def compile_or_warm_up_model(self):
        times = super().compile_or_warm_up_model()
        torch.accelerator.reset_peak_memory_stats()
        return times

    def release_and_report(self):
        """For /collective_rpc. It returns torch's idle blocks to the driver."""
        torch.accelerator.synchronize()
        torch.accelerator.empty_cache()
        cache, workspaces = self.cache_config, current_workspace_manager()._current_workspaces
        return {
            "extensible": bool(cache.enable_extensible_kv_cache),
            "free_at_first": self.init_snapshot.free_memory,
            "cache_tokens": cache.num_gpu_blocks * cache.block_size,
            "workspace": sum(tensor.nbytes for tensor in workspaces if tensor is not None),
            "transient": torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated(),
        }

"""Lets the ranks of a vLLM server share GPU 0: --worker-cls support.gpu_worker.Worker"""

from vllm.v1.worker import gpu_worker

from support.processes import share_the_gpu


class Worker(gpu_worker.Worker):
    def init_device(self):
        share_the_gpu()
        config = self.parallel_config
        config.assigned_physical_gpu_ids = [0] * config.world_size_across_dp
        super().init_device()

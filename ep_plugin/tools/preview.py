"""The plan of a load that has not happened, from a model and from what is known of its hosts."""

import os
from dataclasses import replace

from ep_plugin.engines.vllm.prediction import is_batch_invariant, predict_kernels
from ep_plugin.options import Options
from ep_plugin.runtime.planning import Layer, LoadPlan, Site, Topology, plan
from ep_plugin.runtime.planning.experts import Kernels
from ep_plugin.tools.workloads.models import Model
from ep_plugin.tuning import Profile
from ep_plugin.tuning.gpus import Gpu


def kernels_of(model: Model, options: Options, gpu: Gpu) -> Kernels:
    """For a server with this process's environment."""
    return predict_kernels(model.weights, options, gpu, os.environ)


def preview(
    model: Model, capacity: int, options: Options, site: Site, profile: Profile | None = None
) -> tuple[Kernels, LoadPlan]:
    gpu = site.gpus[0]
    kernels = kernels_of(model, options, gpu)
    dtype = "float16" if 0 < gpu.sm < 80 and model.dtype == "bfloat16" else model.dtype  # as vLLM
    layer = Layer(model.hidden, model.topk, model.num_experts, capacity, dtype, kernels.takes_fp8)
    site = replace(site, batch_invariant=is_batch_invariant(os.environ))
    return kernels, plan(layer, options, site, profile)


def topology_of(gpu: Gpu, ranks: int, ranks_per_host: int, gpus_per_host: int) -> Topology | None:
    """The ranks fill one host after the other, and take its GPUs in turn."""
    if ranks == 1:
        return None
    hosts = tuple(str(rank // ranks_per_host) for rank in range(ranks))
    gpus = (str(rank % ranks_per_host % gpus_per_host) for rank in range(ranks))
    return Topology(hosts, (None,) * ranks if gpu.arch == "cpu" else tuple(gpus))

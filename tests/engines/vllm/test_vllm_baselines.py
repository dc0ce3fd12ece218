"""vLLM's kernels as baselines. They set vLLM up, so they are built in a process of their own."""

import os

import pytest
import torch
from support.processes import Processes

from ep_plugin.tools.bench.experts.batches import draw
from ep_plugin.tools.bench.experts.exact import Exact
from ep_plugin.tools.bench.experts.weights import Share
from ep_plugin.tools.workloads.models import Model
from ep_plugin.tools.workloads.workload import Workload

pytestmark = pytest.mark.vllm

MODEL = Model("small", 256, 8, 2, 128)


def without_deep_gemm(_):
    os.environ["VLLM_USE_DEEP_GEMM"] = "0"


def build_all(_):
    from ep_plugin.engines.vllm.baselines import open_baselines

    cpu, found = torch.device("cpu"), {}
    with open_baselines(cpu, MODEL.topk, 64) as find_baselines, torch.no_grad():
        for format, ranks in (("bf16", 1), ("fp8", 2), ("mxfp4", 2), ("q4_k", 2)):
            share = Share(MODEL, format, ranks)
            (made,) = share.make(0, cpu, True)
            kernels = find_baselines(made.experts, made.stored, made.scales)
            found[format] = {name: callable(kernel) for name, kernel in kernels.items()}
            if format == "bf16":
                default = kernels["CPUUnquantizedExperts (default)"]
                # The reference reads the stored weights, so it would see them converted in place.
                batch = draw(Workload(MODEL, "uniform"), 1, 16, 0, cpu)
                exact = Exact(share, made.experts, [batch])
                exact.check("the default", lambda batch, kernel=default: kernel(*batch[:3]))
    with open_baselines(cpu, MODEL.topk, 64, only_default=True) as find_baselines:
        (made,) = Share(MODEL, "bf16", 1).make(0, cpu, True)
        ((name, default),) = find_baselines(made.experts, made.stored, made.scales).items()
        exact.check(name, lambda batch: default(*batch[:3]))
    return found


def test_each_is_built_or_absent_and_the_default_computes_the_layer():
    if torch.cuda.is_available():
        pytest.skip("it needs vLLM's CPU build")
    with Processes(1, without_deep_gemm) as process:
        (found,) = process.run(build_all)
    triton = {"TritonExperts": True, "TritonExperts with tuned tiles": True}
    assert found == {
        "bf16": triton
        | {"FlashInferCuteDSLSm90Experts": False, "CPUUnquantizedExperts (default)": True},
        "fp8": triton
        | {"DeepGemmExperts": False, "FlashInferExperts": False, "DeepGemmMegaMoEExperts": False},
        "mxfp4": {
            "HummingExperts with FP8 activations": False,
            "HummingExperts with BF16 activations": False,
            "MarlinExperts": False,
            "DeepGemmMegaMoEExperts": False,
        },
        "q4_k": {"vllm-gguf-plugin": False},
    }


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("rows", [0.03, 1, 8, 32, 128, 4096])
def test_the_search_has_vllms_own_tiles_and_others(fp8, rows):
    from ep_plugin.engines.vllm.baselines.tuning import candidates

    own, *others = candidates(fp8, rows)
    assert own is None and len(others) >= 3

"""`auto` on a device that counts as unmeasured, with real vLLM as the other side."""

import gc
import os
import re
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
from support import oracle
from support.in_vllm import become_worker, checkpoint_of, route_as_given
from support.planted_trial import dawdle, planted
from support.processes import Processes

from ep_plugin.errors import LoadError
from ep_plugin.experts.swiglu import Experts
from ep_plugin.ops.device import Device

pytestmark = pytest.mark.vllm
EXPERTS, TOPK, HIDDEN, INNER = 8, 2, 256, 256
MEASURED = r"the plugin's measured [\d.]+x the speed of \w+Experts\w*, and at worst"


def as_unmeasured(worker, folder):
    stack = ExitStack()
    variables = {"XDG_CACHE_HOME": str(folder), "EP_PLUGIN_HOPPER": "0", "OMP_NUM_THREADS": "1"}
    stack.enter_context(mock.patch.dict(os.environ, variables))
    if worker.device.type == "cpu":
        gpu = Device("", "gfx950")
        stack.enter_context(mock.patch("ep_plugin.engines.vllm.formats.describe", lambda _: gpu))
    return stack


def slow_engine():
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

    stock = RoutedExperts.forward_modular
    return mock.patch.object(
        RoutedExperts, "forward_modular", lambda self, x, *rest: dawdle(x) or stock(self, x, *rest)
    )


def state(device):
    """What a trial must leave as it was."""
    from vllm.distributed import get_tp_group
    from vllm.v1.worker.workspace import current_workspace_manager

    manager, on_gpu = current_workspace_manager(), device.type == "cuda"
    seeds = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if on_gpu else [])]
    workspaces = list(map(id, manager._current_workspaces))
    return manager, workspaces, get_tp_group(), [seed.tolist() for seed in seeds]


def load(worker, folder, fault, experts="auto", expert_parallel=False):
    """Builds a layer, loads it, and gives whose it is, the log, and the key of the compile cache.
    `fault` is planted in the trial: in the plugin's side, unless it is "slow engine"."""
    from vllm.config import CUDAGraphMode
    from vllm.forward_context import set_forward_context
    from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
    from vllm.model_executor.layers.quantization.fp8 import Fp8Config

    config, device = worker.config({"experts": experts}), worker.device
    config.parallel_config.enable_expert_parallel = expert_parallel
    on_gpu = device.type == "cuda"
    config.scheduler_config.max_num_batched_tokens = 256 if on_gpu else 8
    if on_gpu:
        config.compilation_config.cudagraph_mode = CUDAGraphMode.FULL
        config.compilation_config.max_cudagraph_capture_size = 64
    # With FP8, Hopper's default is vLLM's Triton kernel, as AMD's is without AITER.
    fp8 = Fp8Config(is_checkpoint_fp8_serialized=True, weight_block_size=[128] * 2)
    matrices = oracle.random_experts(EXPERTS, HIDDEN, INNER, "fp8" if on_gpu else torch.bfloat16)
    with as_unmeasured(worker, folder), worker.building(config), ExitStack() as stack:
        logs = [
            stack.enter_context(mock.patch(f"ep_plugin.runtime.{module}.logger"))
            for module in ("trial.chooser", "runtime")
        ]
        gc.collect()
        before, used = state(device), torch.cuda.memory_allocated()
        with slow_engine() if fault == "slow engine" else planted(fault):
            runner = FusedMoEFactory(
                EXPERTS, TOPK, HIDDEN, INNER, prefix="layers.1.experts",
                quant_config=fp8 if on_gpu else None, custom_routing_function=route_as_given,
            )  # fmt: skip
        layer = runner.routed_experts
        assert state(device) == before
        if worker.dp * worker.tp == 1:
            weights = sum(parameter.nbytes for parameter in layer.parameters())
            assert torch.cuda.memory_allocated() - used < weights + (1 << 19)
        list(layer.load_weights(checkpoint_of(matrices)))
        layer.quant_method.process_weights_after_loading(layer)
        layer.process_weights_after_loading()
    if worker.dp * worker.tp == 1:
        x, weights, _ = oracle.random_batch(5, HIDDEN, EXPERTS, TOPK, torch.bfloat16, 0, device)
        ids = torch.arange(5 * TOPK, device=device).view(5, TOPK).int() % EXPERTS
        with set_forward_context(None, config, len(x)):
            got = layer.forward_modular(x.clone(), weights, ids).float()
        wanted = oracle.moe(x, *matrices, weights, ids)
        oracle.assert_rows_close(got, wanted, "fp8" if on_gpu else torch.bfloat16)
    calls = [call.args[call[0] == "log" :] for log in logs for call in log.method_calls]
    owner = "plugin" if type(layer.quant_method).__module__.startswith("ep_plugin") else "engine"
    return owner, "\n".join(text % tuple(rest) for text, *rest in calls), config.compile_factors()


def both_ways_round(worker, folder):
    owner, log, ours = load(worker, folder / "a", "slow engine")
    assert owner == "plugin", log
    assert re.search(rf"experts=plugin \(\w+, 8 of 8 on each rank; {MEASURED}", log), log
    assert "router=engine (only the routed experts were measured here)" in log
    assert not list(folder.rglob("*.unproven"))
    owner, log, theirs = load(worker, folder / "b", "slow")
    assert owner == "engine" and re.search(rf"experts=engine \(.*; {MEASURED}", log), log
    assert ours != theirs

    for cached, wanted in (("a", "plugin"), ("b", "engine")):
        owner, log, _ = load(worker, folder / cached, "abort")  # if a trial ran, it would fail
        assert owner == wanted and "(from the cache)" in log
    for cached, pinned in (("b", "plugin"), ("a", "engine")):
        owner, log, _ = load(worker, folder / cached, "abort", pinned)
        assert owner == pinned and "auto takes" not in log

    with (
        mock.patch.object(Experts, "compile", side_effect=RuntimeError("planted")),
        pytest.raises(LoadError, match="passed their trial, and then failed in the server"),
    ):
        load(worker, folder / "a", "abort")
    owner, log, _ = load(worker, folder / "a", "abort")
    assert owner == "engine" and "failed in an earlier start" in log


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_the_faster_side_runs_and_is_cached_unless_one_is_pinned(in_worker, tmp_path, device):
    """A worker takes the GPU if there is one, so `device` only selects the test."""
    in_worker(both_ways_round, tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("wrong", "pass their check: with .* is off by"),
        ("compile", "compile: CompileTimeAssertionFailure: planted"),
        ("spill", r"compile: spilling spills \d+ registers"),
        ("address", "compile: .*(illegal|Memory access fault)"),
        ("abort", "compile: their process ended with 'Aborted'"),
    ],
)
def test_a_fault_in_ours_leaves_a_working_layer_of_vllms(in_worker, tmp_path, fault, said):
    owner, log, _ = in_worker(load, tmp_path, fault)
    assert owner == "engine" and re.search(f"experts=engine .*the plugin's failed to {said}", log)


def on_own_host(worker, folder, expert_parallel):
    return load(worker, folder / str(worker.rank), "slow engine", "auto", expert_parallel)[:2]


@pytest.mark.parametrize("expert_parallel", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_one_of_two_engines_measures_with_no_collective(tiny, tmp_path, expert_parallel):
    with Processes(2, become_worker, tiny("v3"), tmp_path / "store", 2) as workers:
        (first, log), (second, _) = workers.run(on_own_host, tmp_path, expert_parallel)
    assert first == second == "plugin", log
    assert len(list(tmp_path.rglob("*.json"))) == 2

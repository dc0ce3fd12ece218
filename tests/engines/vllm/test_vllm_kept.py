"""Layers that stay on vLLM's own path, and the plugin's experts between vLLM's collectives."""

from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import oracle
from support.in_vllm import checkpoint_of
from support.vllm_layer import (
    BF16,
    ENGINE,
    EXPERTS,
    HIDDEN,
    INNER,
    ON_GPU,
    SCALING,
    TOPK,
    Layer,
    batch_of,
)

from ep_plugin.errors import LoadError

pytestmark = [pytest.mark.vllm, pytest.mark.slow]
MOE = "vllm.model_executor.layers.fused_moe"


def all_gatherv(self, tensors, dim, sizes):
    def gather(tensor):
        padded = self.all_gather(F.pad(tensor, (0, 0, 0, max(sizes) - len(tensor))), 0)
        return torch.cat(
            [rows[:size] for rows, size in zip(padded.split(max(sizes)), sizes, strict=True)]
        )

    return [gather(tensor) for tensor in tensors]


def reduce_scatterv(self, tensor, dim, sizes):
    return self.all_reduce(tensor.float()).split(sizes)[self.rank_in_group].to(tensor.dtype)


@contextmanager
def as_on_a_gpu(*names):
    """vLLM's CPU build lacks those collectives, and experts that know an expert map."""
    if ON_GPU:
        yield
        return
    from support import stand_in_experts

    communicator = "vllm.distributed.device_communicators.cpu_communicator.CpuCommunicator"
    with (
        mock.patch.multiple(communicator, all_gatherv=all_gatherv, reduce_scatterv=reduce_scatterv),
        stand_in_experts.offered(*names or ["Padded"]),
    ):
        yield


def counters_of(layer):
    from ep_plugin.engines.vllm.worker import state_of

    return state_of(layer.config)._runtime._telemetry._timers.read()


def same_bits_as_without_the_flag(worker, ep, flag, hosts):
    matrices = oracle.random_experts(EXPERTS, HIDDEN, INNER, BF16)
    counts = [7, 2][: worker.dp]
    x, weights, ids = batch_of(worker, False, counts)
    x[-1], marks = torch.nan, torch.arange(len(x)) == len(x) - 1
    with as_on_a_gpu(), on_nvidia_hosts(hosts):
        stock = Layer(worker, ep, checkpoint_of(matrices), None)(x, weights, ids, counts, marks)
        layer = Layer(worker, ep, checkpoint_of(matrices), flag)
        got = layer(x, weights, ids, counts, marks)
    assert layer.runner.routed_experts.why_kept == "requested"
    assert torch.equal(got[:-1], stock[:-1])
    oracle.assert_rows_close(got[:-1], SCALING * oracle.moe(x, *matrices, weights, ids)[:-1], BF16)
    counted = counters_of(layer)
    assert counted.buckets.sum((1, 2)).tolist() == [worker.dp > 1, 1, worker.dp > 1, 1]
    assert (counted.tokens, counted.nonfinite, counted.invalid_ids) == (len(x) - 1, 0, 0)
    assert counted.expert_tokens.sum() == (worker.dp == 1) * TOPK * (len(x) - 1)


def on_nvidia_hosts(count):
    from ep_plugin.engines.vllm import parts

    decide = parts.why_vllm_gathers
    return mock.patch.object(
        parts, "why_vllm_gathers", lambda config, options, _: decide(config, options, count)
    )


def our_experts_between_vllms_collectives(worker, ep, kind):
    from support.vllm_layer import block_fp8

    matrices = oracle.random_experts(EXPERTS, HIDDEN, 2 * INNER, kind)
    with as_on_a_gpu(), on_nvidia_hosts(2), mock.patch("support.vllm_layer.INNER", 2 * INNER):
        quantized = block_fp8() if kind == "fp8" else None
        layer = Layer(worker, ep, checkpoint_of(matrices), {}, quantized)
        assert layer.kernels == "_PluginExperts"
        layer.check(matrices, kind)
    counted = counters_of(layer)
    assert len(set(counted.buckets.sum((1, 2)).tolist())) == 1 and counted.sent_bytes.all()
    assert not counted.nonfinite


def a_models_own_class_is_timed_and_left_alone(worker):
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

    class Doubling(RoutedExperts):
        def forward_modular(self, x, topk_weights, topk_ids, **shared):
            return 2 * super().forward_modular(x, topk_weights, topk_ids, **shared)

    matrices = oracle.random_experts(EXPERTS, HIDDEN, INNER, BF16)
    x, weights, ids = batch_of(worker, False, [5])
    with (
        mock.patch(f"{MOE}.layer.RoutedExperts", Doubling),
        mock.patch("ep_plugin.runtime.runtime.logger") as logger,
    ):
        layer = Layer(worker, False, checkpoint_of(matrices), {})
    wanted = 2 * SCALING * oracle.moe(x, *matrices, weights, ids)
    oracle.assert_rows_close(layer(x, weights, ids, [5]), wanted, BF16)
    assert "the model has its own Doubling) path=vLLM" in logger.info.call_args.args[1]
    assert (counters_of(layer).tokens, counters_of(layer).layer_calls[2]) == (5, 1)


def with_metrics_off_nothing_stands_around_the_layer(worker):
    matrices = oracle.random_experts(EXPERTS, HIDDEN, INNER, BF16)
    layer = Layer(worker, False, checkpoint_of(matrices), ENGINE | {"metrics": False})
    assert "forward_modular" not in vars(layer.runner.routed_experts)


def kernels_for_the_cpu_may_not_ignore_the_map(worker):
    from vllm.config import KernelConfig

    checkpoint = checkpoint_of(oracle.random_experts(EXPERTS, HIDDEN, INNER, BF16))
    wrong = pytest.raises(LoadError, match="the CPU's experts give wrong results")
    with nullcontext() if ON_GPU else wrong:
        Layer(worker, True, checkpoint, {}, kernel_config=KernelConfig(monokernel=True))


def options_that_would_split_the_ranks_or_do_nothing(worker):
    checkpoint = checkpoint_of(oracle.random_experts(EXPERTS, HIDDEN, INNER, BF16))
    with on_nvidia_hosts(2), pytest.raises(LoadError, match='ranks differ in option "wire"'):
        Layer(worker, True, checkpoint, {"wire": "fp8" if worker.rank else "auto"})
    with pytest.raises(LoadError, match='"wire": "fp8" cannot take effect'):
        Layer(worker, False, checkpoint, {"wire": "fp8"})


def test_one_rank(vllm_ranks):
    vllm_ranks(1, 1).run(same_bits_as_without_the_flag, False, ENGINE, 0)
    vllm_ranks(1, 1).run(a_models_own_class_is_timed_and_left_alone)
    vllm_ranks(1, 1).run(with_metrics_off_nothing_stands_around_the_layer)


@pytest.mark.parametrize("ep", [False, True], ids=["without-ep", "between-nvidia-hosts"])
def test_vllms_collectives_carry_the_tokens(vllm_ranks, ep):
    vllm_ranks(1, 2).run(same_bits_as_without_the_flag, ep, ENGINE, 2)
    for kind in (BF16, "fp8"):
        vllm_ranks(1, 2).run(our_experts_between_vllms_collectives, ep, kind)


def test_what_still_stops_the_load(vllm_ranks):
    vllm_ranks(1, 2).run(options_that_would_split_the_ranks_or_do_nothing)
    vllm_ranks(1, 2).run(kernels_for_the_cpu_may_not_ignore_the_map)

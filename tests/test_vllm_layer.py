"""One layer from vLLM's own factory, filled by its own loader, in each parallel mode."""

from unittest import mock

import pytest
import torch
from support import oracle
from support.in_vllm import become_worker, checkpoint_of, route_as_given
from support.processes import Processes

pytestmark = pytest.mark.vllm
HIDDEN, INNER, EXPERTS, TOPK, SCALING = 128, 256, 6, 2, 2.5
BF16 = torch.bfloat16


class SharedExpert(torch.nn.Module):
    """Gives `value` in all, of which a TP rank holds its part."""

    def __init__(self, value):
        super().__init__()
        self.value = value

    def forward(self, x):
        return torch.full_like(x, self.value)


def make_layer(worker, ep, matrices, shared):
    """A function of (x, weights, ids, tokens of each engine)."""
    from vllm.forward_context import set_forward_context
    from vllm.model_executor.layers.fused_moe import layer as factory
    from vllm.model_executor.layers.quantization.fp8 import Fp8Config

    config = worker.config({})
    config.parallel_config.enable_expert_parallel = ep
    split = config.parallel_config.use_sequence_parallel_moe
    fp8 = matrices[0].scales is not None
    # That refusal is for a fault in vLLM's decoder layer, and there is none here.
    allow_eager = mock.patch("ep_plugin.engines.vllm.support.check_sequence_parallelism")
    with allow_eager, worker.building(config):
        runner = factory.FusedMoEFactory(
            EXPERTS, TOPK, HIDDEN, INNER, prefix="model.layers.3.mlp.experts",
            quant_config=Fp8Config(weight_block_size=[128, 128]) if fp8 else None,
            shared_experts=SharedExpert(shared if split else shared / worker.tp),
            custom_routing_function=route_as_given, is_sequence_parallel=split,
            routed_scaling_factor=SCALING, routed_scale_mode=factory.RoutedScaleMode.OUTPUT,
        )  # fmt: skip
        experts = runner.routed_experts
        assert type(experts.quant_method).__module__.startswith("ep_plugin")
        list(runner.load_weights(checkpoint_of(matrices)))
        experts.quant_method.process_weights_after_loading(experts)

    def run(x, weights, ids, counts):
        routing = torch.cat([weights, ids, torch.zeros(len(x), EXPERTS - 2 * TOPK)], dim=1)
        across = torch.tensor(counts, dtype=torch.int32)
        total = counts[worker.rank // worker.tp]
        with set_forward_context(None, config, num_tokens=total, num_tokens_across_dp=across):
            return runner(x.to(worker.device), routing.to(worker.device)).cpu()

    return run, split


def batch_of(worker, split, counts):
    tokens = counts[worker.rank // worker.tp]
    rows, seed = (
        (-(-tokens // worker.tp), worker.rank) if split else (tokens, worker.rank // worker.tp)
    )
    return oracle.random_batch(rows, HIDDEN, EXPERTS, TOPK, BF16, seed)


def scaled_once(worker, ep):
    """Every expert turns a row of ones into ones, exactly: silu(32) is 32 in FP32."""
    from ep_plugin import ExpertMatrix

    gate = torch.full((EXPERTS, INNER, HIDDEN), 32 / HIDDEN, dtype=BF16)
    down = torch.full((EXPERTS, HIDDEN, INNER), 1 / (32 * 32 * INNER), dtype=BF16)
    matrices = [ExpertMatrix(data) for data in (gate, gate, down)]
    run, split = make_layer(worker, ep, matrices, shared=10.0)
    counts = [5, 3][: worker.dp]
    x, weights, ids = batch_of(worker, split, counts)
    got = run(torch.ones_like(x), torch.full_like(weights, 1 / TOPK), ids, counts)
    assert torch.equal(got, torch.full_like(x, 12.5))


def matches_float64(worker, ep, kind):
    matrices = oracle.random_experts(EXPERTS, HIDDEN, INNER, kind)
    run, split = make_layer(worker, ep, matrices, shared=0.0)
    for counts in [[7, 2], [1, 9]] + [[3, 0]] * (worker.dp > 1 and worker.device.type == "cpu"):
        x, weights, ids = batch_of(worker, split, counts[: worker.dp])
        ids[1:2, 0] = -1
        got = run(x, weights, ids, counts[: worker.dp])
        oracle.assert_rows_close(got, SCALING * oracle.moe(x, *matrices, weights, ids), kind)


@pytest.mark.parametrize(("tp", "dp"), [(1, 1), (2, 1), (1, 2), (2, 2)])
def test_the_routed_part_is_scaled_once_and_reduced_once(tiny, tmp_path, tp, dp):
    with Processes(dp * tp, become_worker, tiny("v3"), tmp_path / "store", dp, tp) as workers:
        for ep in [True] if dp > 1 else [False, True]:
            workers.run(scaled_once, ep)
            workers.run(matches_float64, ep, BF16)
            workers.run(matches_float64, ep, "fp8")

"""DeepSeek's whole MoE block as vLLM builds it, with the plugin's router and shared expert inside,
against transformers in float64."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from support import oracle
from support.in_vllm import checkpoint_of
from support.vllm_layer import BF16, ON_GPU, block_fp8

from ep_plugin.experts.router import Router
from ep_plugin.experts.swiglu import Experts

pytestmark = [pytest.mark.vllm, pytest.mark.slow]

HIDDEN, INNER, EXPERTS, SHARED = 256, 256, 16, 2
OURS = {"experts": "plugin"}


def deepseek_v3():
    import transformers

    return transformers.DeepseekV3Config(
        hidden_size=HIDDEN, moe_intermediate_size=INNER, n_routed_experts=EXPERTS,
        n_shared_experts=SHARED, num_experts_per_tok=3, n_group=4, topk_group=2,
        routed_scaling_factor=2.5, topk_method="noaux_tc", scoring_func="sigmoid",
    )  # fmt: skip


class Block:
    def __init__(self, worker, ep, kind=BF16, flag=OURS):
        from vllm.model_executor.layers.fused_moe.config import RoutedScaleMode
        from vllm.model_executor.model_loader.utils import process_weights_after_loading
        from vllm.model_executor.models.deepseek_v2 import DeepseekV2MoE

        self.worker, self.config = worker, worker.config(flag)
        self.config.parallel_config.enable_expert_parallel = ep
        random = oracle.generator(7)
        self.gate = (torch.randn(EXPERTS, HIDDEN, generator=random) / HIDDEN**0.5).to(BF16)
        self.bias = torch.rand(EXPERTS, generator=random) / 4
        self.routed = oracle.random_experts(EXPERTS, HIDDEN, INNER, kind)
        self.shared = oracle.random_experts(1, HIDDEN, SHARED * INNER, kind)
        for matrix in self.shared if kind == "fp8" else ():
            # vLLM's DeepGEMM layers round other scales to powers of two, and the weights again.
            matrix.scales.log2_().round_().exp2_()
        with worker.building(self.config), torch.no_grad():
            self.moe = moe = DeepseekV2MoE(
                deepseek_v3(), self.config.parallel_config, block_fp8() if kind == "fp8" else None,
                prefix="model.layers.2.mlp", routed_scale_mode=RoutedScaleMode.OUTPUT_FP16_GUARD,
            )  # fmt: skip
            list(moe.experts.load_weights(checkpoint_of(self.routed)))
            moe.gate.weight.copy_(self.gate)
            moe.gate.e_score_correction_bias.copy_(self.bias)
            self.load_shared()
            self.names = list(moe.state_dict())
            with mock.patch("ep_plugin.runtime.runtime.Runtime.announce") as announce:
                process_weights_after_loading(moe, self.config.model_config, worker.device)
        self.parts = announce.call_args and announce.call_args[0][0]

    def load_shared(self):
        parameters = dict(self.moe.shared_experts.named_parameters())
        places = {"gate": ("gate_up_proj", 0), "up": ("gate_up_proj", 1), "down": ("down_proj",)}
        for name, tensor in checkpoint_of(self.shared):
            _, matrix, suffix = name.split(".")
            linear, *shard = places[matrix.removesuffix("_proj")]
            parameter = parameters[f"{linear}.{suffix}"]
            parameter.weight_loader(parameter, tensor, *shard)

    def __call__(self, x, is_padding=None):
        from vllm.forward_context import set_forward_context

        device, counts = self.worker.device, torch.tensor([len(x)] * self.worker.dp).int()
        marks = None if is_padding is None else is_padding.to(device)
        with (
            torch.no_grad(),
            set_forward_context(
                None, self.config, num_tokens=len(x), num_tokens_across_dp=counts, is_padding=marks
            ),
        ):
            return self.moe(x.to(device)).cpu()

    def in_float64(self):
        from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3MoE

        gate, up, down = map(oracle.dense, self.routed)
        shared = zip(("gate", "up", "down"), map(oracle.dense, self.shared), strict=True)
        module = DeepseekV3MoE(deepseek_v3()).double().requires_grad_(False)
        module.load_state_dict(
            {"gate.weight": self.gate, "gate.e_score_correction_bias": self.bias}
            | {"experts.gate_up_proj": torch.cat([gate, up], 1), "experts.down_proj": down}
            | {f"shared_experts.{name}_proj.weight": weight[0] for name, weight in shared}
        )
        return module

    def tokens(self, count):
        """Without those whose choice hangs on the rounding of a logit."""
        x = oracle.random_batch(4 * count + 8, HIDDEN, 1, 1, BF16, count)[0]
        exact, random = self.in_float64(), oracle.generator(0)
        wanted = exact(x.double())
        nearby = (x + 0.02 * torch.randn(x.shape, generator=random) for _ in range(8))
        moves = torch.stack([(exact(near.double()) - wanted).norm(dim=1) for near in nearby])
        clear = (moves.amax(0) < 0.1 * wanted.norm(dim=1)).nonzero()[:count, 0]
        assert len(clear) == count
        return x[clear], wanted[clear]

    def check(self, kind=BF16):
        for count in (1, 8, 9, 200) if ON_GPU else (1, 9):
            x, wanted = self.tokens(count)
            oracle.assert_rows_close(self(x), wanted, kind)


def whole_block(worker, ep, kind):
    block = Block(worker, ep, kind)
    block.check(kind)
    assert list(block.moe.state_dict()) == block.names
    return block.parts


@pytest.mark.parametrize(("tp", "ep"), [(1, False), (2, False), (2, True)])
def test_the_block_is_ours_where_nothing_is_dispatched(vllm_ranks, tp, ep):
    for kind in (BF16, "fp8") if ON_GPU else (BF16,):
        parts = vllm_ranks(tp, 1).run(whole_block, ep, kind)
        assert parts == ["router=plugin shared_experts=plugin"] * tp


def test_beside_a_dispatch_only_the_router_is(vllm_ranks):
    for parts in vllm_ranks(1, 2).run(whole_block, True, BF16):
        assert parts == "router=plugin shared_experts=engine (they run beside the dispatch)"


def hooks_padding_and_new_weights(worker):
    block, seen = Block(worker, False), []
    block.moe.experts.router.set_capture_fn(seen.append)
    block.moe.gate.register_forward_hook(lambda *call: seen.append(call[2][0]))
    block.shared[0].data.neg_()
    block.gate = block.gate.flip(0)
    with torch.no_grad():
        block.moe.gate.weight.copy_(block.gate)
        block.load_shared()
    x, wanted = block.tokens(5)
    x[3:], wanted[3:] = torch.nan, 0
    oracle.assert_rows_close(block(x, torch.arange(5) >= 3), wanted, BF16)
    assert [tuple(tensor.shape) for tensor in seen] == [(5, EXPERTS), (5, 3)]


def replaced_storage(worker):
    block = Block(worker, False)
    block.check()
    routed, shared = block.moe.experts.routed_experts, block.moe.shared_experts.down_proj
    for parameter, own in ((routed.w2_weight, block.routed), (shared.weight, block.shared)):
        parameter.data = -parameter.data
        own[2].data.neg_()
        block.check()


def test_a_parameter_may_get_other_memory_between_steps(vllm_ranks):
    vllm_ranks(1, 1).run(replaced_storage)


def test_hooks_see_the_choices_padding_is_skipped_and_reloads_count(vllm_ranks):
    vllm_ranks(1, 1).run(hooks_padding_and_new_weights)


def with_a_planted_fault(worker, part):
    choose, run = Router.choose, Experts.run

    def wrong_choice(router, logits, padding=None):
        return choose(router, logits.roll(1, 1), padding)

    def wrong_shared(experts, x, weights, ids, out, *rest):
        run(experts, x, weights, ids, out, *rest)
        out *= 1 if experts.shared is None else 1.1

    planted = {
        "router": mock.patch.object(Router, "choose", wrong_choice),
        "shared": mock.patch.object(Experts, "run", wrong_shared),
    }
    with (
        planted.get(part, nullcontext()),
        mock.patch("ep_plugin.engines.vllm.block.logger") as logger,
    ):
        block = Block(worker, False)
        block.check()
    factors = block.config.compile_factors()
    return block.parts, logger.warning.call_count, "ep_plugin_has_shared_experts" in factors


def test_a_part_that_fails_its_check_stays_vllms_and_has_another_compile_cache(vllm_ranks):
    failed = "engine (the plugin's failed its check)"
    assert [
        vllm_ranks(1, 1).run(with_a_planted_fault, part)[0] for part in (None, "shared", "router")
    ] == [
        ("router=plugin shared_experts=plugin", 0, True),
        (f"router=plugin shared_experts={failed}", 1, False),
        (f"router={failed}", 1, False),
    ]


def agrees_with_vllms_router(worker, rule):
    from types import SimpleNamespace

    from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
    from vllm.model_executor.layers.fused_moe.router.router_factory import create_fused_moe_router

    from ep_plugin.engines.vllm.router import RunnersRouter

    experts, rule = rule["global_num_experts"], dict(rule)
    with worker.building(worker.config(None)):
        if rule.pop("biased", False):
            rule["e_score_correction_bias"] = torch.rand(experts, dtype=torch.float32) / 4
        if rule.pop("hashed", False):
            rule["hash_indices_table"] = torch.zeros((4, 6), dtype=torch.int32)
        parts = {"gate": GateLinear(64, experts), "router": create_fused_moe_router(**rule)}
        ours = RunnersRouter(SimpleNamespace(**parts))
        return ours.why_not() or ours.fault()


GROUPED = {"use_grouped_topk": True, "num_expert_group": 8}
V4 = {"scoring_func": "sqrtsoftplus", "routed_scaling_factor": 1.5, "biased": True}
RULES = {
    "v2-lite": (64, 6, GROUPED | {"num_expert_group": 1, "topk_group": 1, "renormalize": False}),
    "v2": (
        160,
        6,
        GROUPED | {"topk_group": 3, "renormalize": False, "routed_scaling_factor": 16.0},
    ),
    "r1": (256, 8, GROUPED | {"topk_group": 4, "scoring_func": "sigmoid", "biased": True}),
    "qwen3": (128, 8, {}),
    "v4": pytest.param((384, 6, V4), marks=pytest.mark.gpu),  # the CPU build lacks its kernel
}


@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
def test_the_router_chooses_as_vllms_does(vllm_ranks, rule):
    experts, topk, rest = rule
    rule = {"global_num_experts": experts, "top_k": topk} | rest
    assert vllm_ranks(1, 1).run(agrees_with_vllms_router, rule) == [None]


def test_a_router_with_a_table_stays_vllms(vllm_ranks):
    rule = {"global_num_experts": 16, "top_k": 6, "hashed": True} | V4
    assert vllm_ranks(1, 1).run(agrees_with_vllms_router, rule) == ["it has hash_indices_table"]


def compiled(worker):
    block = Block(worker, False)
    block.moe = torch.compile(block.moe, fullgraph=True, backend="eager")
    block.check()


@pytest.mark.gpu
def test_a_compiled_model_adds_the_shared_expert_once(vllm_ranks):
    vllm_ranks(1, 1).run(compiled)

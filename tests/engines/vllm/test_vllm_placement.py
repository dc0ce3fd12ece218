"""Uneven, round-robin and redundant placements in vLLM's own layer, filled by its own loader, and
EPLB's own rearrangement of our parameters."""

from functools import partial
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from support import oracle
from support.in_vllm import balance
from support.placed_layers import (
    BF16,
    HIDDEN,
    INNER,
    MOVES,
    PREFIXES,
    ROLES,
    TOPK,
    Balanced,
    Step,
    build,
    captured,
    poison,
    quantization,
    random_layers,
)

from ep_plugin.errors import LoadError
from integration.demo.tiny_model import WEIGHTS

pytestmark = [pytest.mark.vllm, pytest.mark.slow]


def held(runner):
    return (runner.routed_experts.expert_map >= 0).nonzero().flatten().tolist()


def with_placement(worker, strategy, groups, kind, folder):
    config, layers = worker.config({}), random_layers(5, kind)
    config.parallel_config.expert_placement_strategy = strategy
    quant_config = quantization(kind, layers, folder / f"{worker.rank}.gguf")
    runners = build(worker, config, layers, quant_config, num_expert_group=groups)
    assert runners[0].routed_experts._expert_routing_tables() is None  # no id is remapped
    step = Step(worker, config, runners, layers, kind)
    step.check(step.run())
    return held(runners[0])


@pytest.mark.parametrize(
    ("strategy", "groups", "kind"),
    [
        ("linear", 5, "fp8"),
        ("round_robin", 1, BF16),
        ("round_robin", 5, BF16),
        ("round_robin", 5, "fp8"),
        ("round_robin", 5, "gguf"),
    ],
    ids=str,
)
def test_five_experts_on_two_ranks(workers, mode, tmp_path, strategy, groups, kind):
    alternates = strategy == "round_robin" and groups > 1 and mode == "tp2"
    placement = [[0, 2, 4], [1, 3]] if alternates else [[0, 1, 2], [3, 4]]
    assert workers.run(with_placement, strategy, groups, kind, tmp_path) == placement


def as_eight_ranks(worker, strategy):
    """Each in turn, summed as vLLM's all-reduce would."""
    from vllm.forward_context import set_forward_context

    matrices = oracle.random_experts(30, HIDDEN, INNER, BF16)
    x, weights, _ = oracle.random_batch(30, HIDDEN, 30, TOPK, BF16)
    ids = torch.stack([torch.arange(30), torch.arange(30).roll(7)], dim=1).int()
    config, total, placement = worker.config({}), 0, []
    config.parallel_config.expert_placement_strategy = strategy
    for rank in range(8):
        config.compilation_config.static_forward_context.clear()
        tp_rank = "vllm.model_executor.layers.fused_moe.config.get_tensor_model_parallel_rank"
        with mock.patch(tp_rank, return_value=rank):
            (runner,) = build(worker, config, [matrices], tp_size=8, num_expert_group=3)
        with set_forward_context(None, config, len(x)):
            batch = (tensor.to(worker.device) for tensor in (x, weights, ids))
            total += runner.routed_experts.forward_modular(*batch).float()
        placement.append(held(runner))
    oracle.assert_rows_close(total, oracle.moe(x, *matrices, weights, ids), BF16)
    return placement


@pytest.mark.parametrize("mode", ["tp2"], indirect=True)
def test_thirty_experts_on_eight_ranks(workers):
    linear, _ = workers.run(as_eight_ranks, "linear")
    assert linear == [part.tolist() for part in torch.arange(30).split([4] * 6 + [3] * 2)]
    alternating, _ = workers.run(as_eight_ranks, "round_robin")
    assert alternating == [list(range(rank, 30, 8)) for rank in range(8)]


def moved(worker, experts, kind, folder, in_a_graph, whose="auto"):
    model = Balanced(worker, kind, experts, whose, folder=folder)
    model.check(0)
    outputs = captured(model.step(0)) if in_a_graph else None
    for placement in MOVES[experts]:
        model.served.step_when_due()
        assert model.served.placement == placement
        model.check(0, outputs)


@pytest.mark.parametrize("experts", [6, 5], ids=["no-redundancy", "redundant"])
@pytest.mark.parametrize("kind", [BF16, "fp8", "gguf"], ids=str)
def test_moving_experts_changes_no_output(workers, tmp_path, kind, experts):
    workers.run(moved, experts, kind, tmp_path, False)


def test_moving_vllms_own_experts_changes_no_output(workers, tmp_path):
    workers.run(moved, 5, BF16, tmp_path, False, "engine")


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["dp2"], indirect=True)
@pytest.mark.parametrize("kind", [BF16, "fp8", "gguf"], ids=str)
def test_a_graph_captured_before_a_move_stays_right(workers, tmp_path, kind):
    workers.run(moved, 5, kind, tmp_path, True)


def communicator_for(worker, kind, folder):
    config, layers = balance(worker.config({}), 3), random_layers(5, kind)
    config.parallel_config.eplb_config.communicator = "nixl"
    quant_config = quantization(kind, layers, folder / f"{worker.rank}.gguf")
    runners = build(worker, config, layers, quant_config)
    starts = [weight.data_ptr() for runner in runners for weight in runner.get_expert_weights()]
    return config.parallel_config.eplb_config.communicator, len(set(starts)) == len(starts)


@pytest.mark.parametrize("mode", ["dp2"], indirect=True)
def test_nixl_is_never_given_the_same_memory_twice(workers, tmp_path):
    assert workers.run(communicator_for, "gguf", tmp_path) == [("torch_gloo", False)] * 2
    assert workers.run(communicator_for, BF16, tmp_path) == [("nixl", True)] * 2


def loads_every_copy(worker):
    """With DeepSeek's own loaders, at first and after a move. One expert is twice on a rank."""
    from vllm.config import set_current_vllm_config
    from vllm.distributed.eplb.eplb_state import EplbState
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.model_executor.model_loader.utils import initialize_model

    config = worker.config({}, speculative_config={"method": "mtp", "num_speculative_tokens": 1})
    balance(config, redundant=18).parallel_config.enable_ep_weight_filter = True
    stored, checked = load_file(worker.model / WEIGHTS), []

    def assert_loads(load, layers, placement):
        for layer in layers:
            poison(layer)
        with set_current_vllm_config(config):
            load()
        for layer in layers:
            parameters = [*layer.w13_weight.chunk(2, dim=1), layer.w2_weight]
            own = placement.chunk(2)[worker.rank].tolist()
            for role, parameter in zip(ROLES, parameters, strict=True):
                wanted = [stored[f"{layer.layer_name}.{e}.{role}_proj.weight"] for e in own]
                assert torch.equal(parameter.cpu(), torch.stack(wanted)), layer.layer_name

    for model_config in (config.model_config, config.speculative_config.draft_model_config):
        with worker.building(config):
            model = initialize_model(config, model_config=model_config)
        layers = [runner.routed_experts for runner in model.moe_layers]
        load = partial(get_model_loader(config.load_config).load_weights, model, model_config)
        assert_loads(load, layers, torch.arange(34) % 16)

        state = EplbState(config.parallel_config, worker.device)
        state.add_model(model, model_config)
        later = torch.tensor([*range(7)] * 2 + [9, 9, 9] + [*range(7, 16)] + [15] * 8)
        next(iter(state.model_states.values()))._commit_eplb_maps(later.repeat(len(layers), 1))
        assert_loads(partial(model.load_weights, stored.items()), layers, later)
        checked += [layer.layer_name for layer in layers]
    return checked


@pytest.mark.parametrize("mode", ["dp2"], indirect=True)
def test_a_model_and_its_draft_load_every_redundant_expert(workers):
    assert workers.run(loads_every_copy) == [[*PREFIXES, "model.layers.3.mlp.experts"]] * 2


def filtered_round_robin(worker):
    config = worker.config({})
    parallel = config.parallel_config
    parallel.enable_expert_parallel = parallel.enable_ep_weight_filter = True
    parallel.expert_placement_strategy = "round_robin"
    try:
        return worker.build_model(config).moe_layers[0].routed_experts.expert_placement_strategy
    except LoadError as error:
        return str(error)


def test_the_weight_filter_is_refused_where_it_would_skip_the_wrong_experts(workers, mode):
    for outcome in workers.run(filtered_round_robin):
        assert outcome == "round_robin" if mode == "tp2" else "falls back to linear" in outcome

"""New weights for layers whose experts EPLB moves, by each of vLLM's ways, and what is refused."""

import copy
import logging
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from support import oracle
from support.placed_layers import (
    BF16,
    MOVES,
    Balanced,
    captured,
)

from ep_plugin.errors import LoadError

pytestmark = [pytest.mark.vllm, pytest.mark.slow]


def by_reload(served, weights):
    served.worker.reload_weights(weights)


def by_update(served, weights):
    served.worker.start_weight_update()
    for start in range(0, len(weights), 7):
        served.worker.update_weights({"weights": weights[start : start + 7]})
    served.worker.finish_weight_update()


def by_direct_update(served, weights):
    """vLLM's default with a weight transfer back end: the loaders write in place."""
    from vllm.model_executor.model_loader.reload.direct import record_checkpoint_layout

    record_checkpoint_layout(served.model)
    by_update(served, weights)


def by_load_weights(served, weights):
    """As a trainer's worker extension may, and as sparse_nccl does."""
    served.model.load_weights(weights)


def reloaded(worker, kind, whose, ways, in_a_graph=False):
    model = Balanced(worker, kind, whose=whose)
    served = model.served
    model.check(0)
    outputs = captured(model.step(0)) if in_a_graph else None
    placements = iter(MOVES[5])
    for version, way in enumerate(ways, 1):
        way(served, model.weights(version))
        model.check(version, outputs)
        if placement := next(placements, None):
            served.step_when_due(retries=1)
            assert served.placement == placement
            model.check(version, outputs)


@pytest.mark.parametrize(
    ("mode", "kind", "whose", "ways"),
    [
        ("dp2", "fp8", "plugin", [by_reload, by_update, by_load_weights]),
        ("dp2", "mxfp4", "plugin", [by_direct_update, by_direct_update]),
        ("dp2", "fp8", "engine", [by_reload, by_update, by_reload]),
        ("dp2", BF16, "engine", [by_direct_update, by_direct_update]),
        ("tp2", BF16, "engine", [by_update, by_reload]),
    ],
    indirect=["mode"],
    ids=lambda value: value[0].__name__ if isinstance(value, list) else str(value),
)
def test_a_reload_fills_the_places_that_experts_have_now(workers, kind, whose, ways):
    workers.run(reloaded, kind, whose, ways)


def reloaded_under_a_graph(worker, whose):
    with mock.patch.dict(oracle.TOLERANCE, {"fp8": oracle.VLLM_FP8} if whose == "engine" else {}):
        reloaded(worker, "fp8", whose, [by_reload, by_update, by_reload], True)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["dp2"], indirect=True)
@pytest.mark.parametrize("whose", ["plugin", "engine"])
def test_a_graph_captured_before_a_reload_stays_right(workers, whose):
    workers.run(reloaded_under_a_graph, whose)


def reloaded_during_a_move(worker, way):
    """Rank 1 gets the request one step later than rank 0, and a layer waits in the buffers."""
    model = Balanced(worker, BF16, background=True)
    served, first = model.served, model.served.placement
    served.step_when_due()
    served.wait_for_a_copy()
    served.eplb.step()
    served.wait_for_a_copy()
    for rank in range(2):
        if worker.rank == rank:
            way(served, model.weights(1))
        served.eplb.step()
    served.finish_moving()
    model.check(1)
    assert served.placement == [MOVES[5][0][0], first[1]]

    served.step_when_due(retries=1)
    served.finish_moving()
    assert served.placement == MOVES[5][1]
    model.check(1)
    served.eplb.stop_async_loop()


@pytest.mark.parametrize("mode", ["dp2"], indirect=True)
@pytest.mark.parametrize("way", [by_reload, by_update, by_load_weights])
def test_a_move_in_the_background_brings_no_old_weights_back(workers, way):
    workers.run(reloaded_during_a_move, way)


def reloaded_in_turn(worker):
    """As behind an external load balancer. Later, a reload fails on one rank and is repeated."""
    model = Balanced(worker, BF16)
    served, first = model.served, model.served.placement
    if worker.rank == 0:
        by_reload(served, model.weights(1))
    with mock.patch.object(logging.getLogger("ep_plugin.engines.vllm.moves"), "warning") as warn:
        served.step_when_due(retries=3)
    assert [call.args[1] for call in warn.call_args_list] == [[1, 0]] * (worker.rank == 0)

    if worker.rank == 1:
        served.worker.start_weight_update()
    served.step_when_due(retries=3)
    assert served.placement == first
    if worker.rank == 1:
        served.worker.update_weights({"weights": model.weights(1)})
        served.worker.finish_weight_update()
    served.step_when_due(retries=1)
    assert served.placement == MOVES[5][0]
    model.check(1)

    if worker.rank == 0:
        by_reload(served, model.weights(2))
    else:
        with pytest.raises(ValueError, match="invalid literal"):
            by_reload(served, [("unknown.weight", torch.zeros(1))])
    by_reload(served, model.weights(3))
    served.step_when_due(retries=1)
    assert served.placement == MOVES[5][1]
    model.check(3)


@pytest.mark.parametrize("mode", ["dp2"], indirect=True)
def test_no_expert_moves_until_every_rank_has_reloaded(workers):
    workers.run(reloaded_in_turn)


def loaded_in_turn(worker):
    model = Balanced(worker, BF16)
    served, first = model.served, model.served.placement
    for rank in range(2):
        assert served.placement == first
        if worker.rank == rank:
            by_load_weights(served, model.weights(1))
        served.step_when_due(retries=3)
    assert served.placement == MOVES[5][0]
    model.check(1)


@pytest.mark.parametrize("mode", ["dp2"], indirect=True)
def test_nor_until_a_worker_extension_has_loaded_weights_on_every_rank(workers):
    workers.run(loaded_in_turn)


def refusals(worker, folder):
    from ep_plugin.engines.vllm.reloads import ReloadGuard

    model = Balanced(worker, BF16)
    served, config = model.served, model.config
    served.worker.save_sharded_state(str(folder))
    assert list(folder.glob("*.safetensors"))
    served.step_when_due()

    def refused(message, call, *args, **kwargs):
        with pytest.raises(LoadError, match=f"{message}.* nothing was changed"):
            call(*args, **kwargs)

    ReloadGuard(kept := copy.copy(served.worker), keeps_layers=lambda: True)
    refused("loader does not follow EPLB's moves", kept.reload_weights, model.weights(1))
    refused("sleep at level 2", kept.sleep, level=2)

    zeros = [(name, torch.zeros_like(p)) for name, p in served.model.named_parameters()]
    refused("kernel format", served.worker.reload_weights, zeros, is_checkpoint_format=False)
    refused("after EPLB has moved", served.worker.save_sharded_state, str(folder))
    refused("after EPLB has moved", served.worker.save_tensorized_model, None)
    config.load_config.load_format = "modelexpress"
    refused("modelexpress", served.worker.reload_weights)
    config.weight_transfer_config = SimpleNamespace(backend="connex")
    refused("back end connex", served.worker.start_weight_update)
    refused("back end connex", served.worker.start_draft_weight_update)

    layer = served.model.moe_layers[0].routed_experts
    with pytest.raises(LoadError, match="all of a rank's experts at once"):  # as Llama 4 loads
        layer.weight_loader(layer.w2_weight, torch.zeros_like(layer.w2_weight), "weight", "w2", 0)
    refused("as one tensor", served.worker.reload_weights, model.weights(1))
    assert not served.worker.has_incomplete_weight_update()
    model.check(0)

    model = Balanced(worker, "gguf", folder=folder)
    model.config.model_config.quantization = "ep_plugin_gguf"
    for call in (model.served.worker.reload_weights, model.served.worker.start_weight_update):
        refused("weights of a GGUF", call)
    model.check(0)


@pytest.mark.parametrize("mode", ["dp2"], indirect=True)
def test_what_cannot_be_reloaded_right_is_refused_and_changes_nothing(workers, tmp_path):
    workers.run(refusals, tmp_path)


def refused_by_an_executor(worker):
    from ep_plugin.engines.vllm import reloads

    served = Balanced(worker, BF16).served
    with mock.patch.object(reloads, "_executor"):  # as if under the executor's loop
        try:
            return served.worker.reload_weights([("unknown", None)], is_checkpoint_format=False)
        except LoadError:
            return "raised"


@pytest.mark.parametrize("mode", ["tp2"], indirect=True)
def test_a_refusal_leaves_no_reply_unread(workers):
    assert workers.run(refused_by_an_executor) == [None, "raised"]

"""What a worker sets up as vLLM finishes loading a whole model on two ranks."""

from unittest import mock

import pytest
import torch
from support.in_vllm import become_worker
from support.processes import Processes

from ep_plugin.errors import LoadError
from ep_plugin.experts import Experts

pytestmark = pytest.mark.vllm


def load(worker, moe_layers):
    """The routed layers, as they are before vLLM sizes its KV cache."""
    config = worker.config({}, hf_overrides={"num_hidden_layers": 1 + moe_layers})
    config.parallel_config.enable_expert_parallel = True
    layers = [
        m for m in worker.build_model(config).modules() if type(m).__name__ == "RoutedExperts"
    ]
    with worker.building(config):
        for layer in layers:
            for weights in (layer.w13_weight, layer.w2_weight):
                weights.data.normal_(std=0.05)
            layer.quant_method.process_weights_after_loading(layer)
    return [layer.quant_method._routed for layer in layers]


def one_set_of_buffers(worker):
    one, many = load(worker, 1), load(worker, 58)
    assert [layer.index for layer in many] == list(range(1, 59))
    (transport,) = {layer.transport for layer in many}
    assert transport.shape == one[0].transport.shape
    if torch.cuda.is_available():
        assert transport.buffer_bytes == one[0].transport.buffer_bytes


def wrong_on_one_rank(worker):
    run = Experts.run

    def lost(self, x, weights, ids, out, *rest):
        run(self, x, weights, ids, out, *rest)
        out.mul_(1 - worker.rank)

    with (
        mock.patch.object(Experts, "run", lost),
        pytest.raises(LoadError, match=r"the self-check of layer 1 over \w+ failed: in a step of"),
    ):
        load(worker, 1)


def other_vllm(worker):
    with (
        mock.patch("vllm.__version__", f"0.35.{worker.rank}"),
        pytest.raises(LoadError, match=r"vLLM's version: 0.35.0 on rank 0, 0.35.1 on rank 1"),
    ):
        load(worker, 1)


def test_layers_share_one_transport_and_a_bad_rank_stops_the_load(tiny, tmp_path):
    with Processes(2, become_worker, tiny("v3"), tmp_path / "store", 2) as workers:
        for case in (one_set_of_buffers, wrong_on_one_rank, other_vllm):
            workers.run(case)

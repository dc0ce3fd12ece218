"""What a worker sets up as vLLM finishes loading a whole model on two ranks."""

from unittest import mock

import pytest
import torch
from support.in_vllm import become_worker
from support.processes import Processes
from support.profiles import TILES, entry, tiled, write

from ep_plugin.errors import LoadError
from ep_plugin.experts.backends import Batch
from ep_plugin.experts.backends.tiled import tiles_for
from ep_plugin.experts.swiglu import Experts
from ep_plugin.ops.device import describe
from ep_plugin.tuning import Key

pytestmark = pytest.mark.vllm


def load(worker, moe_layers):
    """The routed layers, as they are before vLLM sizes its KV cache."""
    return [layer.quant_method.attachment._routed for layer in load_modules(worker, moe_layers, {})]


def load_modules(worker, moe_layers, flag):
    config = worker.config(flag, hf_overrides={"num_hidden_layers": 1 + moe_layers})
    config.parallel_config.enable_expert_parallel = True
    layers = [
        m for m in worker.build_model(config).modules() if type(m).__name__ == "RoutedExperts"
    ]
    with worker.building(config):
        for layer in layers:
            for weights in (layer.w13_weight, layer.w2_weight):
                weights.data.normal_(std=0.05)
            layer.quant_method.process_weights_after_loading(layer)
    return layers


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


def profiled(worker, folder):
    path, on_gpu = folder / f"{worker.rank}.json", torch.cuda.is_available()
    flag = {
        "profile": str(path),
        "require_profile": True,
        "transport": "collective",
        "family": "ht",
        "experts": "plugin",
    }
    gpu = describe(worker.device).names[0]
    config = worker.config(flag)
    config.parallel_config.enable_expert_parallel = True
    capacity = config.scheduler_config.max_num_batched_tokens
    key = Key(gpu, "collective", 2, 2 - on_gpu, 1024, 4, 8, "bf16", "ht", capacity, 1 + on_gpu)
    if worker.rank == 0:
        write(path, entry(key))
    with pytest.raises(LoadError, match=r"on rank 1: .*1.json\" cannot be read"):
        worker.build_model(config)  # which reads no weight

    if describe(worker.device).sm == 90:  # the Hopper kernels take this layer, and keep it
        write(path, entry(key, tiled(16, 256, "dense", (3, 8, TILES))))
        (layer,) = load_modules(worker, 1, flag)
        experts = layer.quant_method._experts(layer)
        backend, _ = experts.choose(Batch(8, 4, 16), torch.bfloat16)
        assert not experts.tuned and backend.name == "decode"
        return

    write(path, entry(key, tiled(16, 512, "dense", (3, 8, TILES))))
    with pytest.raises(LoadError, match=r"require_profile .* for intermediate 512, not 256"):
        load_modules(worker, 1, flag)

    write(path, entry(key, tiled(16, 256, "dense", (3, 8, TILES))))
    with mock.patch.object(Experts, "compile", autospec=True, side_effect=Experts.compile) as built:
        layers = load_modules(worker, 3, flag)
    assert [t.tiles for call in built.mock_calls for t in call.args[0].tuned] == [TILES]
    for layer in layers:
        experts = layer.quant_method._experts(layer)
        used = [tiles_for(experts, Batch(2 * n, 4, 16), torch.bfloat16) for n in (2, 3, 8, 9)]
        assert [tiles == TILES for tiles in used] == [False, True, True, False]


@pytest.mark.slow
def test_layers_share_one_transport_and_a_bad_rank_stops_the_load(tiny, tmp_path):
    with Processes(2, become_worker, tiny("v3"), tmp_path / "store", 2) as workers:
        for case in (one_set_of_buffers, wrong_on_one_rank, other_vllm):
            workers.run(case)
        workers.run(profiled, tmp_path)

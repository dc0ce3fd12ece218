"""vLLM sizes the KV cache around our buffers. These tests need the GPU to themselves."""

import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import scrapes, serving
from support.replies import post_json
from support.scrapes import totals

from integration.demo import latency, tiny_model
from integration.demo.server import plugin_flag

pytestmark = [pytest.mark.vllm, pytest.mark.serve, pytest.mark.gpu]

RANKS, CAPACITY, HIDDEN, TOPK = 2, 16384, 7168, 4  # for 896 MiB of buffers on each rank
FULL_BATCHES = 3
UTILIZATION = 0.2
CACHE_BYTES_PER_TOKEN = tiny_model.NUM_LAYERS * (512 + 64) * 2
SLACK = 256 << 20  # for code that loads late, NCCL's connections and rounding to pages

PLUGIN = plugin_flag(transport="peer")
ENGINE = [
    *serving.parallel(dp=RANKS),
    "--worker-cls=support.gpu_worker.SizingWorker",
    "--api-server-count=1",
    f"--gpu-memory-utilization={UTILIZATION}",
    f"--max-num-batched-tokens={CAPACITY}",
    f"--max-model-len={CAPACITY + 64}",
    "--max-num-seqs=8",
    "--no-enable-prefix-caching",
]


@dataclass
class Usage:
    """Bytes of one rank. As in vLLM's budget, they leave out the CUDA context and NCCL's set-up."""

    share: int
    held: int  # after the batches, says the driver
    resident: int  # the same without torch's idle blocks
    transient: int  # the most that a step added to that, says torch
    cache: int
    workspace: int  # of vLLM's own expert kernels
    buffers: int

    @property
    def needed(self):
        return self.resident + self.transient

    @property
    def fixed(self):
        return self.resident - self.cache - self.workspace

    def __str__(self):
        return " ".join(f"{name}={size >> 20}" for name, size in asdict(self).items())


def write_lopsided_model(folder):
    """Its routers send every token to the first half of the experts, which rank 0 has."""
    tiny_model.write_v3(
        folder, hidden_size=HIDDEN, num_experts_per_tok=TOPK, initializer_range=0.015,
        max_position_embeddings=32768, rope_parameters=tiny_model.YARN | {"factor": 64.0},
    )  # fmt: skip
    weights = folder / tiny_model.WEIGHTS
    tensors = {name: tensor.clone() for name, tensor in load_file(weights).items()}
    for name, tensor in tensors.items():
        if name.endswith("e_score_correction_bias"):
            tensor[: len(tensor) // RANKS] = 4
    save_file(tensors, weights, {"format": "pt"})


def free_for_each_rank():
    return torch.cuda.mem_get_info(0)[0] // RANKS


def measure(model, arguments, extensible, folder):
    """A scrape and the usage, after full batches on all ranks."""
    sizing = f"--{'' if extensible else 'no-'}enable-extensible-kv-cache"
    prompt = [position % 256 for position in range(CAPACITY)]
    _, total = torch.cuda.mem_get_info(0)  # this process's context is made before the server starts
    with (
        mock.patch("integration.demo.server.small_engine", list),  # which fixes the cache's size
        mock.patch.dict(os.environ, VLLM_SERVER_DEV_MODE="1"),  # for /collective_rpc
        serving.start(model, [*ENGINE, sizing, *arguments], folder) as server,
        ThreadPoolExecutor(RANKS * FULL_BATCHES) as pool,
    ):
        streams = [server.stream(prompt, 1, rank) for rank in [*range(RANKS)] * FULL_BATCHES]
        assert {len(answer) for answer in pool.map(list, streams)} == {1}
        samples, free = scrapes.samples(latency.settled(server.get)), free_for_each_rank()
        reply = post_json(server, "/collective_rpc", {"method": "release_and_report"})
        report = reply["results"][0]
        assert report["extensible"] == extensible
        return samples, Usage(
            share=int(UTILIZATION * total),
            held=report["free_at_first"] - free,
            resident=report["free_at_first"] - free_for_each_rank(),
            transient=report["transient"],
            cache=report["cache_tokens"] * CACHE_BYTES_PER_TOKEN,
            workspace=report["workspace"],
            buffers=int(totals(samples, "buffer_bytes").get("0", 0)),
        )


@pytest.fixture
def served(hopper, made_once, record_property):
    def get(name, arguments, extensible):
        def make(folder):
            model = made_once("lopsided", write_lopsided_model)
            result = measure(model, arguments, extensible, folder)
            (folder / "result").write_bytes(pickle.dumps(result))

        name = f"{name}-{'measured' if extensible else 'estimated'}"
        samples, usage = pickle.loads((made_once(name, make) / "result").read_bytes())
        print(summary := f"MiB of a rank, {name}: {usage}")
        record_property("summary", summary)
        return samples, usage

    return get


# By default vLLM measures what is free after the warm-up. With NIXL it often cannot, and estimates
# that from one profile run.
@pytest.mark.parametrize("extensible", [True, False], ids=["measured", "estimated"])
def test_full_batches_with_the_worst_routing_stay_within_the_share(served, extensible):
    samples, ours = served("plugin", PLUGIN, extensible)
    tokens = FULL_BATCHES * CAPACITY * tiny_model.NUM_MOE_LAYERS
    assert totals(samples, "tokens_total") == {"0": tokens, "1": tokens}
    assert totals(samples, "expert_tokens_total") == {"0": RANKS * tokens * TOPK, "1": 0}
    assert ours.buffers >= 4 * RANKS * CAPACITY * HIDDEN > 3 * SLACK

    assert ours.needed <= ours.share + SLACK
    if extensible:  # vLLM's estimate leaves out the blocks that torch keeps idle
        assert ours.held <= ours.share + SLACK
    # So uncounted buffers would have failed above, and none are counted twice.
    assert max(ours.held, ours.needed) + ours.buffers > ours.share + SLACK


def test_the_cache_loses_no_more_than_our_buffers(served):
    (_, ours), (_, stock) = served("plugin", PLUGIN, True), served("stock", [], True)
    assert stock.cache - ours.cache <= ours.buffers + SLACK
    # Stock vLLM's workspace could hide memory that the load's compilation or self-check has kept.
    assert abs(ours.fixed - stock.fixed - ours.buffers) <= SLACK

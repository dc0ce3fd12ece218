"""Two of vLLM's layers on two ranks, filled by its loader, whose experts EPLB can move."""

from functools import cache, partial
from unittest import mock

import torch

from ep_plugin.checkpoints.gguf.checkpoint import Checkpoint
from ep_plugin.checkpoints.gguf.weights import ExpertWeight, GgufWeights
from ep_plugin.formats import mxfp4
from support import blocks, eplb, gguf_files, oracle
from support.in_vllm import balance, become_worker, checkpoint_of, route_as_given

HIDDEN, INNER, TOPK = 256, 512, 2
BF16 = torch.bfloat16
ROLES = ("gate", "up", "down")
PREFIXES = ["model.layers.1.mlp.experts", "model.layers.2.mlp.experts"]
# As in a Q4_K_M file, layers differ. EPLB's buffer is shaped as the first.
GGUF_FORMATS = [("q4_k", "q8_0", "q4_k"), (BF16, "q5_0", "q6_k")]

# For a number of logical experts, the one in each physical place of each layer, move after move.
# Experts change rank, change place within a rank, and arrive twice on one rank.
MOVES = {
    6: [[[5, 1, 0, 2, 4, 3], [3, 4, 5, 0, 1, 2]], [[2, 3, 4, 5, 0, 1], [3, 4, 5, 0, 1, 2]]],
    5: [
        [[4, 4, 1, 0, 3, 3, 2, 0], [2, 2, 2, 4, 3, 0, 1, 3]],
        [[2, 3, 3, 3, 4, 1, 0, 4], [0, 1, 3, 1, 2, 4, 4, 0]],
    ],
}


def set_up(rank, model, store, dp, tp):
    eplb.allow_on_cpu()
    return become_worker(rank, model, store, dp, tp, eplb=True)


@cache
def random_layers(experts, kind, version=0):
    """Gate, up and down of each layer."""
    shapes = [(INNER, HIDDEN), (INNER, HIDDEN), (HIDDEN, INNER)]
    layers = []
    for index, formats in enumerate(GGUF_FORMATS):
        kinds = formats if kind == "gguf" else [kind] * 3
        gate, up, down = (
            oracle.random_matrix(experts, *shapes[i], kinds[i], 6 * version + 3 * index + i)
            for i in range(3)
        )
        if kind == "fp8":  # a scale that stays behind is then wrong by 100 times
            up.scales[::3] *= 100
            down.scales[::2] *= 100
        layers.append([gate, up, down])
    return layers


def as_stored(matrix):
    if matrix.format == "dense":
        return matrix.data.float().numpy()
    return matrix.file_bytes.numpy(), blocks.type_of(matrix.format)


def quantization(kind, layers, path):
    from vllm.model_executor.layers.quantization.fp8 import Fp8Config

    if kind != "gguf":
        return Fp8Config(weight_block_size=[128, 128]) if kind == "fp8" else None
    from ep_plugin.engines.vllm.gguf.quantization import GgufConfig

    tensors = {
        f"{prefix}.{role}": as_stored(matrix)
        for prefix, matrices in zip(PREFIXES, layers, strict=True)
        for role, matrix in zip(ROLES, matrices, strict=True)
    }
    config = GgufConfig()
    config.weights = GgufWeights()
    for name, tensor in Checkpoint.open(gguf_files.write(path, {}, tensors)).tensors.items():
        prefix, _, role = name.rpartition(".")
        stored = ExpertWeight(tensor, range(tensor.shape[1]))
        config.weights.experts.setdefault(prefix, {})[role] = stored
    return config


def poison(layer):
    """Fresh memory may well hold the weights of an earlier test."""
    for name, parameter in layer.named_parameters():
        if name != "e_score_correction_bias":
            parameter.data.view(torch.uint8).fill_(255)


def build(worker, config, layers, quant_config=None, **arguments):
    from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
    from vllm.model_executor.model_loader.reload import record_metadata_for_reloading

    parallel, runners = config.parallel_config, []
    parallel.enable_expert_parallel = True
    with worker.building(config):
        for prefix, matrices in zip(PREFIXES, layers, strict=False):
            runner = FusedMoEFactory(
                matrices[0].num_experts, TOPK, HIDDEN, INNER, prefix=prefix,
                quant_config=quant_config, custom_routing_function=route_as_given,
                enable_eplb=parallel.enable_eplb,
                num_redundant_experts=parallel.eplb_config.num_redundant_experts, **arguments,
            )  # fmt: skip
            layer = runner.routed_experts
            theirs = config.additional_config["ep_plugin"].get("experts") == "engine"
            assert type(layer.quant_method).__module__.startswith("vllm" if theirs else "ep_plugin")
            record_metadata_for_reloading(runner)
            poison(layer)
            if matrices[-1].format in blocks.NAMES:
                layer.quant_method.load(layer)
            else:
                list(runner.load_weights(checkpoint_of(matrices)))
            layer.quant_method.process_weights_after_loading(layer)
            runners.append(runner)
    return runners


class Step:
    """One batch for each engine, of unequal sizes and with masked ids, through every layer."""

    def __init__(self, worker, config, runners, layers, kind):
        self.config, self.runners, self.kind = config, runners, kind
        self.counts, engine = [48, 37][: worker.dp], worker.rank // worker.tp
        self.tokens, experts = self.counts[engine], layers[0][0].num_experts
        x, weights, ids = oracle.random_batch(self.tokens, HIDDEN, experts, TOPK, BF16, engine)
        ids[1, 0] = ids[2] = -1
        self.wanted = [oracle.moe(x, *matrices, weights, ids) for matrices in layers]
        routing = torch.cat([weights, ids, torch.zeros(len(x), experts - 2 * TOPK)], dim=1)
        self.x, self.routing = x.to(worker.device), routing.to(worker.device)

    def run(self):
        from vllm.forward_context import set_forward_context

        across = torch.tensor(self.counts, dtype=torch.int32)
        with set_forward_context(None, self.config, self.tokens, across):
            return [runner(self.x.clone(), self.routing) for runner in self.runners]

    def check(self, outputs):
        for got, wanted in zip(outputs, self.wanted, strict=True):
            oracle.assert_rows_close(got, wanted, self.kind)


class Balanced:
    """Two layers under EPLB, which will take MOVES[experts] in turn."""

    def __init__(self, worker, kind, experts=5, whose="auto", background=False, folder=None):
        from support.reloading import Served, fp8_kernels

        redundant = len(MOVES[experts][0][0]) - experts
        config, layers = worker.config({"experts": whose}), random_layers(experts, kind)
        balance(config, redundant).parallel_config.eplb_config.use_async = background
        quant_config = quantization(kind, layers, folder and folder / f"{worker.rank}.gguf")
        # V4's quantization needs V4's configuration.
        as_v4 = mock.patch(
            "ep_plugin.engines.vllm.formats.weight_format", return_value=mxfp4.FORMAT
        )
        with as_v4 if kind == "mxfp4" else fp8_kernels():
            runners = build(worker, config, layers, quant_config)
        self.served = Served(config, runners, worker.device, MOVES[experts])
        self.step = lambda version: Step(
            worker, config, runners, random_layers(experts, kind, version), kind
        )
        self.config, self._layers = config, partial(random_layers, experts, kind)

    def weights(self, version):
        from support.reloading import checkpoint

        return checkpoint(self._layers(version))

    def check(self, version, outputs=None):
        """Against float64, with tokens for every copy of every expert."""
        step, (state,) = self.step(version), self.served.eplb.model_states.values()
        self.served.eplb.should_record_tensor.fill_(True)
        state.expert_load_pass.zero_()
        step.check(outputs() if outputs else step.run())
        assert state.expert_load_pass.all()


def captured(step):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        outputs = step.run()

    def replay(inputs=step):  # which must stay alive
        for output in outputs:
            output.fill_(torch.nan)
        graph.replay()
        return outputs

    return replay

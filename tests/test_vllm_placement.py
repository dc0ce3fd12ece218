"""Uneven, round-robin and redundant placements in vLLM's own layer, filled by its own loader, and
EPLB's own rearrangement of our parameters."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from support import blocks, eplb, gguf_files, oracle
from support.in_vllm import balance, become_worker, checkpoint_of, route_as_given
from support.processes import Processes

from ep_plugin.engines.gguf.checkpoint import Checkpoint
from ep_plugin.engines.gguf.weights import ExpertWeight, Weights
from ep_plugin.errors import LoadError
from integration.demo.tiny_model import WEIGHTS

pytestmark = pytest.mark.vllm
HIDDEN, INNER, TOPK = 256, 512, 2
BF16 = torch.bfloat16
ROLES = ("gate", "up", "down")
PREFIXES = ["model.layers.1.mlp.experts", "model.layers.2.mlp.experts"]
# As in a Q4_K_M file, layers differ. EPLB's buffer is shaped as the first.
GGUF_FORMATS = [("q4_k", "q8_0", "q4_k"), ("q4_k", "q5_0", "q6_k")]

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


@pytest.fixture(scope="module", params=["dp2", "tp2"])
def mode(request):
    return request.param


@pytest.fixture(scope="module")
def started(mode):
    """The latest processes of this mode."""
    latest = []
    yield latest
    for processes in latest:
        processes.close()


@pytest.fixture
def workers(mode, started, tiny, tmp_path):
    if not (started and started[-1].alive):
        sizes = (2, 1) if mode == "dp2" else (1, 2)
        started.append(Processes(2, set_up, tiny("mtp"), tmp_path / "store", *sizes))
    return started[-1]


def random_layers(experts, kind):
    """Gate, up and down of each layer."""
    shapes = [(INNER, HIDDEN), (INNER, HIDDEN), (HIDDEN, INNER)]
    layers = []
    for index, formats in enumerate(GGUF_FORMATS):
        kinds = formats if kind == "gguf" else [kind] * 3
        gate, up, down = (
            oracle.random_matrix(experts, *shapes[i], kinds[i], 3 * index + i) for i in range(3)
        )
        if kind == "fp8":  # a scale that stays behind is then wrong by 100 times
            up.scales[::3] *= 100
            down.scales[::2] *= 100
        layers.append([gate, up, down])
    return layers


def quantization(kind, layers, path):
    from vllm.model_executor.layers.quantization.fp8 import Fp8Config

    if kind != "gguf":
        return Fp8Config(weight_block_size=[128, 128]) if kind == "fp8" else None
    from ep_plugin.engines.vllm.gguf.quantization import GgufConfig

    tensors = {
        f"{prefix}.{role}": (matrix.file_bytes.numpy(), blocks.type_of(matrix.format))
        for prefix, matrices in zip(PREFIXES, layers, strict=True)
        for role, matrix in zip(ROLES, matrices, strict=True)
    }
    config = GgufConfig()
    config.weights = Weights()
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
            poison(layer)
            if matrices[0].format in blocks.NAMES:
                layer.quant_method.load(layer)
            else:
                list(runner.load_weights(checkpoint_of(matrices)))
            layer.quant_method.process_weights_after_loading(layer)
            runners.append(runner)
    return runners


def held(runner):
    return (runner.routed_experts.expert_map >= 0).nonzero().flatten().tolist()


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


def start_eplb(worker, config, runners):
    from vllm.distributed.eplb.eplb_state import EplbState
    from vllm.model_executor.models.interfaces import MixtureOfExperts

    moe = runners[0].moe_config
    model = SimpleNamespace(
        moe_layers=runners,
        num_moe_layers=len(runners),
        num_routed_experts=moe.num_logical_experts,
        num_logical_experts=moe.num_logical_experts,
        num_physical_experts=moe.num_experts,
        num_redundant_experts=moe.num_experts - moe.num_logical_experts,
        set_eplb_state=lambda *tables: MixtureOfExperts.set_eplb_state(model, *tables),
    )
    state = EplbState(config.parallel_config, worker.device)
    state.add_model(model, config.model_config)
    state.prepare_forward(config.model_config, config.scheduler_config.max_num_batched_tokens)
    (model_state,) = state.model_states.values()
    return model_state


def move(state, placement):
    from vllm.distributed import get_ep_group
    from vllm.distributed.eplb.rebalance_execute import rearrange_expert_weights_inplace

    old, new = state.physical_to_logical_map, torch.tensor(placement)
    weights, group = state.model.expert_weights, get_ep_group().device_group
    rearrange_expert_weights_inplace(
        old, new, weights, state.expert_buffer, group, state.communicator
    )
    state._commit_eplb_maps(new)


def moved(worker, experts, kind, folder, captured, whose="auto"):
    redundant = len(MOVES[experts][0][0]) - experts
    config, layers = (
        balance(worker.config({"experts": whose}), redundant),
        random_layers(experts, kind),
    )
    quant_config = quantization(kind, layers, folder / f"{worker.rank}.gguf")
    runners = build(worker, config, layers, quant_config)
    state = start_eplb(worker, config, runners)
    step = Step(worker, config, runners, layers, kind)
    step.check(step.run())
    if captured:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            outputs = step.run()

    for placement in MOVES[experts]:
        move(state, placement)
        state.expert_load_pass.zero_()
        if captured:
            for output in outputs:
                output.fill_(torch.nan)
            graph.replay()
        step.check(outputs if captured else step.run())
        assert state.expert_load_pass.all()  # every copy of every expert had tokens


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


def loads_every_copy(worker):
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.model_executor.model_loader.utils import initialize_model

    config = worker.config({}, speculative_config={"method": "mtp", "num_speculative_tokens": 1})
    balance(config, redundant=18).parallel_config.enable_ep_weight_filter = True
    stored = load_file(worker.model / WEIGHTS)
    logical = [[*range(16), 0], [*range(1, 16), 0, 1]][worker.rank]  # one is there twice
    checked = []
    for model_config in (config.model_config, config.speculative_config.draft_model_config):
        with worker.building(config):
            model = initialize_model(config, model_config=model_config)
        layers = [runner.routed_experts for runner in model.moe_layers]
        for layer in layers:
            poison(layer)
        with set_current_vllm_config(config):
            get_model_loader(config.load_config).load_weights(model, model_config)
        for layer in layers:
            parameters = [*layer.w13_weight.chunk(2, dim=1), layer.w2_weight]
            for role, parameter in zip(ROLES, parameters, strict=True):
                wanted = [stored[f"{layer.layer_name}.{e}.{role}_proj.weight"] for e in logical]
                assert torch.equal(parameter.cpu(), torch.stack(wanted)), layer.layer_name
            checked.append(layer.layer_name)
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

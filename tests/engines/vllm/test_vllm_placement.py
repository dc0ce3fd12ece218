"""Uneven, round-robin and redundant placements in vLLM's own layer, filled by its own loader, and
EPLB's own rearrangement of our parameters, also while they are reloaded."""

import logging
from functools import cache, partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from support import blocks, eplb, gguf_files, oracle
from support.in_vllm import balance, become_worker, checkpoint_of, route_as_given
from support.processes import Processes

from ep_plugin.checkpoints.gguf.checkpoint import Checkpoint
from ep_plugin.checkpoints.gguf.weights import ExpertWeight, GgufWeights
from ep_plugin.errors import LoadError
from ep_plugin.formats import mxfp4
from integration.demo.tiny_model import WEIGHTS

pytestmark = [pytest.mark.vllm, pytest.mark.slow]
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
def started():
    """The latest processes of each mode."""
    latest = {}
    yield latest
    for processes in latest.values():
        processes.close()


@pytest.fixture
def workers(mode, started, tiny, tmp_path):
    if not (mode in started and started[mode].alive):
        sizes = (2, 1) if mode == "dp2" else (1, 2)
        started[mode] = Processes(2, set_up, tiny("mtp"), tmp_path / "store", *sizes)
    return started[mode]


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
    model = Balanced(worker, BF16)
    served, config = model.served, model.config
    served.worker.save_sharded_state(str(folder))
    assert list(folder.glob("*.safetensors"))
    served.step_when_due()

    def refused(message, call, *args, **kwargs):
        with pytest.raises(LoadError, match=f"{message}.* nothing was changed"):
            call(*args, **kwargs)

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

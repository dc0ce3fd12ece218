"""The checker passes what keeps the contract, and names each planted fault."""

import json
import re

import pytest
import torch
from support import cluster, commands
from support.planted import RECEIVER, SOURCE, Careless, Planted
from support.processes import Processes

from ep_plugin.errors import InputError
from ep_plugin.options import Options
from ep_plugin.reference import FP4, quantize
from ep_plugin.runtime.connect import connect
from ep_plugin.tools.check.report import Case, CheckRequest
from ep_plugin.tools.check.strict import Checker, check, token_counts
from ep_plugin.tools.ranks.world import CommWorld
from ep_plugin.tools.workloads.models import PRESETS, Model, find_model
from ep_plugin.tools.workloads.payload import MAX_TOKENS, Payload
from ep_plugin.tools.workloads.routings import Router, generator, place_experts
from ep_plugin.transports.base import Shape
from ep_plugin.transports.topology import find_topology

WIRES = ["bf16", "fp8", "fp4"]
SMALL = CheckRequest(Model("small", hidden=416, num_experts=14, topk=3, intermediate=32), (9,), 16)


@pytest.fixture(scope="module")
def four_ranks(tmp_path_factory):
    """All tests share them, so one that leaves them out of step fails the next."""
    store = tmp_path_factory.mktemp("ranks") / "store"
    with Processes(4, cluster.join, 4, store, "collective", "cpu", None) as ranks:
        yield ranks


def world_of(rank, **options):
    topology = find_topology(rank.ranks, rank.device)
    options = Options(timeout_s=120, **options)
    return CommWorld(rank.ranks, topology, rank.device, False, options, lambda _: None)


def shape_of(request, fp8=None):
    model = request.model
    return Shape(model.hidden, model.topk, model.num_experts, request.capacity, torch.bfloat16, fp8)


def run_wrapped(rank, wire, fault, when):
    world, owners = world_of(rank, wire=wire), place_experts(14, rank.ranks.size, "linear")
    mine = [expert for expert, owner in enumerate(owners) if owner == rank.index]
    real = connect(world.options, shape_of(SMALL), rank.device, rank.ranks, mine, world.deadline)
    if fault is None:
        return Checker(SMALL, world, Careless(real.transport, mine), owners).run()
    transport = Planted(real.transport, fault, rank.index, mine, when)
    return Checker(SMALL, world, transport, owners).run()[1], transport.hit


def plant(ranks, wire, fault, when=1):
    """The mismatch, which all ranks must agree on, and the token that was hit."""
    mismatches, hits = zip(*ranks.run(run_wrapped, wire, fault, when), strict=True)
    assert mismatches[0] is not None and len(set(mismatches)) == 1
    return mismatches[0], hits[RECEIVER]


@pytest.mark.parametrize(
    ("wire", "fault", "field", "index"),
    [
        *[(wire, "flipped_bit", "payload", 200) for wire in WIRES],
        *[(wire, "flipped_stamp", "payload", 1) for wire in WIRES],
        *[(wire, "wrong_scale", "scales", 1) for wire in ("fp8", "fp4")],
        ("bf16", "wrong_weight", "weights", ...),
        ("bf16", "wrong_expert", "ids", ...),
        *[(wire, fault, "copies", None) for wire in WIRES for fault in ("dropped", "duplicated")],
    ],
)
def test_a_fault_in_dispatch_is_named(four_ranks, wire, fault, field, index):
    found, token = plant(four_ranks, wire, fault)
    assert (found.phase, found.receiver, found.field) == ("dispatch", RECEIVER, field)
    assert (found.source, found.token) == (SOURCE, token)
    assert found.index in (range(3) if index is ... else [index])
    assert found.case == Case(9, 0, "uniform", "identity")
    assert found.got != found.expected
    if field == "copies":
        assert (found.got, found.expected) == ({"dropped": "0", "duplicated": "2"}[fault], "1")


def test_a_late_fault_names_its_routing(four_ranks):
    found, token = plant(four_ranks, "bf16", "flipped_bit", when=5)
    assert re.fullmatch(
        rf"dispatch is wrong on rank 1: payload\[200\] of token {token} from rank 0 is \S+ "
        r"\(0x\w{4}\), expected \S+ \(0x\w{4}\) \(routing masked, identity experts, 9 tokens, "
        r"round 0\)\.",
        str(found),
    )


@pytest.mark.parametrize(("fault", "field"), [("stale_row", "row"), ("no_scales", "layout")])
def test_a_fault_of_no_token_is_named(four_ranks, fault, field):
    found, _ = plant(four_ranks, "fp8", fault)
    assert (found.phase, found.receiver, found.field) == ("dispatch", RECEIVER, field)
    assert found.token is None


@pytest.mark.parametrize("wire", WIRES)
def test_a_swapped_return_path_is_named(four_ranks, wire):
    found, _ = plant(four_ranks, wire, "swapped_return", when=0)
    assert (found.phase, found.field, found.case.experts) == ("combine", "output", "scaled")
    assert found.receiver == found.source == 0


@pytest.mark.parametrize("wire", WIRES)
@pytest.mark.parametrize(
    ("fault", "when", "experts"),
    [
        ("flipped_output", 0, "scaled"),
        ("swapped_output", 1, "identity"),
        ("scaled_output", 1, "identity"),
    ],
)
def test_a_fault_in_combine_is_named(four_ranks, wire, fault, when, experts):
    found, _ = plant(four_ranks, wire, fault, when)
    assert (found.phase, found.field, found.case.experts) == ("combine", "output", experts)
    assert (found.receiver, found.source, found.token) == (RECEIVER, RECEIVER, 0)


@pytest.mark.parametrize("wire", WIRES)
def test_any_order_and_junk_in_unused_places_pass(four_ranks, wire):
    (row,), mismatch = four_ranks.run(run_wrapped, wire, None, 0)[0]
    assert mismatch is None
    assert row.steps == 8 and row.sent < row.delivered and row.worst_error < 1
    assert (row.worst_error == 0) == (wire == "fp4")  # whose few bits add up exactly in BF16


def run_check(rank, request, wire):
    return check(request, world_of(rank, wire=wire))


@pytest.mark.parametrize("wire", WIRES)
@pytest.mark.parametrize(
    ("experts", "placement", "held"),
    [(96, "linear", [24] * 4), (30, "round-robin", [8, 8, 7, 7]), (6, "linear", [2, 2, 1, 1])],
)
def test_24_experts_per_rank_and_uneven_counts(four_ranks, wire, experts, placement, held):
    request = CheckRequest(Model("m", 256, experts, 6, 32), (0, 33), 33, placement=placement)
    report = four_ranks.run(run_check, request, wire)[0]
    assert report.ok and (report.wire, report.experts_per_rank) == (wire, held)
    assert [(row.steps, row.delivered > 0) for row in report.rows] == [(8, False), (8, True)]


def check_peer(rank, wire):
    request = CheckRequest(SMALL.model, (1, 4, 9), 9)
    world = world_of(rank, wire=wire, ll_max_tokens=4, geometry=cluster.SMALL_GRID)
    return check(request, world)


@pytest.mark.parametrize("wave", [32, 64])
def test_peer_passes_in_the_simt_harness(simt, tmp_path, wave):
    with Processes(3, cluster.join, 3, tmp_path / "store", "peer", "cpu", simt(wave)) as ranks:
        for wire in WIRES:
            report = ranks.run(check_peer, wire)[0]
            assert report.ok, report.error
            assert (report.transport, report.wire) == ("peer", wire)
            assert [row.family for row in report.rows] == ["ll", "ll", "ht"]


def differ_in_seed(rank):
    with pytest.raises(RuntimeError, match="differ in --seed: 0 on rank 0, 1 on rank 1"):
        check(CheckRequest(SMALL.model, (1,), 1, seed=rank.index), world_of(rank))


def test_ranks_with_different_arguments_are_refused(four_ranks):
    four_ranks.run(differ_in_seed)


@pytest.mark.parametrize("hidden", [32, 96, 288])
@pytest.mark.parametrize("encoding", [None, torch.float8_e4m3fn, torch.float8_e4m3fnuz, FP4])
def test_stamps_survive_quantization(hidden, encoding):
    payload = Payload(hidden, 0, torch.device("cpu"))
    sources, tokens = torch.arange(4096), torch.arange(4096) * 257 % MAX_TOKENS
    x = payload.rows(sources, tokens, salt=5)
    read = payload.read_stamps(x if encoding is None else quantize(x, encoding)[0])
    assert torch.equal(read[0], sources) and torch.equal(read[1], tokens)


def test_the_routings_are_what_they_are_called():
    owners = place_experts(16, 4, "linear")
    router = Router(owners, ["a", "b", "a", "b"], rank=1, topk=3)
    uniform = router.uniform(200, generator(0))
    assert uniform.unique().tolist() == list(range(16))
    assert all(len(set(ids)) == 3 for ids in uniform.tolist())
    assert {owners[e] for e in router.own_node(200, generator(0)).flatten()} == {1, 3}
    on_one_host = Router(owners, ["a"] * 4, rank=1, topk=3).own_node(200, generator(0))
    assert {owners[e] for e in on_one_host.flatten()} == {0, 1}
    masked = router.masked(200, generator(0))
    assert set((masked == -1).sum(1).tolist()) == {0, 1, 2, 3}
    assert ((masked[:, 0] == masked[:, 1]) & (masked[:, 0] >= 0)).any()


@pytest.mark.parametrize(("ranks", "empty"), [(1, 0), (2, 1), (3, 1), (9, 3), (16, 6)])
def test_counts_are_unequal_and_a_third_of_the_ranks_can_be_empty(ranks, empty):
    counts = token_counts(Case(50, 0, "empty-ranks", "scaled"), ranks, generator(0))
    assert (len(counts), max(counts), counts.count(50), counts.count(0)) == (ranks, 50, 1, empty)


R1 = {"hidden_size": 7168, "n_routed_experts": 256, "num_experts_per_tok": 8}
R1 |= {"moe_intermediate_size": 2048, "quantization_config": {"quant_method": "fp8"}}


@pytest.mark.parametrize(("wire", "carried"), [("auto", "fp16"), ("fp8", "fp8")])
def test_a_float16_model_is_checked_in_float16(tmp_path, wire, carried):
    model = commands.small_model(tmp_path, torch_dtype="float16")
    args = (f"--model={model}", f"--wire={wire}", "--device=cpu", "--tokens=7", "--json")
    report = commands.run("check", *args).document
    assert (report["ok"], report["wire"]) == (True, carried)


def test_a_folder_gives_the_same_shape_as_its_preset(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(R1), "utf-8-sig")
    assert find_model(str(tmp_path)) == Model(str(tmp_path), 7168, 256, 8, 2048, True)
    assert PRESETS["r1"] == Model("r1", 7168, 256, 8, 2048, True, groups=8, topk_groups=4)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (json.dumps(R1)[:-9], "truncated"),
        ("[]", "Expected `object`"),
        ('{"hidden_size": 4096}', "missing required field `n_routed_experts`"),
        (json.dumps(R1 | {"hidden_size": 0}), "hidden_size"),
        (json.dumps(R1 | {"n_routed_experts": 4}), "num_experts_per_tok is over"),
    ],
)
def test_a_broken_config_is_refused(tmp_path, text, cause):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(InputError, match=f"config.json describes no MoE layer: .*{cause}.*preset"):
        find_model(str(tmp_path))

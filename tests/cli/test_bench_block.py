"""`ep-plugin bench experts` with --block and --tp."""

import json
from dataclasses import replace

import pytest
import torch
from msgspec import structs
from support.commands import finish, run, started
from typer.testing import CliRunner

from ep_plugin.cli.app import app
from ep_plugin.errors import InputError, RunError
from ep_plugin.experts.router import Router
from ep_plugin.ops.device import describe
from ep_plugin.tools.bench.experts import points
from ep_plugin.tools.bench.experts.batches import draw
from ep_plugin.tools.bench.experts.block import BlockShare, Surroundings, steer
from ep_plugin.tools.bench.experts.floor import Rates
from ep_plugin.tools.bench.experts.report import ExpertsRequest
from ep_plugin.tools.bench.experts.weights import Share
from ep_plugin.tools.workloads.blocks import BLOCKS, Block, find_block
from ep_plugin.tools.workloads.models import PRESETS, Model, find_model
from ep_plugin.tools.workloads.workload import Workload

CPU = torch.device("cpu")
SMALL = Model("small", 256, 16, 2, 256, groups=4, topk_groups=2)
LIKE_R1 = Block(512, "sigmoid", bias=True, renormalize=True, scale=2.5)
R1 = dict(
    hidden_size=7168, n_routed_experts=256, num_experts_per_tok=8, moe_intermediate_size=2048,
    n_shared_experts=1, scoring_func="sigmoid", topk_method="noaux_tc", norm_topk_prob=True,
    routed_scaling_factor=2.5, n_group=8, topk_group=4,
)  # fmt: skip


def model_in(folder, **fields):
    (folder / "config.json").write_text(json.dumps(R1 | fields))
    return str(folder)


def router_of(model, block):
    share = BlockShare(Share(model, "bf16", 1), structs.replace(block, shared_intermediate=0), 1)
    return share.make(0, CPU)[0].router


def measure(block=LIKE_R1, ranks=1, tp=1, find_baselines=None, make_block=None):
    request = ExpertsRequest(("bf16",), (1, 64), ranks, False, 1, 1, False, tp, block)
    given = (request, Workload(SMALL), CPU, find_baselines, len, int, make_block)
    return points.time_experts(*given).rows


def test_a_config_gives_the_same_block_as_its_preset(tmp_path):
    assert find_block(find_model(model_in(tmp_path))) == find_block(PRESETS["r1"])
    for fields in ({"model_type": "deepseek_v4"}, {"shared_expert_intermediate_size": 512}):
        with pytest.raises(InputError, match="has another kind"):
            find_block(find_model(model_in(tmp_path, **fields)))
    odd = find_model(model_in(tmp_path, scoring_func="tanh"))  # which only --block minds
    with pytest.raises(InputError, match="scoring_func"):
        find_block(odd)


@pytest.mark.parametrize(
    ("model", "block", "routing"),
    [
        (PRESETS["v2-lite"], BLOCKS["v2-lite"], "skewed"),
        (PRESETS["r1"], BLOCKS["r1"], "group-limited"),
        (Model("granite", 1024, 32, 8, 512), Block(0, bias=True, renormalize=True), "granite"),
    ],
)
def test_the_gate_chooses_the_routings_ids_even_from_rounded_logits(model, block, routing):
    router, batch = router_of(model, block), draw(Workload(model, routing), 1, 200, 0, CPU)
    steered = steer(batch, router)
    for ids in (steered.ids, router(steered.x)[1]):
        assert torch.equal(ids.sort().values, batch.ids.sort().values)
    assert float(steered.x.float().std()) == pytest.approx(1, abs=0.1)


def test_ids_that_no_router_gives_become_an_even_choice_with_no_near_tie():
    router = router_of(PRESETS["r1"], BLOCKS["r1"])
    batch = draw(Workload(PRESETS["r1"]), 1, 1024, 0, CPU)  # in more than four groups
    batch.ids[:, -1] = -1
    steered = steer(batch, router)
    assert torch.equal(router(steered.x)[1].sort().values, steered.ids.sort().values)
    load = steered.ids.flatten().bincount(minlength=256).float()
    assert load.var() < 1.5 * load.mean()


def test_the_command_times_a_slice_of_the_block(tmp_path):
    model = model_in(tmp_path, hidden_size=256, n_routed_experts=32, moe_intermediate_size=512)
    args = (f"--model={model}", "--block", "--tp=2", "--ranks=2", "--format=bf16,fp8")
    outcome = run("bench", "experts", *args, "--device=cpu", "--tokens=1,9", "--json")
    assert outcome.status == 0, outcome.stderr
    report = outcome.document
    assert (report["tp"], report["local_experts"], report["model"]["intermediate"]) == (2, 16, 512)
    assert report["block"]["shared_intermediate"] == 512
    assert all(row["error"] > 0 for row in report["rows"])


@pytest.mark.parametrize(
    ("args", "text"),
    [
        (["--block", "--format=q4_k"], "--block takes BF16 and FP8"),
        (["--block", "--model=v4-pro", "--format=fp8"], "v4-pro has another kind"),
    ],
)
def test_bad_input(args, text):
    error = CliRunner().invoke(app, ["bench", "experts", "--device=cpu", *args]).exception
    assert isinstance(error, InputError) and text in str(error)


def test_sizes_that_cannot_be_sliced():
    with pytest.raises(InputError, match="3 ranks cannot slice the intermediate size of small"):
        measure(tp=3)
    with pytest.raises(InputError, match=r"3 ranks cannot slice .* of the shared expert"):
        measure(ranks=3)
    with pytest.raises(InputError, match="multiple of 128, and 1/8 of the shared expert has 352"):
        BlockShare(Share(PRESETS["v2-lite"], "fp8", 8), BLOCKS["v2-lite"], 8)


@pytest.mark.parametrize("fault", ["no shared expert", "no scale"])
def test_the_check_finds(monkeypatch, fault):
    if fault == "no scale":
        monkeypatch.setattr(
            Router, "__call__", lambda r, x, **_: replace(r, scale=1).expected(x @ r.gate.T)
        )
    else:
        layer = Surroundings.layer
        monkeypatch.setattr(Surroundings, "layer", lambda s, e: layer(s._replace(shared=None), e))
    with pytest.raises(RunError, match="is off FP32"):
        measure()


def test_the_floor_has_the_gate_and_the_shared_experts_slice(monkeypatch):
    monkeypatch.setattr(Rates, "measure", lambda *_: Rates(bytes_per_us=1, flops_per_us=1))
    one, many = measure(tp=2, find_baselines=lambda **_: {})
    weights = 256 * (2 * 3 * 128 + 3 * 256 + 16)
    assert (one.floor.bytes_us, many.floor.flops_us) == (2 * weights, 64 * 2 * weights)


@pytest.mark.vllm
def test_vllms_block_is_right_and_adds_in_its_time_only_before_an_all_reduce():
    script = """
import torch
from ep_plugin.engines.vllm.baseline_block import VllmBlock
from ep_plugin.tools.bench.experts.batches import draw
from ep_plugin.tools.bench.experts.block import BlockShare, steer
from ep_plugin.tools.bench.experts.exact import Exact
from ep_plugin.tools.bench.experts.weights import Share
from ep_plugin.tools.workloads.blocks import Block
from ep_plugin.tools.workloads.models import Model
from ep_plugin.tools.workloads.workload import Workload
model, cpu = Model("small", 256, 16, 2, 128, groups=4, topk_groups=2), torch.device("cpu")
for ranks, block in ((1, Block(256)), (2, Block(256, "sigmoid", True, True, 2.5))):
    share = Share(model, "bf16", ranks)
    routed, (made,) = share.one(0, cpu).experts, BlockShare(share, block, ranks).make(0, cpu)
    batch = steer(draw(Workload(model), 1, 32, 0, cpu), made.router)
    theirs = VllmBlock(made.router, made.shared.stored, [], ranks)
    exact = Exact(share, made.around(routed), [batch])
    exact.check("the block", lambda batch: theirs.whole(routed.expected, batch.x))
    _, problem = exact.judge(lambda batch: theirs.timed(routed.expected, batch.x))
    assert (problem is None) == (ranks > 1)
"""
    with started("-c", script, TORCHDYNAMO_DISABLE="1") as process:
        outcome = finish(process)
    assert outcome.status == 0, outcome.stderr


@pytest.mark.gpu
@pytest.mark.vllm
def test_beside_vllms_block_on_the_gpu():
    formats = "bf16" if describe(torch.device("cuda")).why_no_fp8() else "bf16,fp8"
    args = ("--block", "--peers", f"--format={formats}", "--tokens=4,300", "--json")
    outcome = run("bench", "experts", *args)
    assert outcome.status == 0, outcome.stderr
    for row in outcome.document["rows"]:
        assert row["peers"] and "Router" in row["peer_block"]
        assert not any("is off FP32" in why for why in row["absent_peers"].values())

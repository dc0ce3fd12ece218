"""The tuner's arms and search for the expert kernels' tiles."""

import logging
from math import log2

import pytest
import torch
from msgspec.structs import astuple, replace

from ep_plugin.errors import RunError
from ep_plugin.experts.backends import Batch, tiled, wgmma
from ep_plugin.experts.swiglu import Experts
from ep_plugin.formats import dense, find
from ep_plugin.ops.device import describe
from ep_plugin.options import Options
from ep_plugin.tools.ranks.setup import BenchSetup, TimingMethod
from ep_plugin.tools.tuner import descent
from ep_plugin.tools.tuner.tiles import SEARCH_STEPS, TileBench
from ep_plugin.tools.workloads.formats import default_format
from ep_plugin.tools.workloads.models import PRESETS, Model
from ep_plugin.tools.workloads.workload import Workload
from ep_plugin.tuning.settings import Tile, Tiles

SMALL = Workload(Model("small", 256, 8, 2, 128))
START = Tiles(Tile(64, 64, 64, 4, 4), Tile(64, 128, 64, 4, 3))


def on_cpu(format="bf16", fp8_wire=False):
    setup = BenchSetup(SMALL, 2, 64, TimingMethod("eager", 1, 3), Options(), 0, False)
    return TileBench(setup, format, torch.device("cpu"), "fp8" if fp8_wire else "bf16")


def test_formats_are_named_as_in_serving():
    assert [default_format(PRESETS[name]) for name in ("r1", "v2-lite")] == ["fp8", "bf16"]
    names = [on_cpu(format).format for format in ("bf16", "fp8", "q4_k")]
    assert names == ["dense", "fp8_block", "q4_k+q8_0"]


def test_the_reference_follows_the_rows_of_all_ranks():
    bench = on_cpu()  # 80 tokens of each of two ranks are 40 pairs for an expert
    assert bench.reference(80) == tiled.PORTABLE["dense"][2]
    assert bench.reference(81) == tiled.PORTABLE["dense"][3]


@pytest.fixture
def faults(monkeypatch):
    """Its `seen` has each call's tiles and input, and its `strike` may spoil the result."""
    real = Experts.run

    def run(self, x, weights, ids, out, span, scales=None):
        tiles = tiled.tiles_for(self, Batch(*ids.shape, self.num_global), out.dtype)
        run.seen.append((tiles, x.dtype, len(x)))
        real(self, x, weights, ids, out, span, scales)
        run.strike(tiles, out)

    run.seen, run.strike = [], lambda *_: None
    monkeypatch.setattr(Experts, "run", run)
    return run


@pytest.mark.parametrize(("format", "fp8_wire"), [("bf16", False), ("bf16", True), ("fp8", True)])
def test_an_arm_runs_its_tiles(faults, format, fp8_wire):
    bench, dtype = on_cpu(format, fp8_wire), torch.float8_e4m3fn if fp8_wire else torch.bfloat16
    for tiles, wanted in ((START, START), (None, bench.reference(5))):
        timed_run = bench.timed_run(5, tiles)
        faults.seen.clear()
        assert len(timed_run()) == 3
        assert faults.seen == [(wanted, dtype, 10)] * 4

    faults.strike = lambda tiles, out: tiles == START and out.mul_(1.2)
    with pytest.raises(RunError, match=r"64x64x64x4x4x0/64x128x64x4x3x0 at 5 tokens is off"):
        bench.timed_run(5, START)


def test_a_search_drops_what_is_wrong_or_does_not_fit(faults, monkeypatch, caplog):
    triton = pytest.importorskip("triton")
    bench, ticks = on_cpu(), []
    reference = bench.reference(4)
    wrong, large, broken, *good = descent.neighbours(reference, dense.FORMAT)

    def strike(tiles, out):
        if tiles == large:
            raise triton.OutOfResources(2, 1, "shared memory")
        if tiles == broken:
            raise RuntimeError("PassManager::run failed")
        out.mul_(2 if tiles == wrong else 1)

    faults.strike = strike
    monkeypatch.setattr(logging.getLogger("ep_plugin"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("ep_plugin"), "propagate", False)
    found = dict(bench.search(4, ticks.append))
    assert set(good) <= found.keys() and not found.keys() & {reference, wrong, large, broken}
    assert list(found.values()) == sorted(found.values())
    assert len(ticks) == 2 * (len(found) + 3) <= SEARCH_STEPS
    first, second = caplog.messages
    assert "is off FP32" in first and second.endswith("PassManager::run failed")


def test_the_descent_finds_a_planted_best():
    best = Tiles(replace(START.gate_up, features=32, stages=3), replace(START.down, warps=8))
    asked = []

    def cost(tiles):
        fields = zip(*(astuple(t.gate_up) + astuple(t.down) for t in (tiles, best)), strict=True)
        return 10 + sum(abs(log2((1 + own) / (1 + wanted))) for own, wanted in fields)

    def measure(candidates):
        asked.extend(candidates)
        return {tiles: cost(tiles) for tiles in candidates}

    found = descent.descend(START, cost(START), [START], dense.FORMAT, measure)
    assert found[0] == (best, 10) and START not in asked
    assert len(set(asked)) == len(asked) == len(found) <= descent.MAX_CANDIDATES


@pytest.mark.parametrize(
    ("format", "table"), [("fp8_block", tiled.HOPPER["fp8_block"]), ("q4_k", tiled.GGUF)]
)
def test_no_candidate_cuts_across_a_block(format, table):
    near = {tiles for row in table for tiles in descent.neighbours(row, find(format))}
    far = {tiles for start in near for tiles in descent.neighbours(start, find(format))}
    assert len(far) > 50
    for tiles in near | far:
        assert tiles.gate_up.pairs == tiles.down.pairs >= 16
        for tile in (tiles.gate_up, tiles.down):
            assert tile.depth == 128 and (format != "fp8_block" or 128 % tile.features == 0)


@pytest.mark.gpu
@pytest.mark.parametrize(("format", "tokens"), [("bf16", 4), ("fp8", 1024)])
def test_on_the_gpu(format, tokens, caplog, monkeypatch):
    monkeypatch.setattr(wgmma.Wgmma, "why_not", lambda *_: "it is off")
    device, fp8 = torch.device("cuda", 0), format == "fp8"
    if fp8 and (problem := describe(device).why_no_fp8()):
        pytest.skip(problem)
    workload, method = Workload(PRESETS["v2-lite"]), TimingMethod("graph", 2, 5)
    setup = BenchSetup(workload, 2, tokens, method, Options(), 1, False)
    bench = TileBench(setup, format, device, format)
    assert bench.why_not(tokens) is None
    found = dict(bench.search(tokens, len))
    assert len(found) >= 8 and bench.reference(tokens) not in found
    assert "off FP32" not in caplog.text
    for tiles in (None, next(iter(found))):
        samples = bench.timed_run(tokens, tiles)()
        assert len(samples) == 5 and min(samples) > 0

"""The tuner's arms and search for the expert kernels' tiles."""

from math import log2

import pytest
import torch
from msgspec.structs import astuple, replace

from ep_plugin.errors import RunError
from ep_plugin.experts.backends import Batch, tiled, wgmma
from ep_plugin.experts.swiglu import Experts
from ep_plugin.ops.device import describe
from ep_plugin.options import Options
from ep_plugin.tools.ranks.setup import BenchSetup, TimingMethod
from ep_plugin.tools.tuner import descent
from ep_plugin.tools.tuner.request import TuneRequest
from ep_plugin.tools.tuner.tiles import TileBench
from ep_plugin.tools.workloads.formats import default_format
from ep_plugin.tools.workloads.models import PRESETS, Model
from ep_plugin.tools.workloads.workload import Workload
from ep_plugin.tuning.gpus import Gpu
from ep_plugin.tuning.settings import Tile, Tiles

H200, MI300X = Gpu("H200", "sm_90"), Gpu("MI300X", "gfx942")
SMALL = Workload(Model("small", 256, 8, 2, 128))
START = Tiles(Tile(64, 64, 64, 4, 4), Tile(64, 128, 64, 4, 3))


def on_cpu(format="bf16", fp8_wire=False):
    setup = BenchSetup(SMALL, 2, 64, TimingMethod("eager", 1, 3), Options(), 0, False)
    return TileBench(setup, format, "fp8" if fp8_wire else "bf16")


def test_formats_are_named_as_in_serving():
    assert [default_format(PRESETS[name]) for name in ("r1", "v2-lite")] == ["fp8", "bf16"]
    names = [on_cpu(format).format for format in ("bf16", "fp8", "q4_k")]
    assert names == ["dense", "fp8_block", "q4_k+q8_0"]


def test_only_v4s_own_mxfp4_is_tuned_with_fp8_activations():
    def tuned(model, given=None):
        setup = BenchSetup(Workload(model), 2, 64, TimingMethod("eager", 1, 3), Options(), 0, False)
        return TuneRequest(setup, None, "geometry", expert_format=given).format

    v4 = PRESETS["v4-flash"]
    assert (tuned(v4), tuned(v4, "mxfp4"), tuned(PRESETS["r1"])) == ("mxfp4_fp8", "mxfp4", "fp8")
    assert tuned(replace(v4, variant="mxfp4")) == "mxfp4"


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
    with pytest.raises(RunError, match=f"{START} at 5 tokens is off"):
        bench.timed_run(5, START)


def test_a_gain_counts_only_if_it_repeats(monkeypatch):
    pytest.importorskip("triton")
    bench, times = on_cpu(), iter([70, 102, 101, 80, 81, 80])
    bench.search_start(4)
    monkeypatch.setattr(
        "ep_plugin.tools.tuner.tiles.microseconds", lambda *_: [[100], [next(times)]]
    )
    assert [bench.relative_time(START) for _ in range(2)] == [1.02, 0.81]


def test_the_descent_finds_a_planted_best():
    best = Tiles(replace(START.gate_up, features=32, stages=3), replace(START.down, warps=8))
    asked, space = [], descent.TileSpace(H200, "dense", 7168, 2048)

    def cost(tiles):
        fields = zip(*(astuple(t.gate_up) + astuple(t.down) for t in (tiles, best)), strict=True)
        return 10 + sum(abs(log2((1 + own) / (1 + wanted))) for own, wanted in fields)

    def measure(candidates):
        asked.extend(candidates)
        return {tiles: cost(tiles) for tiles in candidates}

    found = descent.descend(START, cost(START), [START], space, measure)
    assert found[0] == (best, 10) and START not in asked
    assert len(set(asked)) == len(asked) == len(found) <= descent.MAX_CANDIDATES


def test_candidates_suit_the_slice_and_the_waves():
    start = Tiles(Tile(128, 64, 64, 4, 2), Tile(128, 128, 64, 4, 2))
    on_amd, on_nvidia, narrow = (
        descent.TileSpace(gpu, "dense", 7168, inner).neighbours(start)
        for gpu, inner in ((MI300X, 2048), (H200, 2048), (MI300X, 64))
    )
    wider = replace(start, gate_up=replace(start.gate_up, features=128))
    deeper = replace(start, down=replace(start.down, depth=128))
    assert not any(tiles.down.reach for tiles in on_amd) and any(t.down.reach for t in narrow)
    assert wider in on_amd and wider not in on_nvidia
    assert set(on_amd) - set(narrow) == {wider, deeper}


@pytest.mark.parametrize("format", ["fp8_block", "q4_k+q8_0"])
def test_no_candidate_cuts_across_a_block(format):
    space = descent.TileSpace(H200, format, 7168, 2048)
    near = set(space.neighbours(Tiles(Tile(32, 64, 128, 4, 2), Tile(32, 128, 128, 4, 2))))
    far = {tiles for start in near for tiles in space.neighbours(start)}
    assert len(far) > 50
    for tiles in near | far:
        assert tiles.gate_up.pairs == tiles.down.pairs >= 16
        for tile, widest in ((tiles.gate_up, 128), (tiles.down, 256)):
            assert tile.depth == 128 and (format != "fp8_block" or tile.features <= widest)


@pytest.mark.gpu
@pytest.mark.parametrize(("format", "tokens"), [("bf16", 64), ("fp8", 1024)])
def test_on_the_gpu(format, tokens, monkeypatch):
    monkeypatch.setattr(wgmma.Wgmma, "why_not", lambda *_: "it is off")
    device, fp8 = torch.device("cuda", 0), format == "fp8"
    if fp8 and (problem := describe(device).why_no_fp8()):
        pytest.skip(problem)
    workload, method = Workload(PRESETS["v2-lite"]), TimingMethod("graph", 2, 5)
    setup = BenchSetup(workload, 2, tokens, method, Options(), 1, False)
    bench = TileBench(setup, format, format)
    assert bench.why_not(tokens) is None
    candidates = bench.search_start(tokens).space.neighbours(bench.reference(tokens))
    bench.compile(tokens, candidates)
    usable = [tiles for tiles in candidates if isinstance(bench.relative_time(tiles), float)]
    assert len(usable) >= 8
    for tiles in (None, usable[0]):
        samples = bench.timed_run(tokens, tiles)()
        assert len(samples) == 5 and min(samples) > 0

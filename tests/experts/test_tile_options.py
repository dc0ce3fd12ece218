"""Each way in which a tile can cut the Triton matmul, against float64."""

import pytest
import torch
from support import kernels, oracle

from ep_plugin import ExpertMatrix
from ep_plugin.experts.swiglu import Experts
from ep_plugin.ops.timers import UNTIMED
from ep_plugin.tuning.settings import Tile, Tiles, TileSpan

BF16, FP16 = torch.bfloat16, torch.float16
TILES = {
    "tail": Tiles(Tile(64, 128, 128, 8, 2, 1, tail=16), Tile(64, 128, 128, 8, 2, 1, tail=32)),
    "reach": Tiles(Tile(32, 64, 128, 4, 2, 1), Tile(32, 64, 128, 4, 2, 1, reach=1024)),
    "halves": Tiles(Tile(32, 128, 128, 8, 2), Tile(32, 256, 128, 8, 2, tail=16, reach=1024)),
}


WHOLE, RAGGED = (512, 256), (352, 160)
CASES = [
    *(("wave64", FP16, FP16, name, *RAGGED) for name in ("tail", "reach")),
    ("wave64", "mxfp4", FP16, "halves", *RAGGED),
    *(
        pytest.param("gpu", kind, BF16, name, *sizes, marks=pytest.mark.gpu)
        for kind in (BF16, "fp8", "fp8_channel", "mxfp4", "nvfp4", "q8_0")
        for name in TILES
        for sizes in (WHOLE, RAGGED)
    ),
]


def run(experts, tiles, x, weights, ids):
    out = torch.full_like(x, torch.nan)
    experts.with_tiles([TileSpan(1, len(x), tiles)]).run(x, weights, ids, out, UNTIMED, None)
    return out


@pytest.mark.parametrize(("place", "kind", "dtype", "name", "hidden", "inner"), CASES, ids=str)
def test_a_rank_with_many_times_its_share(
    request, monkeypatch, name, hidden, inner, place, kind, dtype
):
    """The grid is for an even routing, so here each program takes several tiles."""
    device = kernels.use(request, monkeypatch, place, "triton")
    matrices = oracle.random_experts(2, hidden, inner, kind, device)
    places = torch.tensor([1, 0] + [-1] * 62, dtype=torch.int32, device=device)
    x, weights, ids = oracle.random_batch(80, hidden, 3, 2, dtype, 0, device)
    ids[:73, 0], ids[:, 1], ids[73:, 0] = 0, 1, 2  # tiles that are full, and some for each tail
    ids[5], x[5] = 2, torch.nan  # another rank's token
    got = run(Experts(*matrices, places), TILES[name], x, weights, ids)
    oracle.assert_rows_close(got, oracle.moe(x, *matrices, weights, ids, places), kind)


@pytest.mark.parametrize("place", ["wave64", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_mxfp4_codes_that_start_within_a_word(request, monkeypatch, place):
    device = kernels.use(request, monkeypatch, place, "triton")
    gate, up, down = matrices = oracle.random_experts(2, 128, 128, "mxfp4", device)
    shifted = up.data.new_empty(up.data.numel() + 1)[1:].view_as(up.data).copy_(up.data)
    experts = Experts(gate, ExpertMatrix(shifted, "mxfp4", up.scales), down)
    x, weights, ids = oracle.random_batch(3, 128, 2, 2, FP16, 0, device)
    got = run(experts, TILES["reach"], x, weights, ids)
    oracle.assert_rows_close(got, oracle.moe(x, *matrices, weights, ids), FP16)

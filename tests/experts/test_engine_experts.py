"""What stands between a transport and an engine's expert kernel, without the engine."""

import pytest
import torch
from support import oracle
from support.cluster import HIDDEN, INNER, TOPK, Model

from ep_plugin import ExpertMatrix
from ep_plugin.experts import engine
from ep_plugin.experts.engine import EngineExperts, Needs
from ep_plugin.ops import screen
from ep_plugin.runtime.self_check import self_check

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("topk", [1, 6])
def test_the_screening_kernel(dtype, topk):
    pytest.importorskip("triton")
    names, fillers = [-1, 1, -1, 3, 4, -1, -1], list(range(10, 10 + topk))
    x, weights, _ = oracle.random_batch(12, 2100, 7, topk, dtype)
    ids = torch.randint(-2, 9, weights.shape, generator=oracle.generator(0), dtype=torch.int32)
    ids[0], ids[1], ids[2] = -1, 3, 5
    named = [[names[e] if 0 <= e < 7 else -1 for e in row] for row in ids.tolist()]
    dead = torch.tensor(named) < 0
    wanted_x, wanted_weights = x.float() * ~dead.all(1, keepdim=True), weights * ~dead
    x = x.float().masked_fill(dead.all(1, keepdim=True), torch.nan).to(dtype)
    weights[dead] = torch.nan

    x, weights, ids = (tensor.to(DEVICE) for tensor in (x, weights, ids))
    tables = [torch.tensor(table, dtype=torch.int32, device=DEVICE) for table in (names, fillers)]
    made = [torch.empty_like(tensor) for tensor in (x, weights, ids)]
    screen.launch(ids, tables[0], x, made[0], (weights, tables[1], *made[1:]))
    only_rows = torch.empty_like(x)
    screen.launch(ids, tables[0], x, only_rows, (None,) * 4)
    assert torch.equal(only_rows.cpu().float(), wanted_x)
    for new_x, new_weights, new_ids in (made, screen.screen_input(x, weights, ids, *tables)):
        assert torch.equal(new_x.cpu().float(), wanted_x)
        assert torch.equal(new_weights.cpu(), wanted_weights)
        assert new_ids.tolist() == [
            [name if name >= 0 else fillers[slot] for slot, name in enumerate(row)] for row in named
        ]


@pytest.mark.parametrize(
    ("ranks", "capacity", "chunk"), [(1, 300, 300), (3, 500, 256), (2, 9, 256)]
)
def test_the_warm_up_makes_every_call_that_a_step_can(ranks, capacity, chunk):
    steps = [torch.empty(ranks * bound) for bound in range(1, capacity + 1)]
    made = {len(part) for rows in steps for part in rows.split(chunk)}
    assert engine.row_counts(ranks, capacity, chunk) == sorted(made, reverse=True)


def borrowed(rank):
    """A layer whose kernel works row by row, and knows only valid ids."""
    model = Model(rank, (0, 1, 1, 0, 1), capacity=8)
    places = model.experts.expert_map
    mine = [ExpertMatrix(matrix.data[model.experts.held()]) for matrix in model.matrices]

    def kernel(x, weights, ids, scales):
        assert (ids >= 0).all() and x.isfinite().all() and weights.isfinite().all()
        return oracle.moe(x, *mine, weights, ids, places).to(x.dtype)

    model.experts = EngineExperts(
        kernel, Needs(), "test", False, rank.device, 5, places, HIDDEN, INNER, TOPK, chunk_rows=6
    )
    return model


def bits_of_one_batch(rank, options):
    model = borrowed(rank.given(**options))
    self_check(7, model.experts, model.transport, rank.ranks, invariant=True)
    x, weights, ids = oracle.random_batch(7, HIDDEN, 5, TOPK, torch.bfloat16)
    x[3], ids[3], ids[4, 0] = torch.nan, -1, -1
    together = model.check(x, weights, ids, bound=7)
    alone = slice(5, 5 + rank.index)  # rank 0 is idle
    assert torch.equal(model(x[alone], weights[alone], ids[alone], bound=1), together[alone])
    counters = model.timers.read()
    assert counters.layer_calls.sum() == 2 and not counters.nonfinite.any()
    return together.tolist()


@pytest.mark.parametrize("wire", ["auto", "fp8"])
def test_no_transport_family_batch_or_rank_changes_a_bit(cluster, wire):
    first, *others = (
        result
        for kind in ("peer-wave32", "collective-cpu")
        for result in cluster(kind).run(bits_of_one_batch, {"wire": wire, "ll_max_tokens": 4})
    )
    assert others == [first] * 3

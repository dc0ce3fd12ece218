"""What the counters of ranks say about each other, on each transport."""

import time

import pytest
import torch
from support.cluster import HIDDEN, TOPK, Model, with_options

from ep_plugin.metrics.counters import WHOLE_LAYER
from ep_plugin.ops.library import synchronize

gpu = pytest.mark.gpu
BLAMING = ["peer-wave32", "peer-wave64", "collective-cpu", pytest.param("peer-gpu", marks=gpu)]
DELAY_S, STEPS = 0.02, 10


def counts(rank, model=None):
    """Rank r holds experts 2r and 2r + 1. Only the first rank has tokens."""
    size = rank.ranks.size
    model = model or Model(rank, owners=[expert // 2 for expert in range(2 * size)])
    routes = [[0, 1], [2, 2], [-1, -1], [3, 0], [99, 2], [-5, -1]] * (rank.index == 0)
    x, weights, _ = model.batch(len(routes))
    ids = torch.tensor(routes, dtype=torch.int32, device=x.device).view(-1, TOPK)
    x[2:3], weights[3:4] = torch.nan, torch.inf  # padding, and a real token
    model(x, weights, ids, 7)
    synchronize(rank.device)
    counted, shape = model.layer.timers.read(), model.transport.shape

    assert counted.expert_tokens[7] == counted.expert_tokens.sum() == [3, 4, 0][rank.index]
    own = (counted.tokens, counted.invalid_ids, counted.nonfinite)
    assert own == ((4, 2, shape.hidden) if rank.index == 0 else (0, 0, 0))
    token = shape.hidden + 4 * -(-shape.hidden // 128) if shape.fp8 else 2 * shape.hidden
    rows, slots = 3 * (rank.index == 0), 8 * TOPK
    assert (
        counted.sent_bytes.tolist()
        == {
            "peer": [rows * token + (size - 1) * 7 * slots, rows * 2 * shape.hidden],
            "mori": [rows * (token + slots), rows * 2 * shape.hidden],
            "collective": [(size - 1) * 7 * (token + slots), (size - 1) * 7 * 2 * HIDDEN],
        }[model.transport.name]
    )
    assert counted.buckets.sum(-1).tolist() == [[1, 0, 0, 0]] * 4
    assert counted.layer_ns[7].tolist() == counted.total_ns[:WHOLE_LAYER, 0].tolist()
    if model.transport.name != "peer" or x.is_cuda:  # the harness's lanes read the clock in turn
        assert counted.layer_ns.sum() == pytest.approx(counted.total_ns[WHOLE_LAYER, 0], abs=3)


@pytest.mark.parametrize("kind", [*BLAMING, pytest.param("collective-gpu", marks=gpu)])
@pytest.mark.parametrize("options", [{"family": "ll"}, {"family": "ht", "wire": "fp8"}], ids=str)
def test_tokens_bytes_and_bad_values_are_counted(cluster, kind, options):
    cluster(kind, 3).run(with_options, options, counts)


def delayed(rank, late, phase):
    model = Model(rank, owners=(0, 1, 2))
    inputs, run = model.batch(2), model.experts.run

    def dawdle(now):
        """Until the others are waiting, however busy this machine is."""
        if now == phase:
            if rank.index != late:
                synchronize(rank.device)
            rank.ranks.wait_for_all()
            time.sleep(DELAY_S * 5 * (rank.index == late))

    class Slow:
        def run(self, *arguments):
            run(*arguments)
            dawdle("experts")

    for _ in range(STEPS):
        dawdle("before")
        model.layer(Slow(), *inputs, 2)
        synchronize(rank.device)
    counted = model.timers.read()
    waits, phases_s = counted.wait_s, counted.layer_ns[7] / 1e9
    assert waits[rank.index] == 0 and not waits[3:].any()
    assert waits.sum() <= phases_s[0] + phases_s[2]
    if rank.index != late:
        assert waits.argmax() == late and waits[late] >= STEPS * DELAY_S
        assert phases_s[0 if phase == "before" else 2] >= STEPS * DELAY_S
    elif phase == "experts":
        assert phases_s[1] >= STEPS * DELAY_S


@pytest.mark.parametrize("kind", BLAMING)
@pytest.mark.parametrize(
    ("late", "phase", "family"), [(1, "before", "ll"), (2, "experts", "ht"), (0, "experts", "ll")]
)
def test_a_wait_is_blamed_on_the_rank_that_came_last(cluster, kind, late, phase, family):
    cluster(kind, 3).run(with_options, {"family": family}, delayed, late, phase)

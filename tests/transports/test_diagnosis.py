"""What the counters of ranks say about each other, on each transport."""

import time

import pytest
from support.cluster import Model, with_options
from support.transport_cases import counts

from ep_plugin.ops.library import synchronize

gpu = pytest.mark.gpu
BLAMING = ["peer-wave32", "peer-wave64", "collective-cpu", pytest.param("peer-gpu", marks=gpu)]
DELAY_S, STEPS = 0.02, 10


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

"""The tuner's search and protocol, on made-up times."""

import random
from contextlib import nullcontext
from itertools import product

import pytest

from ep_plugin.tools.tuner import search
from ep_plugin.tools.tuner.evidence import KernelConfig, SearchResult, first_with_same
from ep_plugin.tools.tuner.gates import judge
from ep_plugin.tools.tuner.protocol import run_trial
from ep_plugin.tools.tuner.search import LaunchSpace
from ep_plugin.tools.tuner.stages import token_counts
from ep_plugin.tuning import Launch

MORIS = KernelConfig(Launch(96, 8, 64), Launch(96, 8, 64), 2)
ROOMY = LaunchSpace(True, 304, lambda phase, warps: 1000)


def verdict(seed, factor, drift=0.0, crowding=1.0):
    """Rounds of 100 us with 2% of noise. `drift` is gained with each run, and the candidate takes
    `crowding` as long while both sides are alive."""
    draw, trials = random.Random(seed), []
    for number in (1, 2, 3):
        runs = iter(range(12))

        def open_side(side, runs=runs):
            def run():
                index = next(runs)
                us = 100 * (1 - drift * index)
                if side == "candidate":
                    us *= factor * (crowding if index < 10 else 1)
                return [[us * draw.gauss(1, 0.02) for _ in range(30)] for _ in range(4)]

            return nullcontext(run)

        trials.append(run_trial(open_side, number, lambda: None).trial())
    return judge(trials)


def test_the_reference_never_beats_itself_and_a_gain_of_10_percent_always_does():
    assert not any(verdict(seed, 1.0).accepted for seed in range(20))
    for seed in range(20):
        found = verdict(seed, 0.9)
        assert found.accepted and found.gain_percent == pytest.approx(10, abs=1)


def test_a_machine_that_warms_up_makes_no_gain():
    assert not any(verdict(seed, 1.0, drift=0.03).accepted for seed in range(20))


def test_a_gain_that_needs_both_ops_alive_is_rejected():
    assert verdict(0, 1.0, crowding=0.8).failed_gates == ("mean",)


def searched(space, reference, cost):
    seen = []

    def measure(choice):
        seen.append(choice)
        return SearchResult(choice, cost(choice), cost(choice))

    finalists = search.search_geometry(space, reference, measure)
    return search.pick(finalists, SearchResult(reference, 100, 100)), seen


def test_geometry_and_qp_count_are_searched_jointly():
    """Eight QPs are the slowest, except with one dispatch geometry."""
    best = KernelConfig(Launch(16, 16, 10), Launch(64, 4, 32), 8)

    def cost(choice):
        lucky = (choice.dispatch, choice.num_qp) == (best.dispatch, 8)
        return 90 + choice.num_qp - 30 * lucky - 5 * (choice.combine == best.combine)

    found, seen = searched(ROOMY, MORIS, cost)
    assert found == best
    assert len(seen) == len(set(seen)) == search.geometry_steps(ROOMY)
    every = product((8, 16, 32, 64, 80), (4, 8, 16), (1 / 2, 2 / 3), (1, 2, 4, 8))
    wanted = {(Launch(n, warps, int(n * share)), qp) for n, warps, share, qp in every}
    for phase in ("dispatch", "combine"):
        assert {(getattr(choice, phase), choice.num_qp) for choice in seen} == wanted


def test_candidates_fit_the_device_and_the_reference_is_not_proposed():
    space = LaunchSpace(False, 40, lambda phase, warps: 128 // warps)
    reference = KernelConfig(Launch(16, 8), Launch(16, 8))
    found, seen = searched(space, reference, lambda choice: 50 if choice == reference else 100)
    launches = {launch for choice in seen for launch in (choice.dispatch, choice.combine)}
    assert launches == {
        Launch(*sizes) for sizes in [(8, 4), (8, 8), (8, 16), (16, 4), (16, 8), (32, 4)]
    }
    assert found != reference and found.num_qp is None


@pytest.mark.parametrize(
    ("times", "num_qp"),
    [
        ({1: (95, 99), 4: (81, 99), 8: (80, 99)}, 4),  # within 2%
        ({1: (95, 99), 4: (82, 99), 8: (80, 99)}, 8),
        ({1: (95, 99), 4: (90, 99), 8: (80, 111)}, 4),  # the fastest has a long tail
    ],
)
def test_the_fewest_qps_that_are_nearly_the_fastest(times, num_qp):
    tried = [
        SearchResult(choice, *times[choice.num_qp]) for choice in search.other_qp_counts(MORIS)
    ]
    assert search.pick(tried, SearchResult(MORIS, 100, 100)).num_qp == num_qp


def test_a_serving_capacity_gets_several_counts():
    assert token_counts(1, 512, {8}) == [4, 8, 16, 64, 256, 512]
    assert token_counts(513, 8192, {8}) == [1024, 4096, 8192]


def test_a_range_ends_where_the_reference_changes():
    assert [first_with_same(lambda n: n <= 8, 5, tokens) for tokens in (5, 8, 16)] == [5, 5, 9]

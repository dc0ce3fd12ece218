"""The whole routed layer across processes, over each transport, against float64."""

import resource
import threading
import time
from contextlib import suppress

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import scrapes
from support import transport_cases as cases
from support.cluster import Model, dawdle, deadline, with_options
from support.transport_cases import EVERY, PEER, VARIANTS, Lines, variants

from ep_plugin.abi import SEND
from ep_plugin.errors import RankLostError
from ep_plugin.health import policy
from ep_plugin.ops.pairs import sum_pairs
from ep_plugin.transports.base import NO_DEADLINE, Deadline, Step
from ep_plugin.transports.peer import watchdog


@variants(*EVERY)
@pytest.mark.parametrize(
    "case",
    [
        cases.idle_rank, cases.masked_ids, cases.repeated_ids, cases.padding, cases.capacity,
        cases.other_dtypes, cases.batch_independence, cases.every_phase_is_counted,
    ],
)  # fmt: skip
def test_two_ranks(cluster, kind, options, case):
    cluster(kind).run(with_options, options, case)


def uneven_placement(rank):
    for owners in [(0, 0, 1, 1, 2), (0, 1, 2, 0, 1, 2, 0)]:
        model = Model(rank, owners)
        for seed, counts in enumerate([(16, 3, 0), (1, 2, 7), (2, 2, 2)]):
            dawdle(rank, seed)
            model.check(*model.batch(counts[rank.index], seed), bound=max(counts))


@pytest.mark.parametrize("kind", EVERY)
def test_uneven_placement_on_three_ranks(cluster, kind):
    for options in VARIANTS.values():
        cluster(kind, 3).run(with_options, options, uneven_placement)


def on_the_fp4_wire(rank):
    """A row's nine scales are no whole words."""
    model = Model(rank, owners=(0, 0, 1, 1, 2, 2), hidden=288)
    assert model.transport.shape.wire == "fp4"
    cases.counts(rank, model)
    for seed, counts in enumerate([(16, 3, 0), (1, 2, 1), (0, 0, 0)]):
        model.check(*model.batch(counts[rank.index], seed), bound=max(counts))


@pytest.mark.parametrize("kind", EVERY)
def test_the_fp4_wire_and_its_bytes(cluster, kind):
    cluster(kind, 3).run(with_options, {"wire": "fp4", "ll_max_tokens": 4}, on_the_fp4_wire)


def random_steps(rank, owners, topk, hidden, steps):
    model = Model(rank, owners, capacity=8, hidden=hidden, topk=topk)
    outcomes = []
    for seed, (counts, slack, late, lowest_id) in enumerate(steps):
        x, weights, ids = model.batch(counts[rank.index], seed)
        ids = torch.where(ids < lowest_id, -1, ids)
        time.sleep(0.01 * (rank.index == late))
        outcomes.append((x, weights, ids, model(x, weights, ids, min(8, max(counts) + slack))))
    for outcome in outcomes:  # only now, so that nothing but the transport keeps the ranks in step
        model.verify(*outcome)
    model.transport.close()


small = st.integers(0, 2)


@pytest.mark.parametrize("kind", EVERY)
@settings(max_examples=12)
@given(
    options=st.sampled_from([{"ll_max_tokens": 4}, *VARIANTS.values()]),
    owners=st.lists(small, max_size=6).flatmap(lambda more: st.permutations([0, 1, 2, *more])),
    topk=st.integers(1, 6),
    hidden=st.integers(1, 40).map(lambda units: 16 * units),
    steps=st.lists(
        st.tuples(st.tuples(*[st.integers(0, 8)] * 3), small, small, small), min_size=2, max_size=5
    ),
)
def test_random_shapes_routings_and_delays(cluster, kind, options, owners, topk, hidden, steps):
    cluster(kind, 3).run(with_options, options, random_steps, owners, topk, hidden, steps)


def echo(model, x, weights, ids, bound, all_live):
    """A round whose experts return their input, in kernels that the SIMT harness can capture."""
    delivery = model.transport.dispatch(x, weights, ids, Step(0, bound))
    sum_pairs(delivery.x, all_live[: len(delivery.x)], delivery.results)
    return model.transport.combine(delivery)


def replays_and_eager_rounds(rank, first_round, rounds):
    model = Model(rank.given(ll_max_tokens=4), capacity=64)
    model.transport._state[0] = torch.tensor(first_round).int()
    all_live = torch.zeros((128, 1), dtype=torch.int32, device=rank.device)
    graphs = {}
    for tokens in (1, 64):
        inputs = model.batch(tokens)
        graphs[tokens] = inputs, *rank.capture(lambda: echo(model, *inputs, tokens, all_live))  # noqa: B023

    for seed in range(rounds):
        tokens = (1, 1, 3, 1, 5, 64, 1, 3, 1, 1)[seed % 10]
        x, weights, ids = model.batch(tokens, seed)
        dawdle(rank, seed)
        if tokens in graphs:
            inputs, got, replay = graphs[tokens]
            for tensor, new in zip(inputs, (x, weights, ids), strict=True):
                tensor.copy_(new)
            replay()
        else:
            got = echo(model, x, weights, ids, tokens, all_live)
        destinations = 1 + (ids[:, :1] // 2 != ids[:, 1:] // 2)
        assert torch.equal(got, x * destinations), seed
    assert int(model.transport._state[0]) % 2**32 == (first_round + rounds) % 2**32


@pytest.mark.parametrize("kind", PEER)
@pytest.mark.parametrize("first_round", [1, 2**31 - 20, 2**32 - 20])
@pytest.mark.slow
def test_a_graph_does_not_freeze_the_round_and_rounds_may_wrap(cluster, kind, first_round):
    cluster(kind).run(replays_and_eager_rounds, first_round, 1000 if first_round == 1 else 40)


def replayed_layer(rank):
    model = Model(rank)
    inputs = model.batch(5 + rank.index)
    model.check(*inputs, bound=8)
    got, replay = rank.capture(lambda: model(*inputs, 8))
    for seed in range(1, 11):
        for tensor, new in zip(inputs, model.batch(5 + rank.index, seed), strict=True):
            tensor.copy_(new)
        if seed % 2 == rank.index:
            time.sleep(0.02)
        replay()
        assert torch.equal(got, model.check(*inputs, bound=8))
    torch.cuda.synchronize()
    assert model.timers.read().buckets[:, 0].sum(-1).tolist() == [21] * 4


@pytest.mark.gpu
@variants("peer-gpu", "collective-gpu")
def test_a_replayed_layer_equals_eager_and_is_counted(cluster, kind, options):
    cluster(kind).run(with_options, options, replayed_layer)


def expect_trap(function):
    log, (_, most) = Lines(), resource.getrlimit(resource.RLIMIT_CORE)
    resource.setrlimit(resource.RLIMIT_CORE, (most, most))
    with pytest.raises(RuntimeError):
        function().cpu()
    assert resource.getrlimit(resource.RLIMIT_CORE)[0] == 0  # or ROCm would dump the GPU's memory
    (line,) = log.lines
    return line


def lose_rank_1(rank, phase, in_graph, folder):
    scrapes.export_to(folder, rank.index)
    serving = []
    model = Model(rank, wait=Deadline(3, 600, lambda: bool(serving)))
    inputs, step = model.batch(4), Step(7, 4)
    if rank.index == 1:
        if phase == "combine":
            model.transport.dispatch(*inputs, step).x.cpu()
        return None

    def run():
        return model.transport.combine(model.transport.dispatch(*inputs, step))

    if in_graph:
        got, replay = rank.capture(run)  # under the start-up deadline, which must not stick
    serving.append(True)
    return expect_trap((lambda: replay() or got) if in_graph else run)


@pytest.mark.parametrize("kind", PEER)
@pytest.mark.parametrize(
    ("phase", "in_graph", "family"),
    [("dispatch", False, "ll"), ("combine", True, "ll"), ("combine", True, "ht")],
)
def test_a_lost_peer_is_named_and_the_step_has_no_result(
    cluster, tmp_path, kind, phase, in_graph, family
):
    with cluster(kind) as ranks:
        line, _ = ranks.run(
            with_options, {"family": family}, lose_rank_1, phase, in_graph, tmp_path
        )
    assert scrapes.timeouts_in(tmp_path) == [1, 0]
    assert f"rank 0 gave up waiting for rank 1 in {phase} of layer 7 (timeout_s = 3 s)" in line


def disagree(rank, waiter, ours, theirs):
    model = Model(rank)
    if rank.index != waiter:
        model.transport.dispatch(*model.batch(2), theirs, stages=SEND).x.cpu()
        return None
    return expect_trap(lambda: model.transport.dispatch(*model.batch(2), ours).x)


@pytest.mark.parametrize("kind", PEER)
@pytest.mark.parametrize("theirs", [Step(3, 9), Step(4, 2)], ids=["bound", "layer"])
@pytest.mark.parametrize(("waiter", "pair"), [(0, "rank 0 and rank 1"), (1, "rank 1 and rank 0")])
def test_a_rank_that_disagrees_on_the_step_is_named(cluster, kind, theirs, waiter, pair):
    with cluster(kind) as ranks:
        line = ranks.run(disagree, waiter, Step(3, 2), theirs)[waiter]
    assert f"{pair} disagree in dispatch of layer 3: this rank has bound 2" in line
    assert f"is in layer {theirs.layer} with bound {theirs.bound}" in line


def trap_together_and_hang(rank):
    policy.EXIT_AFTER_S = 0.5
    model = Model(rank)
    with suppress(RuntimeError):
        model.transport.dispatch(*model.batch(2), Step(rank.index, 2)).x.cpu()
    time.sleep(600)


@pytest.mark.parametrize("kind", PEER)
def test_a_faulted_rank_exits_even_if_its_host_never_sees_the_trap(cluster, kind):
    with cluster(kind) as ranks:
        assert ranks.run_to_exit(trap_together_and_hang) == [1, 1]


def slow_start(rank):
    model = Model(rank, wait=Deadline(0.01, 600, lambda: False))
    time.sleep(rank.index)
    model.check(*model.batch(3), bound=3)


@pytest.mark.parametrize("kind", EVERY)
def test_the_serving_deadline_does_not_apply_during_start_up(cluster, kind):
    cluster(kind).run(slow_start)


def wait_long(rank):
    model, seen = Model(rank, wait=NO_DEADLINE), set()
    if rank.index == 0:
        step = threading.Thread(target=model.check, args=(*model.batch(1), 1))
        step.start()
        while step.is_alive() and len(seen) < 2:
            seen.add(model.transport.position()[1])
            time.sleep(0.01)
        rank.ranks.wait_for_all()
        step.join()
        assert seen == {None, "dispatch of layer 7"}
    else:
        rank.ranks.wait_for_all()
        model.check(*model.batch(1), 1)
    time.sleep(10 * watchdog.POLL_S)
    assert model.transport.position()[1] is None


@pytest.mark.parametrize("kind", PEER)
@pytest.mark.slow
def test_a_long_wait_says_where_it_is_for_as_long_as_it_lasts(cluster, kind):
    cluster(kind).run(wait_long)


def lose_collective_peer(rank):
    model = Model(rank, wait=deadline(0.5))
    if rank.index == 0:
        with pytest.raises(RankLostError, match=r"dispatch of layer 7: .*\(timeout_s = 0.5 s\)"):
            model(*model.batch(1), 1)


def test_collective_has_a_deadline_on_the_cpu(cluster):
    with cluster("collective-cpu") as ranks:
        ranks.run(lose_collective_peer)

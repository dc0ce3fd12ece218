"""The whole routed layer across processes, over each transport, against float64."""

import logging
import resource
import threading
import time
from contextlib import suppress

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import oracle, scrapes
from support.cluster import HIDDEN, Model, dawdle, deadline, with_options

from ep_plugin.errors import RankLostError
from ep_plugin.ops.pairs import sum_pairs
from ep_plugin.ops.peer import SEND
from ep_plugin.transports import Deadline, Step
from ep_plugin.transports.base import NO_DEADLINE
from ep_plugin.transports.peer import watchdog

PEER = ["peer-wave32", "peer-wave64", pytest.param("peer-gpu", marks=pytest.mark.gpu)]
EVERY = [*PEER, "collective-cpu", pytest.param("collective-gpu", marks=pytest.mark.gpu)]

# Under "auto" a step of more than 4 tokens is `ht`, so both families meet in one test.
VARIANTS = {
    "ll": {"family": "ll"},
    "ht": {"family": "ht"},
    "fp8": {"wire": "fp8", "ll_max_tokens": 4},
}


def variants(*kinds):
    """`collective` has no families."""
    cases = []
    for kind in kinds:
        name, marks = (kind, ()) if isinstance(kind, str) else (kind.values[0], kind.marks)
        for variant, options in VARIANTS.items():
            if name.startswith("peer") or variant != "ht":
                cases.append(pytest.param(name, options, id=f"{name}-{variant}", marks=marks))
    return pytest.mark.parametrize(("kind", "options"), cases)


def idle_rank(rank):
    model = Model(rank)
    for counts in [(1, 0), (0, 1), (0, 0), (5, 2)]:
        got = model.check(*model.batch(counts[rank.index]), bound=max(counts))
        assert got.shape == (counts[rank.index], HIDDEN)
    x, weights, ids = model.batch(6)
    model.check(x, weights, ids % 2, bound=6)  # rank 1 receives nothing, and still combines


def masked_ids(rank):
    model = Model(rank)
    x, weights, ids = model.batch(4)
    assert model(x * torch.nan, weights, ids, 4).isnan().all()  # leaves NaN in the buffers
    ids.copy_(torch.tensor([[-1, -1], [3, -1], [4, 0], [-5, 2**31 - 1]]))
    x[0] = weights[1, 1] = torch.nan
    model.check(x, weights, ids, bound=4)
    assert not model.check(x, weights, torch.full_like(ids, -1), bound=4).any()


def repeated_ids(rank):
    model = Model(rank, capacity=128)
    x, weights, ids = model.batch(128)
    model.check(x[:1], weights[:1], torch.full_like(ids[:1], 2), bound=1)
    model.check(x, weights, torch.zeros_like(ids), bound=128)


def padding(rank):
    model = Model(rank)
    x, weights, ids = model.batch(8)
    ids[0, 0], ids[0, 1], x[1:] = 0, 3, 0
    for padding_ids in (ids[1:].clone(), -1):
        ids[1:], x[1:] = padding_ids, 0
        with_zeros = model.check(x, weights, ids, bound=8)
        x[1:] = torch.nan
        assert torch.equal(model(x, weights, ids, 8)[0], with_zeros[0])


def capacity(rank):
    for size in (1, 63, 64, 65):
        model = Model(rank, capacity=size)
        x, weights, ids = model.batch(size + 1)
        model.check(x[:size], weights[:size], ids[:size] % 2 + 2, bound=size)
        with pytest.raises(ValueError, match=f"over the capacity of {size}"):
            model(x, weights, ids, size + 1)
        with pytest.raises(ValueError, match="over the step's bound"):
            model(x, weights, ids, size)


def other_dtypes(rank):
    for dtype in (torch.float16, torch.float32):
        model = Model(rank, dtype=dtype)
        model.check(*model.batch(9 - rank.index), bound=9)


def every_phase_is_counted(rank):
    model = Model(rank, capacity=100)
    for bound in (8, 8, 9, 65):
        model(*model.batch(1 + rank.index), bound)
    if rank.device.type == "cuda":
        torch.cuda.synchronize()
    counters = model.timers.read()
    assert counters.buckets.sum(-1).tolist() == [[2, 1, 1, 0]] * 4
    assert (counters.total_ns[:, :3] > 0).all()


def batch_independence(rank):
    """Rank 1 has the same token as rank 0: alone, and then among others in the other family."""
    model = Model(rank)
    token = oracle.random_batch(1, HIDDEN, 4, 2, torch.bfloat16, device=rank.device)
    token[2].copy_(torch.tensor([[3, 0]]))
    alone = model.check(*token, bound=1)
    among = [torch.cat(parts) for parts in zip(model.batch(7 + rank.index), token, strict=True)]
    results = [alone, model.check(*among, bound=9)[-1:]]
    if rank.device.type == "cpu":  # torch's matmul there adds in an order that follows the shape
        results.pop()
    results = rank.ranks.share([result.cpu() for result in results])
    assert all(torch.equal(*pair) for pair in zip(*results, strict=True))


@variants(*EVERY)
@pytest.mark.parametrize(
    "case",
    [
        idle_rank, masked_ids, repeated_ids, padding, capacity, other_dtypes, batch_independence,
        every_phase_is_counted,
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


class Lines(logging.Handler):
    def __init__(self):
        super().__init__()
        self.lines = []
        logging.getLogger("ep_plugin").addHandler(self)

    def emit(self, record):
        self.lines.append(record.getMessage())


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
    model = Model(rank, wait=Deadline(1, 600, lambda: bool(serving)))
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
    assert f"rank 0 gave up waiting for rank 1 in {phase} of layer 7 (timeout_s = 1 s)" in line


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
    watchdog.EXIT_AFTER_S = 0.5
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
            seen.add(model.transport.current_wait())
            time.sleep(0.01)
        rank.ranks.wait_for_all()
        step.join()
        assert seen == {None, "dispatch of layer 7"}
    else:
        rank.ranks.wait_for_all()
        model.check(*model.batch(1), 1)
    time.sleep(10 * watchdog.POLL_S)
    assert model.transport.current_wait() is None


@pytest.mark.parametrize("kind", PEER)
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

"""The public Dispatcher, as a program with no engine uses it, against float64."""

import logging
import os
import time
from contextlib import suppress

import msgspec
import psutil
import pytest
import torch
import torch.distributed as dist
from support import oracle, profiles
from support.cluster import HIDDEN, INNER, SMALL_GRID, TOPK, join
from support.processes import Processes, share_the_gpu
from support.scrapes import samples, totals

from ep_plugin import Dispatcher, ExpertMatrix, fused_moe
from ep_plugin.errors import LoadError
from ep_plugin.tuning import Key

BF16, EXPERTS = torch.bfloat16, 6
GPU = pytest.mark.gpu
KINDS = [
    "collective-cpu",
    pytest.param("peer-gpu", marks=GPU),
    pytest.param("collective-gpu", marks=GPU),
]


def make(rank, options=None, **given):
    if rank.device.type == "cuda":
        share_the_gpu()
    if rank.ranks.size > 1:
        options = {"transport": rank.transport_name, **(options or {})}
    sizes = {"hidden": HIDDEN, "topk": TOPK, "num_experts": EXPERTS, "capacity": 16}
    return Dispatcher(**sizes | given, device=rank.device, options=options)


class Program:
    def __init__(self, rank, dispatcher):
        self.rank, self.dispatcher = rank, dispatcher
        self.whole = oracle.random_experts(EXPERTS, HIDDEN, INNER, BF16)
        held = dispatcher.local_experts
        self.own = [ExpertMatrix(matrix.data[held].to(rank.device)) for matrix in self.whole]

    def batch(self, tokens, seed=0):
        seed = 16 * seed + self.rank.index
        return oracle.random_batch(tokens, HIDDEN, EXPERTS, TOPK, BF16, seed, self.rank.device)

    def __call__(self, x, weights, ids, **step):
        got = self.dispatcher.dispatch(x, weights, ids, **step)
        x = got.x
        if got.scales is not None:
            x = (x.float() * got.scales.repeat_interleave(128, 1)[:, :HIDDEN]).to(BF16)
        routing = (got.topk_weights, got.topk_ids)
        results = fused_moe(x, *self.own, *routing, expert_map=self.dispatcher.expert_map)
        # The rows that are not this rank's may hold anything.
        held = torch.isin(got.topk_ids, got.topk_ids.new_tensor(self.dispatcher.local_experts))
        return self.dispatcher.combine(got, results.where(held.any(1, True), torch.nan))

    def check(self, x, weights, ids, **step):
        wanted = oracle.moe(x, *self.whole, weights, ids)
        oracle.assert_rows_close(self(x, weights, ids, **step), wanted, BF16)


def steps(rank, placement):
    held = placement and placement[rank.index]
    with make(rank, num_layers=2, local_experts=held) as dispatcher:
        program = Program(rank, dispatcher)
        program.check(*program.batch(16))
        program.check(*program.batch(3 * rank.index, 1), layer=1, bound=3)  # one rank has none
        program.check(*program.batch(0), bound=0)
        x, weights, ids = program.batch(5, 2)
        ids = ids.long()
        ids[0], ids[1, 0], ids[2, 1] = -1, EXPERTS, 2**32 + 1
        program.check(x, weights.double(), ids, bound=5)
        program.check(x.T.contiguous().T, weights, ids, bound=7)
    return dispatcher.local_experts


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("placement", [None, [[5, 0], [1, 4, 3, 2]]])
def test_two_ranks_give_what_one_device_would(cluster, kind, placement):
    assert cluster(kind).run(steps, placement) == (placement or [[0, 1, 2], [3, 4, 5]])


@pytest.mark.parametrize("kind", KINDS[:2])
def test_one_rank_needs_no_other(cluster, kind):
    assert cluster(kind, 1).run(steps, None) == [list(range(EXPERTS))]


def on_the_fp8_wire(rank):
    with make(rank, {"wire": "fp8"}) as dispatcher:
        program = Program(rank, dispatcher)
        x, weights, ids = program.batch(9)
        sent = oracle.through_fp8(x, torch.float8_e4m3fn)
        wanted = oracle.moe(sent, *program.whole, weights, ids)
        oracle.assert_rows_close(program(x, weights, ids), wanted, BF16)


@pytest.mark.parametrize("kind", KINDS)
def test_the_fp8_wire_delivers_codes_and_scales(cluster, kind):
    cluster(kind).run(on_the_fp8_wire)


def replays(rank):
    with make(rank) as dispatcher:
        program = Program(rank, dispatcher)

        def layer():
            got = dispatcher.dispatch(*inputs, bound=8)
            routing = (got.topk_weights, got.topk_ids)
            results = fused_moe(got.x, *program.own, *routing, expert_map=dispatcher.expert_map)
            return dispatcher.combine(got, results)

        inputs = program.batch(8)
        layer()
        out, replay = rank.capture(layer)
        for seed in (1, 2):
            for tensor, new in zip(inputs, program.batch(8, seed), strict=True):
                tensor.copy_(new)
            replay()
            oracle.assert_rows_close(out, oracle.moe(inputs[0], *program.whole, *inputs[1:]), BF16)
        del replay


@GPU
def test_a_graph_replays_it(cluster):
    cluster("peer-gpu").run(replays)


def counted(rank, path):
    with make(rank, {"profile": path}, num_layers=3, name='a "b"') as dispatcher:
        program = Program(rank, dispatcher)
        for layer in (0, 2, 2):
            program(*program.batch(4 + rank.index), layer=layer, bound=5)
        until = time.monotonic() + 30
        while time.monotonic() < until:
            found = samples(dispatcher.metrics())
            if totals(found, "layer_duration_seconds_count") == {str(rank.index): 3}:
                break
            time.sleep(0.1)
    assert {sample.labels["model_name"] for sample in found} == {'a "b"'}
    assert totals(found, "tokens_total") == {str(rank.index): 3 * (4 + rank.index)}
    calls = totals(found, "phase_duration_seconds_count", "phase")
    assert calls == {"dispatch": 3, "experts": 3, "combine": 3}
    assert totals(found, "profile_status", "outcome").keys() == {"measured"}
    return sum(totals(found, "expert_tokens_total").values())


def test_it_has_a_servers_metrics_and_profiles(cluster, tmp_path):
    key = Key("cpu", "collective", 2, 2, HIDDEN, TOPK, 3, "bf16", "ll", 16)
    path = profiles.write(tmp_path / "mine.json", profiles.entry(key))
    assert sum(cluster("collective-cpu").run(counted, str(path))) == 3 * (4 + 5) * TOPK


def misuse(rank):
    for given, message in (
        ({"topk": 7}, "topk at most num_experts"),
        ({"capacity": 0}, "must be positive"),
        ({"dtype": torch.int8}, "dtype must be"),
        ({"local_experts": [0, 1, 2]}, "must be on one rank"),
        ({"options": {"enabled": False}}, "cannot be turned off"),
    ):
        with pytest.raises(ValueError, match=message):
            make(rank, **given)
    with pytest.raises(LoadError, match='has no key "wires"'):
        make(rank, {"wires": "fp8"})
    with pytest.raises(LoadError, match="differ in capacity: 16 on rank 0, 17 on rank 1"):
        make(rank, capacity=16 + rank.index)

    with make(rank) as dispatcher:
        program = Program(rank, dispatcher)
        x, weights, ids = program.batch(4)
        for batch, step, message in (
            ((x.float(), weights, ids), {}, "x must be torch.bfloat16"),
            ((x, weights, ids.float()), {}, "topk_ids must be int32 or int64"),
            ((x, weights[:, :1], ids), {}, "topk_weights must be"),
            ((x.to("meta"), weights, ids), {}, "must be on cpu"),
            ((x, weights, ids), {"bound": 3}, "4 tokens are over the step's bound 3"),
            ((x, weights, ids), {"bound": 17}, "over the capacity of 16; raise it$"),
            ((x, weights, ids), {"layer": 1}, "there is no layer 1"),
        ):
            with pytest.raises(ValueError, match=message):
                dispatcher.dispatch(*batch, **step)
        got = dispatcher.dispatch(x, weights, ids)
        with pytest.raises(ValueError, match="has not been combined"):
            dispatcher.dispatch(x, weights, ids)
        with pytest.raises(ValueError, match="results must be"):
            dispatcher.combine(got, got.x[1:])
        with pytest.raises(ValueError, match="has no gradient"):
            dispatcher.combine(got, got.x.clone().requires_grad_())
        dispatcher.combine(got, got.x)
        with pytest.raises(ValueError, match="only once"):
            dispatcher.combine(got, got.x)
        program.check(x, weights, ids)  # none of that has put the ranks out of step
    with pytest.raises(ValueError, match="is closed"):
        dispatcher.dispatch(x, weights, ids)


def test_a_mistake_is_named_and_leaves_it_usable(cluster):
    cluster("collective-cpu").run(misuse)


def after_an_error(rank):
    with pytest.raises(KeyError), make(rank) as dispatcher:
        raise KeyError
    with pytest.raises(ValueError, match="is closed"):  # as nothing would watch its steps
        dispatcher.dispatch(*Program(rank, dispatcher).batch(1))


def test_an_error_that_leaves_the_block_closes_it(cluster):
    cluster("collective-cpu").run(after_an_error)


def side_by_side(rank):
    with make(rank) as first, make(rank) as second:
        for tokens, dispatcher in ((3, first), (5, second)):
            program = Program(rank, dispatcher)
            program.check(*program.batch(tokens))
        until, wanted = time.monotonic() + 30, {"0": 3, "1": 5}
        while (found := totals(samples(first.metrics()), "tokens_total", "engine")) != wanted:
            assert time.monotonic() < until, found
            time.sleep(0.1)
    before = psutil.Process().num_fds()
    for _ in range(3):
        make(rank).close()
    assert psutil.Process().num_fds() <= before + 1  # an exporter may be writing its last page


def test_several_keep_their_metrics_apart_and_leak_no_group(cluster):
    cluster("collective-cpu").run(side_by_side)


def slow_to_load(rank):
    with make(rank, {"stall_timeout_s": 1}) as dispatcher:
        time.sleep(3 * rank.index)
        program = Program(rank, dispatcher)
        program.check(*program.batch(2))


def test_the_first_step_may_take_as_long_as_a_load(cluster):
    cluster("collective-cpu").run(slow_to_load)


def in_a_subgroup(rank):
    group = dist.new_group([1, 2], backend="gloo")
    if rank.index:
        with make(rank, group=group) as dispatcher:
            program = Program(rank, dispatcher)
            program.check(*program.batch(4))
        return dispatcher.local_experts


def test_it_can_use_some_of_the_ranks(cluster):
    assert cluster("collective-cpu", 3).run(in_a_subgroup) == [None, [0, 1, 2], [3, 4, 5]]


def test_it_needs_a_process_group():
    with pytest.raises(ValueError, match="init_process_group"):
        Dispatcher(hidden=8, topk=1, num_experts=2, capacity=1, device="cpu")


def lose_a_rank(rank, log):
    if rank.index == 0:
        logging.basicConfig(filename=log)
    dispatcher = make(rank)
    rank.ranks.wait_for_all()
    if rank.index == 1:
        os._exit(9)
    assert dispatcher.local_experts
    time.sleep(60)


def test_the_others_exit_when_a_rank_is_lost(tmp_path):
    with Processes(2, join, 2, tmp_path / "store", "collective", "cpu", None) as ranks:
        assert ranks.run_to_exit(lose_a_rank, tmp_path / "log", timeout=40) == [1, 9]
    assert "rank 0 lost rank 1: its process died" in (tmp_path / "log").read_text()


def close_alone(rank, log):
    if rank.index == 0:
        logging.basicConfig(filename=log)
    options = {"timeout_s": 2, "geometry": msgspec.to_builtins(SMALL_GRID)}
    with suppress(KeyError), make(rank, options):
        if rank.index == 1:
            raise KeyError
    time.sleep(8)
    os._exit(7)


@pytest.mark.slow
def test_close_does_not_wait_for_a_rank_that_has_left(tmp_path, simt):
    with Processes(2, join, 2, tmp_path / "store", "peer", "cpu", simt(32)) as ranks:
        assert ranks.run_to_exit(close_alone, tmp_path / "log", timeout=120) == [1, 7]
    assert "gave up waiting for rank 1 in the plugin's shutdown" in (tmp_path / "log").read_text()

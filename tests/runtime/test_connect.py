"""What ranks do together at load: compare, map their memory, and check the arithmetic."""

import time
from dataclasses import replace
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import oracle
from support.cluster import Model
from support.transport_cases import EVERY, PEER, VARIANTS, Lines, variants

from ep_plugin.engines.vllm.wording import VLLM
from ep_plugin.errors import LoadError
from ep_plugin.experts.swiglu import Experts
from ep_plugin.ranks import Ranks
from ep_plugin.runtime import self_check as checks
from ep_plugin.runtime.self_check import self_check
from ep_plugin.transports.base import Shape
from ep_plugin.transports.local import LocalTransport
from ep_plugin.transports.peer.arena import Arena
from ep_plugin.transports.registry import TRANSPORTS
from ep_plugin.tuning import Bucket, Launch, Settings


def unequal_loads(rank):
    with pytest.raises(LoadError, match="differ in capacity: 16 on rank 0, 17 on rank 1"):
        Model(rank, capacity=16 + rank.index)
    with pytest.raises(LoadError, match="each of the 4 experts must be on one rank"):
        Model(rank, owners=[(0, 0, 0, 1), (0, 0, 1, 1)][rank.index])
    with pytest.raises(LoadError, match='option "ll_max_tokens": 8 on rank 0, 9 on rank 1'):
        Model(rank.given(ll_max_tokens=8 + rank.index))
    with (
        mock.patch("torch.__version__", f"2.1{rank.index}"),
        pytest.raises(LoadError, match=r"torch's version: 2.10 on rank 0, 2.11 on rank 1"),
    ):
        Model(rank)


def test_ranks_that_loaded_differently_are_refused(cluster):
    cluster("collective-cpu").run(unequal_loads)


def unequal_tables(rank):
    default = Settings((Bucket(Launch(1 + rank.index, 1), Launch(1, 1)),))
    spec = TRANSPORTS["peer"]
    with (
        mock.patch.dict(
            TRANSPORTS, peer=replace(spec, launches=replace(spec.launches, default=default))
        ),
        pytest.raises(
            LoadError, match=r"launch settings of ll: .*blocks=1.* on rank 0, .*blocks=2"
        ),
    ):
        Model(rank.given(geometry=None))


def test_ranks_that_resolved_other_settings_are_refused(cluster):
    cluster("peer-wave32").run(unequal_tables)


def late_to_load(rank):
    impatient = dist.new_group(backend="gloo", timeout=timedelta(seconds=2))
    time.sleep(3 * rank.index)
    assert Ranks(impatient, impatient, 120).share(rank.index) == [0, 1]
    if rank.index == 0:
        with pytest.raises(LoadError, match=r"startup_timeout_s = 0.2 s"):
            Ranks(dist.group.WORLD, impatient, 0.2).wait_for_all()


def test_the_wait_at_load_follows_the_option_and_not_the_process_group(cluster):
    with cluster("collective-cpu") as ranks:
        ranks.run(late_to_load)


def cannot_map(rank, fault):
    """Rank 0 gives a bad handle, or gets a mapping that leads elsewhere."""
    log = Lines()
    broken = {
        "export": lambda self: b"not a handle",
        "map_remote": lambda self, handle: Arena(len(self.bytes), rank.device).address,
    }
    method = broken[fault] if rank.index == 0 else getattr(Arena, fault)
    closing = mock.patch.object(Arena, "close", autospec=True, side_effect=Arena.close)
    with mock.patch.object(Arena, fault, method), closing as close:
        with pytest.raises(LoadError, match=r"on rank 1: .*HSA_ENABLE_IPC_MODE_LEGACY.*collective"):
            Model(rank)
        assert not log.lines
        model = Model(rank.given(transport="auto"))
    assert close.call_count == 4
    assert model.transport.name == "collective"
    (warning,) = log.lines
    assert "on rank 1: " in warning
    assert "All ranks fall back to collective" in warning
    model.check(*model.batch(3 + rank.index), bound=4)


@pytest.mark.parametrize(
    "kind", ["peer-wave64", pytest.param("collective-gpu", marks=PEER[2].marks)]
)
@pytest.mark.parametrize("fault", ["export", "map_remote"])
def test_a_failed_mapping_stops_peer_and_makes_auto_fall_back_on_all_ranks(cluster, kind, fault):
    cluster(kind).run(as_peer, cannot_map, fault)


def as_peer(rank, case, *arguments):
    case(replace(rank, transport_name="peer"), *arguments)


def check(model, **arguments):
    self_check(7, model.experts, model.transport, model.rank.ranks, **arguments)


def passes(rank, options):
    for owners, capacity in [((0, 0, 1, 1), 16), ((1, 0, 1, 0, 1), 1)]:
        model = Model(rank.given(**options), owners, capacity)
        check(model, replay=rank.device.type == "cuda")
        model.check(*model.batch(1), bound=1)
        assert model.timers.read().layer_calls.sum() == 1  # the self-check is not counted


@variants(*EVERY)
def test_the_self_check_passes_a_sound_layer(cluster, kind, options):
    cluster(kind).run(passes, options)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        (torch.bfloat16, torch.bfloat16), (torch.float16, torch.float16), ("fp8", torch.bfloat16),
        ("q4_k", torch.bfloat16), ("q8_0", torch.float16),
    ],
    ids=str,
)  # fmt: skip
def test_the_self_check_passes_experts_of_r1s_size(kind, dtype):
    places = torch.tensor([0, 1] + [-1] * 254, dtype=torch.int32, device="cuda")
    experts = Experts(*oracle.random_experts(2, 7168, 2048, kind, "cuda"), places)
    transport = LocalTransport(Shape(7168, 8, 256, 8192, dtype))
    self_check(3, experts, transport, None)
    with (
        mock.patch.object(Experts, "expected", lambda self, x, *routing: x),
        pytest.raises(LoadError, match="the experts' result for row 0 is off"),
    ):
        self_check(3, experts, transport, None)


def spoil(model, fault):
    transport, run = model.transport, Experts.run
    dispatch, combine = transport.dispatch, transport.combine

    def experts_times(factor):
        def spoiled(self, x, weights, ids, out, *rest):
            run(self, x, weights, ids, out, *rest)
            out.mul_(factor(out))

        return mock.patch.object(Experts, "run", spoiled)

    def neighbours_scale(*arguments):
        delivery = dispatch(*arguments)
        delivery.scales[:, -1] = delivery.scales[:, -2]
        return delivery

    def dropped_value(*arguments):
        return combine(*arguments).index_fill_(1, torch.tensor([5]), 0)

    def wrong_in_ht(delivery, *rest):
        return combine(delivery, *rest).roll(int(delivery.step.bound == 5), 0)

    return {
        "experts": experts_times(lambda out: 1.15),
        "middle row": experts_times(lambda out: torch.arange(len(out))[:, None] != 7),
        "scale": mock.patch.object(transport, "dispatch", neighbours_scale),
        "value": mock.patch.object(transport, "combine", dropped_value),
        "ht": mock.patch.object(transport, "combine", wrong_in_ht),
    }[fault]


def catches(rank, fault, message):
    model = Model(rank.given(**VARIANTS["fp8"]))
    with (
        spoil(model, fault) if rank.index == 1 else mock.patch.dict({}),
        pytest.raises(LoadError, match=f"self-check of layer 7 over peer failed: {message}"),
    ):
        check(model)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("experts", "in a step of 1 token.*, the experts' result"),
        ("middle row", "in a step of 5 token.*, the experts' result"),
        ("scale", "in a step of 1 token.*, what the transport returned"),
        ("value", "in a step of 1 token.*, what the transport returned"),
        ("ht", "in a step of 5 token.*, what the transport returned"),
    ],
)
def test_a_fault_on_one_rank_fails_the_self_check_on_all(cluster, fault, message):
    cluster("peer-wave32").run(catches, fault, message)


def damaged_weights(rank):
    model = Model(rank)
    if rank.index == 1:
        model.experts.down.data[:, 0, 0] = torch.nan
    with pytest.raises(LoadError, match=r"NaN or infinity. Check the weights"):
        check(model)


def replays(rank):
    def working(function):
        result = function()
        return result, lambda: result.copy_(function())

    model = Model(rank)
    with mock.patch.object(checks, "capture", working):
        check(model, replay=True)
    with (
        mock.patch.object(checks, "capture", lambda function: (function(), lambda: None)),
        pytest.raises(LoadError, match=r"in a graph replay of 1 token.*--enforce-eager"),
    ):
        check(model, replay=True, wording=VLLM)


@pytest.mark.parametrize("case", [damaged_weights, replays])
def test_the_self_check_names_damaged_weights_and_a_frozen_replay(cluster, case):
    cluster("collective-cpu").run(case)

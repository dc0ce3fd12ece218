"""The kinds of test cluster, and the cases that every transport must pass on each rank."""

import logging

import pytest
import torch

from ep_plugin.abi import WHOLE_LAYER
from ep_plugin.ops.library import synchronize
from support import oracle
from support.cluster import HIDDEN, TOPK, Model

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
    in_fp8 = shape.hidden + 4 * -(-shape.hidden // 128)
    token = {"bf16": 2 * shape.hidden, "fp8": in_fp8, "fp4": shape.hidden * 17 // 32}[shape.wire]
    rows, slots = 3 * (rank.index == 0), 8 * TOPK
    assert (
        counted.sent_bytes.tolist()
        == {
            "peer": [rows * token + (size - 1) * 7 * slots, rows * 2 * shape.hidden],
            "mori": [rows * (token + slots), rows * 2 * shape.hidden],
            "collective": [(size - 1) * 7 * (token + slots), (size - 1) * 7 * 2 * shape.hidden],
        }[model.transport.name]
    )
    assert counted.buckets.sum(-1).tolist() == [[1, 0, 0, 0]] * 4
    assert counted.layer_ns[7].tolist() == counted.total_ns[:WHOLE_LAYER, 0].tolist()
    if model.transport.name != "peer" or x.is_cuda:  # the harness's lanes read the clock in turn
        assert counted.layer_ns.sum() == pytest.approx(counted.total_ns[WHOLE_LAYER, 0], abs=3)


class Lines(logging.Handler):
    def __init__(self):
        super().__init__()
        self.lines = []
        logging.getLogger("ep_plugin").addHandler(self)

    def emit(self, record):
        self.lines.append(record.getMessage())

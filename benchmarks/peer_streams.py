"""Times the peer transport on the R1 shape, with 8 ranks as streams of one GPU.

That measures the protocol and the kernels, and no link. Each rank replays its own graph of several
rounds, each round with its own tokens and uniform routing, and with the kernels' timers on as in
serving. A figure is the median time of a round over the replays.

A phase alone is timed in rounds whose other phase has no tokens, so its figure includes that
phase's launch and barrier. Its bytes are each input row once and each delivered row once.
"""

import os
import statistics
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from replay import REPLAYS, Batch
from torch import Tensor

from ep_plugin import reference
from ep_plugin.bench.streams import StreamRanks, stream_ranks
from ep_plugin.ops.peer import RECEIVE, SEND
from ep_plugin.ops.timers import Timers
from ep_plugin.options import Options
from ep_plugin.transports import Shape, Step
from ep_plugin.tuning import plan_for

RANKS = 8
R1 = Shape(hidden=7168, topk=8, num_experts=256, capacity=8192, dtype=torch.bfloat16)
TOKENS = (1, 4, 16, 64, 512, 1024, 4096)


class Point(NamedTuple):
    pair_us: float
    dispatch_us: float
    combine_us: float
    dispatch_bytes: float
    combine_bytes: float


def median_us(replay: Callable[[], object], stream: torch.cuda.Stream, calls: int) -> float:
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(2 + REPLAYS)]
    torch.cuda.synchronize()
    for mark in marks:
        replay()
        mark.record(stream)
    torch.cuda.synchronize()
    times = [marks[i - 1].elapsed_time(marks[i]) for i in range(2, len(marks))]
    return float(statistics.median(times)) * 1e3 / calls


def copy_bytes_per_us() -> float:
    source = torch.randn(1 << 29)
    copy = partial(torch.empty_like(source).copy_, source)
    return 2 * source.nbytes / median_us(copy, torch.cuda.current_stream(), 1)


def random_batch(tokens: int) -> Batch:
    weights, ids = torch.rand(tokens, R1.num_experts).topk(R1.topk)
    return torch.randn(tokens, R1.hidden, dtype=R1.dtype), weights, ids.int()


def destinations(ranks: StreamRanks, ids: Tensor) -> Tensor:
    """How many ranks each token goes to."""
    owners = torch.tensor(ranks.owners)[ids]
    return torch.zeros(len(ids), RANKS).scatter_(1, owners, 1).sum(1)


def check(ranks: StreamRanks, batches: list[Batch]) -> None:
    """One round with identity experts: all sends, and then all receives."""
    step, shape = Step(0, len(batches[0][0])), ranks.transports[0].shape
    pairs = list(zip(ranks.transports, batches, strict=True))
    for transport, batch in pairs:
        transport.dispatch(*batch, step, stages=SEND)
    deliveries = [transport.dispatch(*batch, step, stages=RECEIVE) for transport, batch in pairs]
    for transport, got in zip(ranks.transports, deliveries, strict=True):
        plain = got.x if got.scales is None else reference.dequantize_fp8(got.x, got.scales)
        got.results.copy_(plain)
        transport.combine(got, stages=SEND)
    for (transport, (x, _, ids)), got in zip(pairs, deliveries, strict=True):
        sent = reference.round_to_fp8(x, shape.fp8).to(x.dtype) if shape.fp8 else x
        wanted = (sent * destinations(ranks, ids)[:, None]).to(x.dtype)
        if not torch.equal(transport.combine(got, stages=RECEIVE), wanted):
            sys.exit(f"The {shape.wire} round trip of {step.bound} tokens is wrong.")
    for got in deliveries:
        got.results.normal_()  # the timed rounds have no experts, and zeros could be faster


def measure(ranks: StreamRanks, tokens: int) -> Point:
    torch.manual_seed(tokens)
    count = 100 if tokens <= 64 else 16 if tokens <= 1024 else 4
    batches = [[random_batch(tokens) for _ in range(count)] for _ in range(RANKS)]
    check(ranks, [rounds[-1] for rounds in batches])
    timers = [Timers(torch.device("cuda", 0)) for _ in range(RANKS)]

    def rounds(sent: int, gathered: int, rank: int) -> None:
        transport, span = ranks.transports[rank], partial(timers[rank].span, bound=tokens)
        for x, weights, ids in batches[rank]:
            batch = (x[:sent], weights[:sent], ids[:sent])
            delivery = transport.dispatch(*batch, Step(0, tokens), span("dispatch"))
            transport.combine(replace(delivery, num_tokens=gathered), span("combine"))

    pair, dispatch, combine = (
        median_us(ranks.capture(partial(rounds, *sizes))[1], ranks.streams[0], count)
        for sizes in ((tokens, tokens), (tokens, 0), (0, tokens))
    )
    # A combine alone follows the routes of the last tokens that were sent.
    delivered = [[float(destinations(ranks, b[2]).sum()) for b in own] for own in batches]
    sent, gathered = sum(map(statistics.mean, delivered)), sum(own[-1] for own in delivered)
    shape, row = ranks.transports[0].shape, R1.hidden * R1.dtype.itemsize
    wire_row = R1.hidden + 4 * shape.num_scales if shape.fp8 else row
    inputs = RANKS * tokens * row
    return Point(pair, dispatch, combine, inputs + sent * wire_row, inputs + gathered * row)


def main() -> None:
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU.")
    torch.set_default_device("cuda")
    copy = copy_bytes_per_us()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; copy {copy / 1e6:.2f} TB/s")
    print("| wire | family | capacity | tokens | both | dispatch | of copy | combine | of copy |")
    print("|---|---|" + "--:|" * 7)
    notes = []
    for fp8, options, capacity, counts in (
        (None, Options(), 64, (4,)),
        (None, Options(), R1.capacity, TOKENS),
        (torch.float8_e4m3fn, Options(), R1.capacity, TOKENS),
        (None, Options(family="ht"), R1.capacity, (4, 512)),
        (None, Options(family="ll"), R1.capacity, (4096,)),
        (torch.float8_e4m3fn, Options(family="ll"), R1.capacity, (4096,)),
    ):
        shape = replace(R1, fp8=fp8, capacity=capacity)
        with stream_ranks(shape, RANKS, options) as ranks:
            first = ranks.transports[0]
            for tokens in counts:
                p = measure(ranks, tokens)
                print(
                    f"| {shape.wire} | {plan_for(first.plans, tokens).family} | {capacity} "
                    f"| {tokens} | {p.pair_us:.1f} "
                    f"| {p.dispatch_us:.1f} | {p.dispatch_bytes / p.dispatch_us / copy:.0%} "
                    f"| {p.combine_us:.1f} | {p.combine_bytes / p.combine_us / copy:.0%} |"
                )
            size = first.buffer_bytes / (RANKS * capacity * R1.hidden * 2)
            notes.append(
                f"{shape.wire} at {capacity}: buffers are {size:.3f} x ranks x capacity x hidden "
                f"x 2 bytes; {' '.join(map(str, first.plans))}"
            )
    print("", *notes, sep="\n")


if __name__ == "__main__":
    main()

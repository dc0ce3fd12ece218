"""At load, sends tokens through the real transport and kernels, and checks what returns.

The expected values take another way: every rank knows all the tokens, applies its own experts in
plain torch, and the hosts add those up. Experts round too much for single values to be judged, so
the transport also carries the tokens there and back alone.

Only the engine can read weights that it has prepared for its own kernels. For those, the expected
values come from calling the kernel directly: with no transport, no masked row and no chunks.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from math import ceil
from typing import NamedTuple

import torch
from torch import Tensor

from ep_plugin import abi, reference
from ep_plugin.errors import LoadError, WrongResult
from ep_plugin.experts.backends import token_counts_for_every_kernel
from ep_plugin.experts.traits import AnyExperts
from ep_plugin.layer import RoutedLayer
from ep_plugin.ops.library import capture
from ep_plugin.ops.timers import Timers
from ep_plugin.ranks import Ranks
from ep_plugin.transports.base import Step, Transport
from ep_plugin.wording import NEUTRAL, Wording

ECHO_TOLERANCE = 0.008  # of each value: two roundings to BF16
MASKED_EVERY = 7  # rows
CHUNK_ROWS = 1024  # in FP32 at once

_FIX = (
    "The plugin would return wrong tokens here. `ep-plugin check` tests the transport alone: if it "
    'fails, set another "transport"; if not, {turn_off}. Please report either, with the file '
    "that `ep-plugin report` writes."
)


class Rows(NamedTuple):
    x: Tensor
    weights: Tensor
    ids: Tensor
    result: Tensor  # that the layer must return
    echo: Tensor  # that the transport must return, if each rank returns what it got

    def repeated(self, count: int, first: int = 0) -> "Rows":
        """So that the experts' tiles fill. Some rows are masked instead, and hold NaN."""
        rows = torch.arange(count, device=self.x.device)
        source, masked = (rows + first) % len(self.x), (rows[:, None] + 1) % MASKED_EVERY == 0
        fillers = (torch.nan, torch.nan, -1, 0, 0)
        return Rows(
            *(t[source].masked_fill_(masked, f) for t, f in zip(self, fillers, strict=True))
        )


def self_check(
    index: int,
    experts: AnyExperts,
    transport: Transport,
    ranks: Ranks | None,
    replay: bool = False,
    invariant: bool = False,
    wording: Wording = NEUTRAL,
    overlap_from: int | None = None,
) -> None:
    """All ranks call this, and all raise LoadError if one is wrong. With `replay`, each family of a
    transport that dispatches also runs from a graph. With `invariant`, a token must have the same
    bits in every step."""
    device, size = experts.traits.device, 1 if ranks is None else ranks.size
    rows = _make_rows(experts, transport, ranks)  # the ranks meet here, after their compilers
    layer = RoutedLayer(index, transport, Timers(device, enabled=False), overlap_from=overlap_from)
    trial, bounds = Trial(layer, experts), _bounds(experts, transport, size)
    if overlap_from is not None and ranks is not None:
        if not all(ranks.share(experts.takes_homes(transport.shape.dtype))):
            raise LoadError(
                f"overlap needs the plugin's Hopper kernels, and layer {index} has others. "
                'Leave "overlap" out.'
            )
        bounds.append(min(overlap_from, transport.shape.capacity))

    # Every step runs whatever the last one gave, so that the ranks stay in step.
    faults = [trial.step(rows.repeated(bound)) for bound in bounds]
    if invariant:
        faults += trial.same_bits(rows, bounds)
    if replay and ranks is not None:
        for bound in _first_bounds(transport):
            faults += trial.replays(rows, bound, wording)
    fix = _FIX.format(turn_off=wording.turn_off)

    failed = f"the self-check of layer {index} over {transport.name} failed"

    def judge_weights() -> None:
        if not rows.result.isfinite().all():
            raise LoadError(
                f"{failed}: {experts.traits.expected_by} its experts turn ordinary tokens into NaN "
                f"or infinity. Check the weights, or use {wording.bfloat16}."
            )

    def judge() -> None:
        if fault := next(filter(None, faults), None):
            raise WrongResult(f"{failed}: {fault}. {fix}")

    if ranks is None:
        judge_weights()
        judge()
    else:
        ranks.together(judge_weights, fix)
        ranks.together(judge, fix, WrongResult)


@dataclass(frozen=True)
class Trial:
    """Its methods say what was wrong, or give None."""

    layer: RoutedLayer
    experts: AnyExperts

    def step(self, rows: Rows) -> str | None:
        faults = [self._judge_echo(self._echo(rows), rows), self._judge(self._run(rows), rows)]
        fault = faults[0] or faults[1]
        return fault and f"in a step of {len(rows.x)} token(s), {fault}"

    def replays(self, rows: Rows, bound: int, wording: Wording) -> Iterator[str | None]:
        """Each has other tokens and routes than the capture, and than the replay before."""
        inputs = rows.repeated(bound)
        got, replay = capture(partial(self._run, inputs))
        for first in (1, 2):
            for tensor, new in zip(inputs, rows.repeated(bound, first), strict=True):
                tensor.copy_(new)
            replay()
            fault, hint = self._judge(got, inputs), f"try {wording.no_graphs}"
            yield fault and f"in a graph replay of {bound} token(s), {fault} ({hint})"

    def same_bits(self, rows: Rows, bounds: list[int]) -> Iterator[str | None]:
        alone = [self._run(rows.repeated(1, first)) for first in range(len(rows.x))]
        rows = rows._replace(result=torch.cat(alone))
        for bound in bounds:
            many = rows.repeated(bound, first=1)
            fault = f"in a step of {bound} token(s), a result is not batch-invariant"
            yield None if torch.equal(self._run(many), many.result) else fault

    def _run(self, rows: Rows) -> Tensor:
        return self.layer(self.experts, rows.x, rows.weights, rows.ids, len(rows.x))

    def _echo(self, rows: Rows) -> Tensor:
        transport = self.layer.transport
        step = Step(self.layer.index, len(rows.x))
        got = transport.dispatch(rows.x, rows.weights, rows.ids, step)
        if got.scales is None:
            got.results.copy_(got.x)
        else:
            parts = (tensor.split(CHUNK_ROWS) for tensor in (got.results, got.x, got.scales))
            for results, codes, scales in zip(*parts, strict=True):
                results.copy_(reference.dequantize(codes, scales))
        got.results.masked_fill_(~_holds_any(self.experts, got.topk_ids), 0)
        return transport.combine(got)

    def _judge(self, got: Tensor, rows: Rows) -> str | None:
        return why_off(got, rows.result, self.experts.traits.tolerance)

    def _judge_echo(self, got: Tensor, rows: Rows) -> str | None:
        allowed = ECHO_TOLERANCE * rows.echo.abs() + torch.finfo(got.dtype).tiny
        for row, column in (~((got - rows.echo).abs() <= allowed)).nonzero()[:1].tolist():
            return (
                f"what the transport returned in row {row}, column {column}, is "
                f"{got[row, column]:.4g} and not {rows.echo[row, column]:.4g}"
            )
        return None


def why_off(got: Tensor, wanted: Tensor, tolerance: float) -> str | None:
    """The tolerance is of a row's L2 norm."""
    underflow = torch.finfo(got.dtype).tiny * got.shape[1] ** 0.5
    error, size = (got - wanted).norm(dim=1), wanted.norm(dim=1)
    for row in (~(error <= tolerance * size + underflow)).nonzero()[:1, 0].tolist():
        return f"the experts' result for row {row} is off by {error[row] / size[row]:.0%}"
    return None


def _holds_any(experts: AnyExperts, ids: Tensor) -> Tensor:
    """[rows, 1]: whether one of the row's experts is on this rank."""
    held = (ids >= 0) & (ids < experts.traits.num_global)
    if experts.expert_map is not None:
        held &= experts.expert_map[ids.clamp(0, experts.traits.num_global - 1)] >= 0
    return held.any(1, keepdim=True)


def _make_rows(experts: AnyExperts, transport: Transport, ranks: Ranks | None) -> Rows:
    """A few for this rank. They reach the first or last expert of every rank, and leave one slot
    masked. Their groups differ in size, so that FP8 scales cannot stand in for each other."""
    shape, device = transport.shape, experts.traits.device
    held = experts.held()
    placement = [held] if ranks is None else ranks.share(held)
    ends = [[theirs[0], theirs[-1]] for theirs in placement]
    size, random = len(ends), torch.Generator().manual_seed(0)
    count = 3 + ceil(size / shape.topk)
    with torch.device("cpu"):
        x = torch.randn((size * count, shape.hidden), generator=random, dtype=torch.float32)
        x /= 1 + torch.arange(shape.hidden) // abi.FP8_BLOCK % 3
        weights = 0.5 + torch.rand((len(x), shape.topk), generator=random, dtype=torch.float32)
        slots = torch.arange(weights.numel()).view_as(weights)
        ids = torch.tensor(ends)[slots % size, torch.randint(2, slots.shape, generator=random)]
    ids[count - 1 :: count, 0] = -1
    if not experts.traits.takes_any_ids:
        ids = _as_a_router_gives(placement, count, shape.topk)
    x, weights = x.to(device, shape.dtype), (weights / shape.topk).to(device)
    ids = ids.to(device, torch.int32)

    sent = reference.round_to(x, shape.encoding).to(shape.dtype) if shape.encoding else x
    result = experts.expected(sent, weights, ids).float()
    echo = sent.float() * _holds_any(experts, ids)
    if ranks is None:
        return Rows(x, weights, ids, result, echo)
    result, echo = ranks.sum(torch.stack([result, echo]).cpu()).to(device)
    return Rows(*(tensor.split(count)[ranks.rank] for tensor in (x, weights, ids, result, echo)))


def _as_a_router_gives(placement: list[list[int]], count: int, topk: int) -> Tensor:
    """`count` rows of ids for each rank, with none masked or repeated in a row, which an engine's
    kernel need not bear. The last of each stays on as few ranks as it can; the others spread."""
    spread = [e for turn in zip_longest(*placement) for e in turn if e is not None]
    rows = []
    for rank in range(len(placement)):
        starts = range(rank * count * topk, ((rank + 1) * count - 1) * topk, topk)
        rows += [[spread[(start + slot) % len(spread)] for slot in range(topk)] for start in starts]
        rows += [[e for held in placement[rank + 1 :] + placement for e in held][:topk]]
    return torch.tensor(rows, device="cpu")


def _first_bounds(transport: Transport) -> list[int]:
    return [1] + [plan.capacity + 1 for plan in transport.plans[:-1]]


def _bounds(experts: AnyExperts, transport: Transport, size: int) -> list[int]:
    """One for each family, each bucket of launch settings and each expert kernel. For an engine's,
    one of them needs a second chunk."""
    shape = transport.shape
    bounds = {*_first_bounds(transport), min(shape.capacity, 3 + size)}
    for plan in transport.plans:
        bounds |= {b.max_tokens + 1 for b in plan.resolved.settings.buckets if b.max_tokens}
    if chunk_rows := experts.traits.chunk_rows:
        bounds.add(chunk_rows // size + 1)
    if experts.traits.device.type == "cuda":
        rows = token_counts_for_every_kernel(shape.topk, shape.num_experts, shape.capacity * size)
        bounds |= {ceil(count / size) for count in rows}
    return sorted(bound for bound in bounds if bound <= shape.capacity)

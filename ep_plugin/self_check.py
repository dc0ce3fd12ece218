"""At load, sends a few tokens through the real transport and kernels, and checks what returns.

The expected values take another way: every rank knows all the tokens, applies its own experts in
plain torch, and the hosts add those up.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ep_plugin import reference
from ep_plugin.errors import LoadError
from ep_plugin.experts import Experts
from ep_plugin.experts.swiglu import token_counts_for_every_kernel
from ep_plugin.layer import RoutedLayer
from ep_plugin.ops.timers import Timers
from ep_plugin.transports import Shape, Transport
from ep_plugin.transports.ranks import Ranks

# Of a row's L2 norm. Q8_1 or FP8 activations cost about 0.02, a lost rank or a wrong scale more.
TOLERANCE = 0.08

_MEND = (
    "The plugin would return wrong tokens here. `ep-plugin check` tests the transport alone: if it "
    'fails, set another "transport"; if not, leave the ep_plugin flag out. Please report either.'
)


class Tokens(NamedTuple):
    x: Tensor
    weights: Tensor
    ids: Tensor


class Outcome(NamedTuple):
    how: str
    got: Tensor
    wanted: Tensor


def self_check(
    index: int, experts: Experts, transport: Transport, ranks: Ranks | None, replay: bool = False
) -> None:
    """All ranks call this, and all raise LoadError if one is wrong. With `replay`, each family also
    runs from a graph."""
    shape, device = transport.shape, experts.gate.data.device
    rank, size = (0, 1) if ranks is None else (ranks.rank, ranks.size)
    # The ranks meet here, so no wait in a kernel is for a compiler.
    everyone = _make_tokens(shape, experts, ranks)
    count = len(everyone.x) // size
    own = slice(rank * count, (rank + 1) * count)
    wanted = _expected(shape, experts, everyone, ranks)[own]
    tokens = Tokens(*(tensor[own] for tensor in everyone))
    layer = partial(RoutedLayer(index, transport, Timers(device, enabled=False)), experts)

    outcomes = []
    for bound in _bounds(transport, size, device):
        live = min(bound, count)
        got = layer(*_padded(tokens, bound), bound)[-live:]
        outcomes.append(Outcome(f"a step of {bound} token(s)", got.float().cpu(), wanted[:live]))
    if replay and ranks is not None:
        for bound in _first_bounds(transport):
            outcomes += _replays(layer, tokens, wanted, bound)

    judge = partial(_judge, outcomes, shape, f"layer {index} over {transport.name}")
    if ranks is None:
        judge()
    else:
        ranks.together(judge, _MEND)


def _make_tokens(shape: Shape, experts: Experts, ranks: Ranks | None) -> Tokens:
    """Those of all ranks, the same on each. A rank's reach the first or last expert of every rank,
    and leave one slot masked."""
    places = range(shape.num_experts) if experts.expert_map is None else experts.expert_map.tolist()
    held = [expert for expert, place in enumerate(places) if place >= 0]
    ends = [[held[0], held[-1]]] if ranks is None else ranks.share([held[0], held[-1]])
    size, random = len(ends), torch.Generator().manual_seed(0)
    count = 3 + -(-size // shape.topk)
    with torch.device("cpu"):
        x = torch.randn((size * count, shape.hidden), generator=random, dtype=torch.float32)
        weights = 0.5 + torch.rand((len(x), shape.topk), generator=random, dtype=torch.float32)
        slots = torch.arange(weights.numel()).view_as(weights)
        ids = torch.tensor(ends)[slots % size, torch.randint(2, slots.shape, generator=random)]
    ids[count - 1 :: count, 0] = -1
    device = experts.gate.data.device
    return Tokens(
        x.to(device, shape.dtype), (weights / shape.topk).to(device), ids.to(device, torch.int32)
    )


def _expected(shape: Shape, experts: Experts, tokens: Tokens, ranks: Ranks | None) -> Tensor:
    x = reference.round_to_fp8(tokens.x, shape.fp8).to(shape.dtype) if shape.fp8 else tokens.x
    part = experts.in_plain_torch(x, tokens.weights, tokens.ids).float().cpu()
    return part if ranks is None else ranks.sum(part)


def _first_bounds(transport: Transport) -> list[int]:
    return [1] + [plan.capacity + 1 for plan in transport.plans[:-1]]


def _bounds(transport: Transport, size: int, device: torch.device) -> list[int]:
    """One for each family, each bucket of launch settings and each expert kernel."""
    shape = transport.shape
    bounds = {*_first_bounds(transport), min(shape.capacity, 3 + size)}
    for plan in transport.plans:
        bounds |= {b.max_tokens + 1 for b in plan.resolved.settings.buckets if b.max_tokens}
    if device.type == "cuda":
        rows = token_counts_for_every_kernel(shape.topk, shape.num_experts, shape.capacity * size)
        bounds |= {-(-count // size) for count in rows}
    return sorted(bound for bound in bounds if bound <= shape.capacity)


def _padded(tokens: Tokens, bound: int) -> Tokens:
    """The first tokens, as the last of `bound` rows. The others are masked, and NaN."""
    live = min(bound, len(tokens.x))
    parts = []
    for tensor, filler in zip(tokens, (torch.nan, torch.nan, -1), strict=True):
        parts.append(tensor.new_full((bound, tensor.shape[1]), filler))
        parts[-1][-live:] = tensor[:live]
    return Tokens(*parts)


def capture(function: Callable[[], Tensor]) -> tuple[Tensor, Callable[[], None]]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        result = function()
    return result, graph.replay


def _replays(
    layer: Callable[..., Tensor], tokens: Tokens, wanted: Tensor, bound: int
) -> Iterator[Outcome]:
    """Each replay has other tokens and routes than the capture, and than the replay before."""
    inputs, live = _padded(tokens, bound), min(bound, len(tokens.x))
    got, replay = capture(lambda: layer(*inputs, bound))
    for shift in (-1, -2):
        shifted = _padded(Tokens(*(tensor.roll(shift, 0) for tensor in tokens)), bound)
        for tensor, new in zip(inputs, shifted, strict=True):
            tensor.copy_(new)
        replay()
        how = f"a graph replay of {bound} token(s) (--enforce-eager avoids graphs)"
        yield Outcome(
            how, got[-live:].to("cpu", torch.float32, copy=True), wanted.roll(shift, 0)[:live]
        )


def _judge(outcomes: list[Outcome], shape: Shape, subject: str) -> None:
    underflow = torch.finfo(shape.dtype).tiny * shape.hidden**0.5
    for how, got, wanted in outcomes:
        if not wanted.isfinite().all():
            raise LoadError(
                f"the self-check of {subject} failed: in plain torch its experts turn ordinary "
                "tokens into NaN or infinity. Check the weights, or use --dtype bfloat16."
            )
        error, size = (got.double() - wanted).norm(dim=1), wanted.double().norm(dim=1)
        wrong = ~(error <= TOLERANCE * size + underflow)
        if wrong.any():
            raise LoadError(
                f"the self-check of {subject} failed: in {how}, a token is off by "
                f"{float((error / size)[wrong][0]):.0%} of its size. {_MEND}"
            )

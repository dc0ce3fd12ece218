"""Checks the kernels around the experts' matmuls, each against the CPU."""

import time
from dataclasses import replace
from functools import partial

import torch
from torch import Generator, Tensor

from ep_plugin import reference
from ep_plugin.abi import FEW_TOKENS, SCORINGS
from ep_plugin.errors import RunError
from ep_plugin.experts.router import Router
from ep_plugin.metrics.on_host import Traffic
from ep_plugin.ops import screen, stamps, wire
from ep_plugin.ops.device import describe
from ep_plugin.ops.library import FLOAT_TYPES, capture, synchronize
from ep_plugin.ops.pairs import empty_groups, group_pairs, sum_pairs
from ep_plugin.ops.timers import Timers
from ep_plugin.tools.report.work import Answer, Cases, Context
from ep_plugin.tools.workloads.models import PRESETS

HIDDEN, TOPK = 7168, 8
TOKENS = (1, FEW_TOKENS, 300)
_PLACES = torch.arange(-32, 32, dtype=torch.int32).clamp(min=-1)  # the second half is here
_ROUNDING = 2**-7  # of BF16, and some FP32


def device_of(context: Context) -> torch.device:
    if context.gpu is None:
        return torch.device("cpu")
    torch.cuda.set_device(context.gpu)
    return torch.device("cuda", context.gpu)


def router(context: Context) -> Cases:
    device, random = device_of(context), _random()
    cases: Cases = {}
    for name, scoring in zip(("v2-lite", "r1", "v4-pro"), SCORINGS, strict=True):
        model, is_biased = PRESETS[name], scoring != "softmax"
        gate = torch.randn(model.num_experts, model.hidden, generator=random) / model.hidden**0.5
        bias = torch.randn(model.num_experts, generator=random) / 4 if is_biased else None
        rule = (model.topk, scoring, bias, model.groups, model.topk_groups, is_biased, 2.5)
        cases[name] = partial(_router, Router(gate.bfloat16(), *rule), device)
    return cases


def _router(on_cpu: Router, device: torch.device) -> Answer:
    random, bias = _random(), None if on_cpu.bias is None else on_cpu.bias.to(device)
    ours = replace(on_cpu, gate=on_cpu.gate.to(device), bias=bias)
    for tokens in TOKENS:
        if tokens <= FEW_TOKENS:
            x = torch.randn(tokens, on_cpu.gate.shape[1], generator=random).bfloat16()
            exact = x.double() @ on_cpu.gate.double().T
            _compare(
                f"the logits of {tokens} token(s)", ours.logits(x.to(device)), exact, _ROUNDING
            )
        logits = 2 * torch.randn(tokens, len(on_cpu.gate), generator=random)
        got, wanted = (
            torch.zeros_like(logits).scatter_add_(1, ids.cpu().long(), weights.cpu())
            for weights, ids in (ours.choose(logits.to(device)), on_cpu.expected(logits))
        )
        _compare(f"the experts' weights for {tokens} token(s)", got, wanted, 1e-4)
    return Answer()


def pairs(context: Context) -> Cases:
    device = device_of(context)
    return {"sort": partial(_sort, device), "sum": partial(_sum, device)}


def _sort(device: torch.device) -> Answer:
    places, num_local = _PLACES.to(device), int(_PLACES.max()) + 1
    for tokens, tile_rows in ((1, 16), (33, 16), (300, 64), (4096, 128)):
        ids, wanted = _routing(tokens)
        ids = ids.to(device)
        experts, groups = torch.empty_like(ids), empty_groups(ids, num_local, tile_rows)
        group_pairs(ids, places, num_local, tile_rows, experts, groups, None, ())
        _compare(f"the experts of {ids.numel()} pairs", experts, wanted)
        order, (num_live, num_tiles), tiles = (tensor.tolist() for tensor in groups)
        tiles = tiles[:num_tiles]
        tiled = [(pair, e) for e, first, rows, _ in tiles for pair in order[first : first + rows]]
        live = [(pair, e) for pair, e in enumerate(wanted.flatten().tolist()) if e >= 0]
        fit = all(0 < rows <= tile_rows for _, _, rows, _ in tiles)
        if not (fit and sorted(tiled) == live and num_live == len(live)):
            raise RunError(f"the tiles of {ids.numel()} pairs do not hold each live one once")
    return Answer()


def _sum(device: torch.device) -> Answer:
    for tokens, dtype in zip(TOKENS, reversed(FLOAT_TYPES), strict=True):
        _, experts = _routing(tokens)
        rows = torch.randn(tokens, TOPK, HIDDEN, generator=_random()).to(dtype)
        rows[experts < 0] = torch.nan
        out = torch.full((tokens, HIDDEN), torch.nan, dtype=dtype, device=device)
        sum_pairs(rows.flatten(0, 1).to(device), experts.to(device), out)
        _compare(
            f"the sums of {tokens} token(s)", out, rows.nansum(1, dtype=torch.double), _ROUNDING
        )
    return Answer()


def wires(context: Context) -> Cases:
    device = device_of(context)
    encodings = {"fp8": describe(device).fp8, "fp4": reference.FP4}
    return {name: partial(_wire, encoding, device) for name, encoding in encodings.items()}


def _wire(encoding: torch.dtype, device: torch.device) -> Answer:
    sizes = torch.logspace(-3, 3, 65)[:, None]
    ids = torch.zeros((len(sizes), 1), dtype=torch.int32, device=device)
    for dtype in FLOAT_TYPES:
        x = (torch.randn(len(sizes), HIDDEN, generator=_random()) * sizes).to(dtype)
        right_codes, right_scales = reference.quantize(x, encoding)
        codes, scales, out = (
            torch.empty_like(like, device=device) for like in (right_codes, right_scales, x)
        )
        wire.quantize_wire(x.to(device), codes, scales)
        _compare(f"the scales of {dtype}", scales, right_scales)
        _compare(f"the codes of {dtype}", codes.view(torch.uint8), right_codes.view(torch.uint8))
        wire.dequantize_wire(codes, scales, ids, out, None, ())
        values = reference.dequantize(right_codes, right_scales).to(dtype)
        _compare(f"the values in {dtype}", out, values)
    return Answer()


def timers(context: Context) -> Cases:
    device = device_of(context)
    return {"clock": partial(_clock, device), "counters": partial(_counters, device)}


def _clock(device: torch.device) -> Answer:
    """Each stamp lies between two readings of the host's clock, however busy the GPU is."""
    hz, words = stamps.clock_hz(device), torch.zeros((3, 1), dtype=torch.int64, device=device)
    readings = []
    for word in words:  # the first loads the kernel
        before = time.perf_counter()
        stamps.stamp(word, ())
        synchronize(device)
        readings.append((before, time.perf_counter()))
        time.sleep(0.3)
    (_, first, second), seconds = readings, int(words[2] - words[1]) / hz
    least, most = second[0] - first[1], second[1] - first[0]
    if not 0.95 * least <= seconds <= 1.05 * most:
        raise RunError(
            f"at {hz / 1e6:.0f} MHz it measured {seconds:.3f} s, and the host {least:.3f} to "
            f"{most:.3f}"
        )
    return Answer(f"{hz / 1e6:.0f} MHz")


def _counters(device: torch.device) -> Answer:
    counted, (ids, experts) = Timers(device), _routing(300)
    span, out = counted.span("experts", len(ids), 0, alone=True), torch.zeros(len(ids), 64)
    out[5, :3] = torch.nan
    ids_there, places, out = (tensor.to(device) for tensor in (ids, _PLACES, out))

    def layer() -> None:
        assert span.counters is not None
        stamps.stamp(span.counters, span.place)
        routing = (ids_there, places, int(_PLACES.max()) + 1)
        stamps.count_layer(span.counters, span.place, *routing, True, out, Traffic())

    layer()
    (capture(layer)[1] if device.type == "cuda" else layer)()
    synchronize(device)
    read = counted.read()
    got = [read.layer_calls[0], read.expert_tokens[0], int(read.invalid_ids), int(read.nonfinite)]
    once = [1, *(int(mask.sum()) for mask in (experts >= 0, ids >= len(_PLACES), out.isnan()))]
    what = "the counts of calls, pairs, invalid ids and NaNs"
    _compare(what, torch.tensor(got), 2 * torch.tensor(once))
    return Answer()


def screens(context: Context) -> Cases:
    return {"around the engine's experts": partial(_screen, device_of(context))}


def _screen(device: torch.device) -> Answer:
    (ids, _), fillers = _routing(TOKENS[-1]), torch.arange(TOPK, dtype=torch.int32)
    x = torch.randn(len(ids), HIDDEN, generator=_random()).bfloat16()
    given = x, torch.rand(ids.shape, generator=_random()), ids, _PLACES, fillers
    x, weights, ids, names, fillers = (tensor.to(device) for tensor in given)
    made = [torch.empty_like(tensor) for tensor in (x, weights, ids)]
    screen.launch(ids, names, x, made[0], (weights, fillers, *made[1:]))
    names_of_parts = ("the rows", "the weights", "the ids")
    for what, got, wanted in zip(names_of_parts, made, screen.screen_input(*given), strict=True):
        _compare(what, got, wanted)
    return Answer()


def _random() -> Generator:
    return Generator().manual_seed(0)


def _routing(tokens: int) -> tuple[Tensor, Tensor]:
    """Ids, of which some are masked or out of range, and the local expert of each or -1."""
    count = len(_PLACES)
    ids = torch.randint(-1, count + 1, (tokens, TOPK), generator=_random(), dtype=torch.int32)
    ids[3::7] = -1
    return ids, _PLACES[ids % count].masked_fill((ids < 0) | (ids == count), -1)


def _compare(what: str, got: Tensor, wanted: Tensor, tolerance: float = 0) -> None:
    """The tolerance is relative to each value, or to a hundredth if that is more."""
    got, wanted = got.cpu().double(), wanted.double()
    wrong = (~((got - wanted).abs() <= tolerance * wanted.abs().clamp(min=0.01))).nonzero()
    if len(wrong):
        first = tuple(wrong[0].tolist())
        raise RunError(
            f"{what} are wrong in {len(wrong)} of {got.numel()} places. At {list(first)} it is "
            f"{got[first]:.5g}, expected {wanted[first]:.5g}"
        )

"""Checks a weight format's experts: every back end and tile that this GPU can choose for it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import NamedTuple

import torch

from ep_plugin import reference
from ep_plugin.errors import InputError, RunError
from ep_plugin.experts.backends import Batch, tiled, token_counts_for_every_kernel
from ep_plugin.experts.matrix import ExpertMatrix
from ep_plugin.experts.routes import why_not_grouped
from ep_plugin.experts.swiglu import DENSE_TOLERANCE, Experts
from ep_plugin.formats import is_gguf
from ep_plugin.formats.mxfp4 import Mxfp4
from ep_plugin.ops.device import describe
from ep_plugin.ops.library import capture
from ep_plugin.ops.timers import UNTIMED
from ep_plugin.tools.bench.experts.batches import draw
from ep_plugin.tools.bench.experts.weights import Share
from ep_plugin.tools.report.kernels import device_of
from ep_plugin.tools.report.work import Answer, Cases, Context
from ep_plugin.tools.workloads.formats import FORMATS
from ep_plugin.tools.workloads.models import Model
from ep_plugin.tools.workloads.workload import Workload

# Small, yet with several tiles in each direction. Half of the experts are another rank's.
HIDDEN, EXPERTS, TOPK, RANKS, MAX_TOKENS = 1024, 32, 2, 2, 8192
INNERS = (256, 768)  # a TP slice's short rows have a kernel of their own
SWIGLU_LIMIT = 1.0  # low enough to bite


class Call(NamedTuple):
    experts: Experts
    batch: Batch
    dtype: torch.dtype


def cases(
    context: Context,
    words: str,
    dtype_name: str = "bfloat16",
    shared: bool = False,
    inners: Sequence[int] = INNERS,
) -> Cases:
    """`words` has the format, or that of gate and up + that of down."""
    device, dtype = device_of(context), getattr(torch, dtype_name)
    layers = []
    for inner in inners:
        experts = _make(words, dtype, device, _model(inner), RANKS)
        if shared:
            one = Model("shared", HIDDEN, 1, 1, inner)
            experts = replace(experts, shared=_make(words, dtype, device, one, 1))
        layers.append(replace(experts, grouped_mmid="off"))
        if is_gguf(experts.format) and not why_not_grouped(describe(device)):
            layers.append(replace(experts, grouped_mmid="on"))

    counts = token_counts_for_every_kernel(TOPK, EXPERTS, MAX_TOKENS)
    # The largest call between each two limits of its back end, and a single token.
    calls: defaultdict[str, dict[object, Call]] = defaultdict(dict)
    for tokens, in_fp8, experts in product(counts, (False, True), layers):
        batch = Batch(tokens, TOPK, EXPERTS, in_fp8)
        backend, _ = experts.choose(batch, dtype)
        tiles = f" {tiled.tiles_for(experts, batch, dtype)}" if backend is tiled.TILED else ""
        passed = sum(tokens > limit for limit in (1, *backend.token_limits(TOPK, EXPERTS)))
        calls[backend.name + tiles][passed, in_fp8, experts.gate.rows] = Call(experts, batch, dtype)
    return {name: partial(_check, [*own.values()]) for name, own in calls.items()}


def _model(inner: int) -> Model:
    return Model("small", HIDDEN, EXPERTS, TOPK, inner)


def _make(
    words: str, dtype: torch.dtype, device: torch.device, model: Model, ranks: int
) -> Experts:
    made = []
    for word in words.split("+"):
        if problem := FORMATS[word].why_not(describe(device)):
            raise InputError(problem)
        made.append(Share(model, word, ranks).one(model.num_experts, device).experts)
    first, last = made[0], made[-1]
    experts = replace(first, down=last.down)
    if isinstance(experts.gate.weight_format, Mxfp4):  # as in the models that have it
        experts = replace(experts, swiglu_limit=SWIGLU_LIMIT)
    if not any(matrix.weight_format.quantized for matrix in experts.matrices):
        gate, up, down = (ExpertMatrix(matrix.data.to(dtype)) for matrix in experts.matrices)
        experts = replace(experts, gate=gate, up=up, down=down)
    return experts


def _check(calls: list[Call]) -> Answer:
    worst = max(_error(call, replay=call is calls[-1]) for call in calls)
    counts = [call.batch.tokens for call in calls]
    return Answer(f"error {worst:.4f} from {min(counts)} to {max(counts)} tokens")


def _error(call: Call, replay: bool) -> float:
    """Of the worst row, against plain torch. A second run must give the same bits."""
    experts, (tokens, *_, in_fp8), dtype = call
    device = experts.traits.device
    workload = Workload(_model(experts.gate.rows))
    x, weights, ids, scales = draw(workload, 1, tokens, 0, device, fp8_wire=in_fp8)
    if scales is None:  # these crowd this rank's experts, and may repeat one
        x = plain = x.to(dtype)
        ids %= experts.gate.num_experts
    else:
        plain = reference.dequantize(x, scales).to(dtype)
    ids[0, 0], ids[3::7, 1], ids[5::11] = 0, -1, -1
    got, again = (torch.full_like(plain, torch.nan) for _ in range(2))
    experts.run(x, weights, ids, got, UNTIMED, scales)

    formats = [matrix.weight_format for matrix in experts.matrices]
    rounds = any(format.activations or format.allows_fp8 for format in formats)
    tolerance = experts.traits.tolerance if rounds else DENSE_TOLERANCE
    wanted = experts.expected(plain, weights, ids).float()
    errors = (got - wanted).norm(dim=1) / wanted.norm(dim=1).clamp(min=1e-30)
    setting = f"at intermediate size {experts.gate.rows}{' from the FP8 wire' * in_fp8}"
    if len(wrong := (~(errors <= tolerance)).nonzero()[:, 0]):
        raise RunError(
            f"{setting}, {len(wrong)} of {tokens} rows are wrong. Row {wrong[0]} is off by "
            f"{errors[wrong[0]]:.3g}, where {tolerance:g} is allowed"
        )
    repeat = partial(experts.run, x, weights, ids, again, UNTIMED, scales)
    (capture(repeat)[1] if replay and device.type == "cuda" else repeat)()
    if not torch.equal(got, again):
        raise RunError(f"{setting}, a second run of {tokens} token(s) gave other bits")
    return float(errors.max())

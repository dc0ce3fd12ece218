"""Checks a weight format's experts: every back end and tile that this GPU can choose for it."""

from collections import defaultdict
from dataclasses import replace
from functools import partial

import torch

from ep_plugin.errors import InputError, RunError
from ep_plugin.experts.backends import Batch, tiled, token_counts_for_every_kernel
from ep_plugin.experts.matrix import ExpertMatrix
from ep_plugin.experts.routes import why_not_grouped
from ep_plugin.experts.swiglu import DENSE_TOLERANCE, Experts
from ep_plugin.formats import is_gguf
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

# Small, yet with several tiles in each direction. Half of the pairs are another rank's.
MODEL, RANKS, MAX_TOKENS = Model("small", 1024, 32, 2, 512), 2, 8192
SWIGLU_LIMIT = 1.0  # low enough to bite


def cases(
    context: Context, words: str, dtype_name: str = "bfloat16", shared: bool = False
) -> Cases:
    """`words` has the format, or that of gate and up + that of down."""
    device, dtype = device_of(context), getattr(torch, dtype_name)
    experts = _make(words, dtype, device, MODEL, RANKS)
    if shared:
        one = Model("shared", MODEL.hidden, 1, 1, MODEL.intermediate)
        experts = replace(experts, shared=_make(words, dtype, device, one, 1))
    settings = [replace(experts, grouped_mmid="off")]
    if is_gguf(experts.format) and not why_not_grouped(describe(device)):
        settings.append(replace(experts, grouped_mmid="on"))

    calls: defaultdict[str, dict[int, Experts]] = defaultdict(dict)
    for each in settings:
        for tokens in token_counts_for_every_kernel(MODEL.topk, MODEL.num_experts, MAX_TOKENS):
            calls[_kernels(each, tokens, dtype)][tokens] = each
    return {name: partial(_check, own, dtype) for name, own in calls.items()}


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
    if "mxfp4" in words:  # as in the models that have it
        experts = replace(experts, swiglu_limit=SWIGLU_LIMIT)
    if words == "bf16":
        gate, up, down = (ExpertMatrix(matrix.data.to(dtype)) for matrix in experts.matrices)
        experts = replace(experts, gate=gate, up=up, down=down)
    return experts


def _kernels(experts: Experts, tokens: int, dtype: torch.dtype) -> str:
    batch = Batch(tokens, MODEL.topk, MODEL.num_experts)
    backend, _ = experts.choose(batch, dtype)
    if backend is tiled.TILED:
        return f"{backend.name} {tiled.tiles_for(experts, batch, dtype)}"
    return backend.name


def _check(calls: dict[int, Experts], dtype: torch.dtype) -> Answer:
    worst = max(_error(experts, tokens, dtype) for tokens, experts in calls.items())
    return Answer(f"error {worst:.4f} from {min(calls)} to {max(calls)} tokens")


def _error(experts: Experts, tokens: int, dtype: torch.dtype) -> float:
    """Of the worst row, against plain torch. A graph must then give the same bits."""
    device = experts.traits.device
    x, weights, ids, _ = draw(Workload(MODEL), 1, tokens, 0, device)
    x, ids[0, 0], ids[3::7, 1], ids[5::11] = x.to(dtype), 0, -1, -1
    got, again = (torch.full_like(x, torch.nan) for _ in range(2))
    experts.run(x, weights, ids, got, UNTIMED, None)

    formats = [matrix.weight_format for matrix in experts.matrices]
    rounds = any(format.activations or format.allows_fp8 for format in formats)
    tolerance = experts.traits.tolerance if rounds else DENSE_TOLERANCE
    wanted = experts.expected(x, weights, ids).float()
    errors = (got - wanted).norm(dim=1) / wanted.norm(dim=1).clamp(min=1e-30)
    if len(wrong := (~(errors <= tolerance)).nonzero()[:, 0]):
        raise RunError(
            f"{len(wrong)} of {tokens} rows are wrong. Row {wrong[0]} is off by "
            f"{errors[wrong[0]]:.3g}, where {tolerance:g} is allowed"
        )
    repeat = partial(experts.run, x, weights, ids, again, UNTIMED, None)
    (capture(repeat)[1] if device.type == "cuda" else repeat)()
    if not torch.equal(got, again):
        raise RunError(f"with {tokens} token(s), a replay gave other bits than the first call")
    return float(errors.max())

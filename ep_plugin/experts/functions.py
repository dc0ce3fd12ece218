"""The public functions: they check their arguments, and bring them to the form the kernels take."""

import torch
from torch import Tensor

from ep_plugin.experts import backends, routes
from ep_plugin.experts.backends import Batch, Problem
from ep_plugin.experts.matrix import ExpertMatrix
from ep_plugin.experts.swiglu import Experts
from ep_plugin.formats.base import show
from ep_plugin.ops.library import FLOAT_TYPES
from ep_plugin.ops.no_gradient import without_gradient
from ep_plugin.ops.timers import UNTIMED

_INDEX_TYPES = (torch.int32, torch.int64)


def mul_mat_id(matrix: ExpertMatrix, x: Tensor, ids: Tensor) -> Tensor:
    """Multiplies by the expert that each id names: FP32 [T, k, rows].

    x is [T, cols], or [T, k, cols] with a vector for each slot; ids is [T, k]. An id that is
    negative or out of range gives a row of zeros.
    """
    _check_matrix("matrix", matrix)
    device = matrix.data.device
    _check("ids", ids, _INDEX_TYPES, device, "T", "k")
    leading = ids.shape if isinstance(x, Tensor) and x.ndim == 3 else ids.shape[:1]
    _check("x", x, FLOAT_TYPES, device, *leading, matrix.cols)
    setting = routes.resolve_setting("auto")
    out = x.new_zeros((*ids.shape, matrix.rows), dtype=torch.float32)
    if ids.numel():
        batch = Batch(len(ids), ids.shape[1], matrix.num_experts)
        dtype = str(x.dtype).removeprefix("torch.")
        weights = (matrix.device_info, (matrix.format,), matrix.cols, matrix.rows)
        backend, route = backends.choose(Problem(*weights, dtype, setting, one_matrix=True), batch)
        routes.record(route)
        backend.mul_mat_id(matrix, x.detach().contiguous(), to_int32(ids), batch, out)
    return without_gradient(out, x, *matrix.sources)


def fused_moe(
    x: Tensor,
    gate: ExpertMatrix,
    up: ExpertMatrix,
    down: ExpertMatrix,
    topk_weights: Tensor,
    topk_ids: Tensor,
    *,
    expert_map: Tensor | None = None,
    swiglu_limit: float | None = None,
) -> Tensor:
    """The weighted sum over slots of down(silu(gate(x)) * up(x)): [T, hidden], in x's type.

    x is [T, hidden]; topk_weights and topk_ids are [T, k]. `expert_map` gives, for each id, the
    expert's place in the matrices or -1. An id that is negative, out of range or mapped to -1 adds
    exactly zero, and a repeated id counts each time. `swiglu_limit` clamps gate from above and up
    on both sides.
    """
    for name, matrix in (("gate", gate), ("up", up), ("down", down)):
        _check_matrix(name, matrix)
    device = gate.data.device
    _check("x", x, FLOAT_TYPES, device, "T", gate.cols)
    _check("topk_ids", topk_ids, _INDEX_TYPES, device, len(x), "k")
    _check("topk_weights", topk_weights, (*FLOAT_TYPES, torch.float64), device, *topk_ids.shape)
    if expert_map is not None:
        _check("expert_map", expert_map, _INDEX_TYPES, device, "experts")
        expert_map = to_int32(expert_map)
    experts = Experts(gate, up, down, expert_map, swiglu_limit, routes.resolve_setting("auto"))
    out = torch.empty(x.shape, dtype=x.dtype, device=device)
    weights = topk_weights.detach().float().contiguous()
    experts.run(x.detach().contiguous(), weights, to_int32(topk_ids), out, UNTIMED, None)
    return without_gradient(out, x, topk_weights, *gate.sources, *up.sources, *down.sources)


def _check_matrix(name: str, value: object) -> None:
    if not isinstance(value, ExpertMatrix):
        raise ValueError(f"{name} is {show(value)}; wrap the weights in ExpertMatrix(...)")


def _check(
    name: str,
    value: object,
    dtypes: tuple[torch.dtype, ...],
    device: torch.device,
    *shape: int | str,
) -> None:
    """A name in `shape` stands for any size."""
    if not (
        isinstance(value, Tensor)
        and value.dtype in dtypes
        and value.device == device
        and value.ndim == len(shape)
        and all(isinstance(s, str) or s == size for s, size in zip(shape, value.shape, strict=True))
    ):
        types = " or ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
        sizes = ", ".join(map(str, shape))
        raise ValueError(f"{name} must be {types} [{sizes}] on {device}, not {show(value)}")


def to_int32(ids: Tensor) -> Tensor:
    """Clamped first, so that an id far out of range cannot wrap into it."""
    if ids.dtype != torch.int32:
        ids = ids.clamp(-1, 2**31 - 1).int()
    return ids.contiguous()

"""Makes backward fail at a result that was computed outside autograd.

Left detached, such a result would drop out of a sum, and the gradient of the rest would be wrong.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

_MESSAGE = (
    "ep_plugin's fused_moe and mul_mat_id have no gradient. To treat their result as a constant, "
    "detach it, or detach their inputs."
)


def without_gradient(result: Tensor, *inputs: Tensor) -> Tensor:
    """`result`, tied to those of its `inputs` that require a gradient."""
    if any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in inputs):
        raise ValueError(_MESSAGE)
    tracked = [tensor for tensor in inputs if tensor.requires_grad]
    if tracked and torch.is_grad_enabled():
        result = _tie(result, tracked)
    return result


@torch.library.custom_op("ep_plugin::tie_to_inputs", mutates_args=())
def _tie(result: Tensor, inputs: list[Tensor]) -> Tensor:
    return result.clone()


# torch.compile traces backward along with forward, so the error waits in an op until that runs.
@torch.library.custom_op("ep_plugin::no_gradient", mutates_args=())
def _refuse(gradient: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    raise RuntimeError(_MESSAGE)


def _remember(ctx: Any, inputs: tuple[Tensor, list[Tensor]], output: Tensor) -> None:
    ctx.kinds = [(list(tensor.shape), tensor.dtype) for tensor in inputs[1]]


def _backward(ctx: Any, gradient: Tensor) -> tuple[None, list[Tensor]]:
    return None, [_refuse(gradient, shape, dtype) for shape, dtype in ctx.kinds]


_tie.register_fake(lambda result, inputs: torch.empty_like(result))
_refuse.register_fake(lambda gradient, shape, dtype: gradient.new_empty(shape, dtype=dtype))
_tie.register_autograd(_backward, setup_context=_remember)

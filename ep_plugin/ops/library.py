"""Registers functions as torch ops, and checks the tensors whose addresses they pass on."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.jit._trace import is_tracing
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from ep_plugin.abi import DTYPES
from ep_plugin.ops import extension

P = ParamSpec("P")
T = TypeVar("T")

FLOAT_TYPES: tuple[torch.dtype, ...] = tuple(getattr(torch, name) for name in DTYPES)

_library = torch.library.Library("ep_plugin", "FRAGMENT")


def kernel_op(*mutates: str) -> Callable[[Callable[P, None]], Callable[P, None]]:
    """Registers a launcher as the op of the same name. Its first argument is a tensor, whose device
    is made current and must be that of all the others.

    The dispatcher costs the host more than a launch, so only a call that is traced goes through it.
    """

    def register(launcher: Callable[P, None]) -> Callable[P, None]:
        name = launcher.__name__

        def run(*args: Any, **kwargs: Any) -> None:
            device = args[0].device
            if device.type != extension.load().DEVICE_TYPE:
                raise ValueError(f"{name} runs on a GPU, and was given a {device.type} tensor")
            for arg in (*args, *kwargs.values()):
                for item in arg if type(arg) is list else (arg,):
                    if isinstance(item, Tensor) and item.device != device:
                        raise ValueError(
                            f"{name} was given tensors on {device} and on {item.device}"
                        )
            with on_device(device):
                launcher(*args, **kwargs)

        _library.define(name + torch.library.infer_schema(launcher, mutates_args=mutates))
        _library.impl(name, run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"ep_plugin::{name}", lambda *_, **__: None, lib=_library)
        op = getattr(torch.ops.ep_plugin, name).default

        @wraps(launcher)
        def call(*args: P.args, **kwargs: P.kwargs) -> None:
            (op if _is_traced() else run)(*args, **kwargs)

        return call

    return register


def _is_traced() -> bool:
    return torch.compiler.is_compiling() or is_in_torch_dispatch_mode() or is_tracing()


def on_device(device: torch.device) -> AbstractContextManager[Any]:
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def capture(function: Callable[[], T]) -> tuple[T, Callable[[], None]]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        result = function()
    return result, graph.replay


def stream_of(tensor: Tensor) -> int:
    return int(torch.cuda.current_stream(tensor.device).cuda_stream) if tensor.is_cuda else 0


def address(name: str, tensor: Tensor, dtype: torch.dtype, *shape: int) -> int:
    """The address of a tensor that has exactly this type and shape, and is contiguous."""
    if tensor.dtype != dtype or tensor.shape != shape or not tensor.is_contiguous():
        raise ValueError(
            f"{name} must be contiguous {dtype} {list(shape)}, "
            f"not {tensor.dtype} {list(tensor.shape)} with strides {list(tensor.stride())}"
        )
    return tensor.data_ptr()


def optional_address(name: str, tensor: Tensor | None, dtype: torch.dtype, *shape: int) -> int:
    return 0 if tensor is None else address(name, tensor, dtype, *shape)


def dtype_code(name: str, tensor: Tensor) -> int:
    if tensor.dtype not in FLOAT_TYPES:
        raise ValueError(f"{name} must be bfloat16, float16 or float32, not {tensor.dtype}")
    return FLOAT_TYPES.index(tensor.dtype)

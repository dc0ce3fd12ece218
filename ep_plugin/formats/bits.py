"""Takes bytes apart into fields, and puts them together. The lowest field always comes first."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


def split(data: Tensor, width: int) -> Tensor:
    """Bytes [..., n] to their fields of `width` bits: [..., 8 / width, n]."""
    return (data.unsqueeze(-2) >> _shifts(data, 8, width)[:, None]) & ((1 << width) - 1)


def quants(data: Tensor, run: int, width: int) -> Tensor:
    """Every `run` bytes hold `run` weights in their lowest field, then `run` in the next."""
    return split(data.unflatten(-1, (-1, run)), width).flatten(-3)


def fields(data: Tensor, width: int = 1) -> Tensor:
    return quants(data, 1, width)


def number(fields: Tensor, width: int = 1) -> Tensor:
    """Fields [..., n] of at most eight bits in all, to the byte that has them."""
    shifts = _shifts(fields, fields.shape[-1] * width, width)
    return (fields << shifts).sum(-1, dtype=fields.dtype)


def join(fields: Tensor, width: int = 1) -> Tensor:
    """The fields of each of n blocks, in any shape, to bytes [n, ...]."""
    return number(fields.reshape(len(fields), -1, 8 // width), width)


def halves(data: Tensor) -> Tensor:
    """Bytes that hold FP16 values, to those in FP32."""
    import torch

    return data.contiguous().view(torch.float16).float()


def _shifts(like: Tensor, end: int, width: int) -> Tensor:
    import torch

    return torch.arange(0, end, width, dtype=like.dtype, device=like.device)

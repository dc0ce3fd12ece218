"""The quantized wires, and the ops over csrc/comm/wire.cu that take tokens to and from them.

An encoding is the type of a wire's codes, or None where tokens travel as they are.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ep_plugin import reference
from ep_plugin.abi import FP8_UNIT, MXFP4_BLOCK, PACK_BYTES
from ep_plugin.ops import extension
from ep_plugin.ops.library import address, dtype_code, kernel_op, stream_of
from ep_plugin.ops.matmul import num_blocks
from ep_plugin.ops.stamps import native_span
from ep_plugin.ops.timers import UNTIMED, Span
from ep_plugin.reference import FP4, FP8_TYPES

ENCODINGS = (None, *FP8_TYPES, FP4)  # in the order of abi.ENCODINGS


class Row(NamedTuple):
    """A token on a wire: so many items of a type, and so many scales."""

    dtype: torch.dtype
    width: int
    scales_dtype: torch.dtype = torch.float32
    num_scales: int = 0

    @property
    def item_bytes(self) -> int:
        return self.width * self.dtype.itemsize

    @property
    def scale_bytes(self) -> int:
        return self.num_scales * self.scales_dtype.itemsize

    def zeros(self, rows: int, device: torch.device) -> tuple[Tensor, Tensor | None]:
        x = torch.zeros((rows, self.width), dtype=self.dtype, device=device)
        shape = (rows, self.num_scales)
        return x, x.new_zeros(shape, dtype=self.scales_dtype) if self.num_scales else None


def row_of(hidden: int, dtype: torch.dtype) -> Row:
    """`dtype` is an encoding, or the type of tokens that have none."""
    if dtype == FP4:
        return Row(dtype, hidden // 2, torch.uint8, hidden // MXFP4_BLOCK)
    return Row(dtype, hidden, torch.float32, num_blocks(hidden) if dtype in FP8_TYPES else 0)


def encoding_of(wire: str, fp8: torch.dtype = FP8_TYPES[0]) -> torch.dtype | None:
    """On a GPU that has this FP8."""
    return {"fp8": fp8, "fp4": FP4}.get(wire)


def quantize(x: Tensor, encoding: torch.dtype) -> tuple[Tensor, Tensor]:
    """reference.quantize(), to the bit, on any device."""
    if not x.is_cuda:
        return reference.quantize(x, encoding)
    row = row_of(x.shape[1], encoding)
    codes = x.new_empty((len(x), row.width), dtype=encoding)
    scales = x.new_empty((len(x), row.num_scales), dtype=row.scales_dtype)
    quantize_wire(x, codes, scales)
    return codes, scales


def dequantize(x: Tensor, scales: Tensor, ids: Tensor, out: Tensor, span: Span = UNTIMED) -> Tensor:
    """`out`, with at least the rows that have an id, on any device."""
    if not out.is_cuda:
        return out.copy_(reference.dequantize(x, scales))
    dequantize_wire(x, scales, ids, out, span.counters, span.place)
    return out


def _native_rows(values: Tensor, codes: Tensor, scales: Tensor) -> object:
    """An ep::WireRows."""
    rows, cols = values.shape
    if codes.dtype not in ENCODINGS:
        raise ValueError(f"the codes must be one of {ENCODINGS[1:]}, not {codes.dtype}")
    row, unit = row_of(cols, codes.dtype), MXFP4_BLOCK if codes.dtype == FP4 else FP8_UNIT
    if cols % unit or values.data_ptr() % PACK_BYTES or codes.data_ptr() % PACK_BYTES:
        raise ValueError(f"rows must be multiples of {unit} values, starting on {PACK_BYTES} bytes")
    return extension.load().WireRows(
        values=address("values", values, values.dtype, rows, cols),
        codes=address("codes", codes, codes.dtype, rows, row.width),
        scales=address("scales", scales, row.scales_dtype, rows, row.num_scales),
        rows=rows,
        cols=cols,
        encoding=ENCODINGS.index(codes.dtype),
    )


@kernel_op("codes", "scales")
def quantize_wire(x: Tensor, codes: Tensor, scales: Tensor) -> None:
    extension.load().quantize_wire(_native_rows(x, codes, scales), dtype_code("x", x), stream_of(x))


@kernel_op("out", "counters")
def dequantize_wire(
    codes: Tensor,
    scales: Tensor,
    ids: Tensor,
    out: Tensor,
    counters: Tensor | None,
    place: Sequence[int],
) -> None:
    """Writes the rows of `out` whose ids [rows, k] are not all negative. Opens the span."""
    extension.load().dequantize_wire(
        rows=_native_rows(out, codes, scales),
        ids=address("ids", ids, torch.int32, len(out), ids.shape[-1]),
        topk=ids.shape[-1],
        span=native_span(counters, place),
        dtype=dtype_code("out", out),
        stream=stream_of(out),
    )

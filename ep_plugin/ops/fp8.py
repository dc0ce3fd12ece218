"""Ops over csrc/comm/fp8_wire.cu: tokens to and from the FP8 wire."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ep_plugin import abi, reference
from ep_plugin.abi import FP8_UNIT, PACK_BYTES
from ep_plugin.ops import extension
from ep_plugin.ops.library import address, dtype_code, kernel_op, stream_of
from ep_plugin.ops.matmul import num_blocks
from ep_plugin.ops.stamps import native_span
from ep_plugin.ops.timers import UNTIMED, Span

ENCODINGS = (None, *(getattr(torch, name) for name in abi.ENCODINGS[1:]))


def quantize(x: Tensor, encoding: torch.dtype) -> tuple[Tensor, Tensor]:
    """reference.quantize_fp8(), to the bit, on any device."""
    if not x.is_cuda:
        return reference.quantize_fp8(x, encoding)
    codes = torch.empty_like(x, dtype=encoding)
    scales = x.new_empty((len(x), num_blocks(x.shape[1])), dtype=torch.float32)
    quantize_wire(x, codes, scales)
    return codes, scales


def dequantize(x: Tensor, scales: Tensor, ids: Tensor, out: Tensor, span: Span = UNTIMED) -> Tensor:
    """`out`, with at least the rows that have an id, on any device."""
    if not out.is_cuda:
        return out.copy_(reference.dequantize_fp8(x, scales))
    dequantize_wire(x, scales, ids, out, span.counters, span.place)
    return out


def _native_rows(values: Tensor, codes: Tensor, scales: Tensor) -> object:
    """An ep::Fp8Rows."""
    rows, cols = values.shape
    if codes.dtype not in ENCODINGS:
        raise ValueError(f"the codes must be float8_e4m3fn or float8_e4m3fnuz, not {codes.dtype}")
    if cols % FP8_UNIT or values.data_ptr() % PACK_BYTES or codes.data_ptr() % PACK_BYTES:
        raise ValueError(
            f"rows must be multiples of {FP8_UNIT} values, starting on {PACK_BYTES} bytes"
        )
    return extension.load().Fp8Rows(
        values=address("values", values, values.dtype, rows, cols),
        codes=address("codes", codes, codes.dtype, rows, cols),
        scales=address("scales", scales, torch.float32, rows, num_blocks(cols)),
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

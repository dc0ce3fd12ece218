"""One weight matrix of every expert, in one of the supported formats."""

from typing import Self

import torch
from torch import Tensor

from ep_plugin.experts import fnuz, gguf
from ep_plugin.ops import extension, wgmma
from ep_plugin.ops.device import describe
from ep_plugin.ops.library import FLOAT_TYPES
from ep_plugin.ops.matmul import num_blocks
from ep_plugin.ops.packed import check_packed
from ep_plugin.ops.pairs import MAX_LOCAL_EXPERTS
from ep_plugin.reference import FP8_BLOCK, FP8_TYPES, MXFP4_BLOCK, dequantize_mxfp4

_DTYPES: dict[str, tuple[torch.dtype, ...]] = {
    "dense": FLOAT_TYPES,
    "fp8_block": FP8_TYPES,
    "mxfp4": (torch.uint8,),
    **dict.fromkeys(gguf.FORMATS, (torch.uint8,)),
}
_HINTS = {
    torch.float8_e4m3fn: " (for FP8 pass format='fp8_block' and scales)",
    torch.uint8: " (for bytes name their format, such as format='q4_k' or format='mxfp4')",
}


class ExpertMatrix:
    """Weights [experts, rows, cols], which multiply vectors of length cols.

    "dense": `data` is bfloat16, float16 or float32.
    "fp8_block": `data` is float8_e4m3fn, and `scales` float32 with one for each 128x128 block.
    Activations are quantized to FP8 in groups of 128. On gfx942 both tensors are copied, as
    float8_e4m3fnuz with doubled scales; data that has that type already is used as it is.
    "mxfp4": `data` is uint8 [experts, rows, cols / 2], two e2m1 codes a byte with the low nibble
    first, and `scales` e8m0 as uint8, one for each 32 columns. Activations are not quantized.
    "q4_0", "q5_0", "q8_0", "q4_k", "q5_k", "q6_k": `data` is a GGUF tensor's bytes, uint8
    [experts, rows, row_bytes].

    Dense, FP8 and MXFP4 tensors are used in place, so later changes to them are seen. They are
    copied only if the weights of a row, or the scales of an expert, are not contiguous. GGUF bytes
    are repacked into a new `self.data`, and no reference to the given tensor is kept.
    """

    data: Tensor
    scales: Tensor | None
    sources: tuple[Tensor, ...] = ()  # the given tensors that autograd may ask about

    def __init__(self, data: Tensor, format: str = "dense", scales: Tensor | None = None) -> None:
        _check_data(data, format)
        rows, cols = data.shape[1:]
        if format in gguf.FORMATS:
            cols = _gguf_cols(cols, format)
        elif format == "mxfp4":
            cols = _mxfp4_cols(cols)
        self._describe(data, format, rows, cols, scales)
        if format in gguf.FORMATS:
            self.data = gguf.pack(data, format, cols)
        elif self.scales is not None and fnuz.is_needed(data, self.device_info):
            self.scales = self.scales.detach().clone()
            copy = data.detach().clone(memory_format=torch.contiguous_format)
            self.data = fnuz.convert_in_place(copy, self.scales)
        else:
            self.data = data if data.stride(2) == 1 else data.contiguous()
        # A tensor that was copied is let go, unless it requires a gradient.
        self.sources = tuple(
            given
            for given, used in ((data, self.data), (scales, self.scales))
            if given is not None and (given is used or given.requires_grad)
        )
        self.data = self.data.detach()
        self.scales = None if self.scales is None else self.scales.detach()
        self.fits_wgmma = self.device_info.sm == 90 and wgmma.takes(self.data, format, self.scales)

    @classmethod
    def from_packed(cls, data: Tensor, format: str, rows: int, cols: int) -> Self:
        """Uses, in place, the `data` of a GGUF matrix that this release has built."""
        if format not in gguf.FORMATS:
            raise ValueError(f"only GGUF formats are packed; use ExpertMatrix(data, {format!r})")
        _check_data(data, format)
        if cols % (block := gguf.FORMATS[format].block):
            raise ValueError(f"{format} rows are whole blocks of {block}, and cols is {cols}")
        check_packed(data, format, rows, cols)
        matrix = cls.__new__(cls)
        matrix._describe(data, format, rows, cols, None)
        matrix.data, matrix.fits_wgmma = data.detach(), False
        return matrix

    def _describe(
        self, data: Tensor, format: str, rows: int, cols: int, scales: Tensor | None
    ) -> None:
        self.format = format
        self.num_experts, self.rows, self.cols = len(data), rows, cols
        self.device_info = describe(data.device)
        self.scales = self._checked_scales(scales, data.device)
        if data.dtype == fnuz.FNUZ and self.device_info.arch not in ("gfx942", "cpu"):
            raise ValueError(
                f"float8_e4m3fnuz is the FP8 of gfx942, and this GPU is {self.device_info.arch}; "
                "pass the checkpoint's float8_e4m3fn"
            )
        if data.is_cuda:
            extension.load()

    def _checked_scales(self, scales: Tensor | None, device: torch.device) -> Tensor | None:
        if self.format not in ("fp8_block", "mxfp4"):
            if scales is not None:
                raise ValueError(
                    f"{self.format} data has no scales to pass; leave them out, or name the format"
                )
            return None
        if self.format == "mxfp4":
            dtype, covered = torch.uint8, f"{MXFP4_BLOCK} columns"
            shape = [self.num_experts, self.rows, self.cols // MXFP4_BLOCK]
        else:
            if problem := self.device_info.why_no_fp8():
                raise ValueError(f"{problem}. Use BF16 weights.")
            dtype, covered = torch.float32, "128x128 block"
            shape = [self.num_experts, num_blocks(self.rows), num_blocks(self.cols)]
        if not (
            isinstance(scales, Tensor)
            and (scales.dtype, list(scales.shape)) == (dtype, shape)
            and scales.device == device
        ):
            raise ValueError(
                f"{self.format} scales must be {dtype} {shape} on {device}, one for "
                f"each {covered}, not {show(scales)}"
            )
        return scales if scales[0].is_contiguous() else scales.contiguous()

    @property
    def shape(self) -> list[int]:
        return [self.num_experts, self.rows, self.cols]

    def dequantize(self, expert: int) -> Tensor:
        """One expert's weights as FP32 [rows, cols]."""
        if self.format in gguf.FORMATS:
            return gguf.dequantize(self.data[expert], self.format, self.rows, self.cols)
        if self.scales is None:
            return self.data[expert].float()
        if self.format == "mxfp4":
            return dequantize_mxfp4(self.data[expert], self.scales[expert])
        scales = self.scales[expert].repeat_interleave(FP8_BLOCK, 0).repeat_interleave(FP8_BLOCK, 1)
        return self.data[expert].float() * scales[: self.rows, : self.cols]

    def __repr__(self) -> str:
        return f"ExpertMatrix({self.format}, {self.data.dtype} {self.shape} on {self.data.device})"


def _check_data(data: object, format: str) -> None:
    if format not in _DTYPES:
        raise ValueError(f"format {format!r} is unknown; use one of {', '.join(_DTYPES)}")
    if not isinstance(data, Tensor) or data.ndim != 3 or 0 in data.shape:
        last = "row_bytes" if _DTYPES[format] == (torch.uint8,) else "cols"
        raise ValueError(f"data must be [experts, rows, {last}], none zero, not {show(data)}")
    if data.dtype not in _DTYPES[format]:
        wanted = " or ".join(map(str, _DTYPES[format]))
        hint = _HINTS.get(data.dtype, "") if format == "dense" else ""
        raise ValueError(f"{format} data must be {wanted}, not {data.dtype}{hint}")
    if len(data) > MAX_LOCAL_EXPERTS:
        raise ValueError(
            f"data has {len(data)} experts; split it, as a matrix holds at most {MAX_LOCAL_EXPERTS}"
        )


def _gguf_cols(row_bytes: int, format: str) -> int:
    block, block_bytes, _ = gguf.FORMATS[format]
    if row_bytes % block_bytes:
        raise ValueError(
            f"a {format} row is whole blocks of {block_bytes} bytes, and {row_bytes} bytes are "
            "not; check the format, and pass the rows as the GGUF file has them"
        )
    return row_bytes // block_bytes * block


def _mxfp4_cols(row_bytes: int) -> int:
    if 2 * row_bytes % MXFP4_BLOCK:
        raise ValueError(
            f"an mxfp4 row is whole blocks of {MXFP4_BLOCK // 2} bytes, and {row_bytes} bytes are "
            "not; pass two codes in a byte, and the scales apart"
        )
    return 2 * row_bytes


def show(value: object) -> str:
    """A tensor's type, shape and device, for messages."""
    if isinstance(value, Tensor):
        return f"{value.dtype} {list(value.shape)} on {value.device}"
    return "None" if value is None else f"a {type(value).__name__}"

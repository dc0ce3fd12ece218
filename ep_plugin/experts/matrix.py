"""One weight matrix of every expert, in one of the supported formats."""

import torch
from torch import Tensor

from ep_plugin.ops import extension
from ep_plugin.ops.device import describe
from ep_plugin.ops.library import FLOAT_TYPES
from ep_plugin.ops.matmul import num_blocks
from ep_plugin.ops.pairs import MAX_LOCAL_EXPERTS

_DTYPES = {"dense": FLOAT_TYPES, "fp8_block": (torch.float8_e4m3fn,)}
_NOT_YET = ("mxfp4", "q4_0", "q5_0", "q8_0", "q4_k", "q5_k", "q6_k")


class ExpertMatrix:
    """Weights [experts, rows, cols], which multiply vectors of length cols.

    "dense": `data` is bfloat16, float16 or float32.
    "fp8_block": `data` is float8_e4m3fn, and `scales` float32 with one for each 128x128 block.
    Activations are quantized to FP8 in groups of 128.

    The tensors are used in place, so later changes to them are seen. They are copied only if the
    weights of a row, or the scales of an expert, are not contiguous.
    """

    def __init__(self, data: Tensor, format: str = "dense", scales: Tensor | None = None) -> None:
        if format not in _DTYPES:
            problem = "is not supported yet" if format in _NOT_YET else "is unknown"
            raise ValueError(f"format {format!r} {problem}; use 'dense' or 'fp8_block'")
        if not isinstance(data, Tensor) or data.ndim != 3 or 0 in data.shape:
            raise ValueError(f"data must be [experts, rows, cols], none zero, not {show(data)}")
        if data.dtype not in _DTYPES[format]:
            wanted = " or ".join(map(str, _DTYPES[format]))
            hint = " (for FP8 pass format='fp8_block' and scales)" if format == "dense" else ""
            raise ValueError(f"{format} data must be {wanted}, not {data.dtype}{hint}")
        if len(data) > MAX_LOCAL_EXPERTS:
            raise ValueError(
                f"data has {len(data)} experts; split it, as a matrix holds at most "
                f"{MAX_LOCAL_EXPERTS}"
            )
        self.format = format
        self.num_experts, self.rows, self.cols = data.shape
        self.data = (data if data.stride(2) == 1 else data.contiguous()).detach()
        self.device_info = describe(data.device)
        self.scales = self._checked_scales(scales)
        if data.is_cuda:
            extension.load()

    def _checked_scales(self, scales: Tensor | None) -> Tensor | None:
        if self.format == "dense":
            if scales is not None:
                raise ValueError("dense data has no scales; leave them out, or name the format")
            return None
        if problem := self.device_info.why_no_fp8():
            raise ValueError(f"{problem}. Use BF16 weights.")
        shape = [self.num_experts, num_blocks(self.rows), num_blocks(self.cols)]
        if not (
            isinstance(scales, Tensor)
            and (scales.dtype, list(scales.shape)) == (torch.float32, shape)
            and scales.device == self.data.device
        ):
            raise ValueError(
                f"fp8_block scales must be torch.float32 {shape} on {self.data.device}, one for "
                f"each 128x128 block, not {show(scales)}"
            )
        return (scales if scales[0].is_contiguous() else scales.contiguous()).detach()

    def __repr__(self) -> str:
        return f"ExpertMatrix({self.format}, {show(self.data)})"


def show(value: object) -> str:
    """A tensor's type, shape and device, for messages."""
    if isinstance(value, Tensor):
        return f"{value.dtype} {list(value.shape)} on {value.device}"
    return "None" if value is None else f"a {type(value).__name__}"

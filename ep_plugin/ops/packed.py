"""The layout in which the kernels read GGUF weights. csrc/gguf/gguf_formats.h is its C++ side.

An expert's rows form panels of 32, and its columns steps of 128: four groups of 32. Both are padded
with zeros. A panel has three parts, and within each the 32 rows take turns, so that 32 threads
with a row each read consecutive bytes:

    codes    for each step, `bits` pieces of 16 bytes for each row
    scales   for each step, `step_bytes` for each row
    headers  for every two steps, `header_bytes` for each row

A code is the GGUF's quant minus half its range, moved to the top of a signed byte. With 8 bits the
pieces are these bytes in order. With fewer, piece g has the top four bits of group g: code j in the
low half of byte j, and code 16 + j in the high half. Each further bit has a piece of its own, where
bit w of byte 4g + b belongs to code 4w + b of group g. Scales and headers are the GGUF's own bytes.
"""

from enum import IntEnum
from typing import TYPE_CHECKING, NamedTuple

from ep_plugin import abi

if TYPE_CHECKING:
    from torch import Tensor

PANEL, STEP, GROUP, PIECE = abi.PANEL_ROWS, abi.STEP_COLS, abi.GROUP_COLS, abi.PACK_BYTES


class Scales(IntEnum):
    HALF = 0  # an FP16 scale for each group
    SIX_BIT = 1  # a header of FP16 d and dmin, and a 6-bit scale and minimum for each group
    INT8 = 2  # a scale for each half of a group, and a header of FP16 d


class Layout(NamedTuple):
    bits: int
    scales: Scales
    step_bytes: int
    header_bytes: int

    def part_bytes(self, cols: int) -> tuple[int, int, int]:
        """What one row has of codes, of scales and of headers."""
        steps = num_steps(cols)
        return steps * self.bits * PIECE, steps * self.step_bytes, steps // 2 * self.header_bytes

    def shape(self, rows: int, cols: int) -> tuple[int, int]:
        """Of one expert: its panels, and the bytes of each."""
        return -(-rows // PANEL), PANEL * sum(self.part_bytes(cols))

    def check(self, data: "Tensor", format: str, rows: int, cols: int) -> None:
        shape = self.shape(rows, cols)
        if str(data.dtype) != "torch.uint8" or data.shape[1:] != shape or not data.is_contiguous():
            raise ValueError(
                f"packed {format} weights of {rows} x {cols} must be contiguous uint8 "
                f"[experts, {shape[0]}, {shape[1]}], not {data.dtype} {list(data.shape)}"
            )


LAYOUTS = {
    "q4_0": Layout(4, Scales.HALF, 8, 0),
    "q5_0": Layout(5, Scales.HALF, 8, 0),
    "q8_0": Layout(8, Scales.HALF, 8, 0),
    "q4_k": Layout(4, Scales.SIX_BIT, 0, 16),
    "q5_k": Layout(5, Scales.SIX_BIT, 0, 16),
    "q6_k": Layout(6, Scales.INT8, 8, 2),
}


def num_steps(cols: int) -> int:
    return -(-cols // STEP)

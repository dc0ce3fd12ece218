"""The layout in which the kernels read GGUF weights. csrc/gguf/gguf_formats.h is its C++ side.

An expert's rows form panels of 32, and its columns steps of 128: four groups of 32. Both are padded
with zeros. A panel has three parts, and within each the 32 rows take turns, so that 32 threads
with a row each read consecutive bytes:

    codes    for each step, some pieces of 16 bytes for each row
    records  for each step, `step_bytes` for each row
    headers  for every two steps, `header_bytes` for each row

A plain code is the GGUF's quant minus half its range, moved to the top of a signed byte, and a step
has a piece for each bit. With 8 bits the pieces are these bytes in order. With 4 to 6, piece g has
the top four bits of group g: code j in the low half of byte j, and code 16 + j in the high half.
With 2 or 3, piece h has the top two bits of each group's half h: those of code 4p + b in field p of
byte 4g + b. Each further bit has a piece of its own, where bit w of byte 4g + b belongs to code
4w + b of group g.

Where four bits name a level, word p of piece g has quants 4p to 4p + 3 of group g, and then the
same of its second half. formats/grid.py describes the codes of the other I-quants, and each
format's file its records and headers.
"""

from enum import IntEnum
from typing import TYPE_CHECKING, NamedTuple

from ep_plugin import abi

if TYPE_CHECKING:
    from torch import Tensor

PANEL, STEP, GROUP, PIECE = abi.PANEL_ROWS, abi.STEP_COLS, abi.GROUP_COLS, abi.PACK_BYTES
LEVELS = 16  # at the start of a codebook


class Scheme(IntEnum):
    """How codes, records and headers make weights. Most formats have one of their own."""

    HALF, HALF_AND_MINIMUM, SIX_BIT, INT8, Q2_K, Q3_K = range(6)
    IQ4_NL, IQ4_XS, MXFP4 = range(6, 9)  # levels
    IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S = range(9, 16)  # grids


class Layout(NamedTuple):
    pieces: int
    scheme: Scheme
    step_bytes: int
    header_bytes: int
    codebook: str | None = None  # the type that has it in the gguf package

    def part_bytes(self, cols: int) -> tuple[int, int, int]:
        """What one row has of codes, of records and of headers."""
        steps = num_steps(cols)
        return steps * self.pieces * PIECE, steps * self.step_bytes, steps // 2 * self.header_bytes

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
    "q4_0": Layout(4, Scheme.HALF, 8, 0),
    "q4_1": Layout(4, Scheme.HALF_AND_MINIMUM, 16, 0),
    "q5_0": Layout(5, Scheme.HALF, 8, 0),
    "q5_1": Layout(5, Scheme.HALF_AND_MINIMUM, 16, 0),
    "q8_0": Layout(8, Scheme.HALF, 8, 0),
    "q2_k": Layout(2, Scheme.Q2_K, 8, 4),
    "q3_k": Layout(3, Scheme.Q3_K, 4, 6),
    "q4_k": Layout(4, Scheme.SIX_BIT, 0, 16),
    "q5_k": Layout(5, Scheme.SIX_BIT, 0, 16),
    "q6_k": Layout(6, Scheme.INT8, 8, 2),
    "iq1_s": Layout(1, Scheme.IQ1_S, 8, 2, "IQ1_S"),
    "iq1_m": Layout(1, Scheme.IQ1_M, 8, 8, "IQ1_S"),
    "iq2_xxs": Layout(2, Scheme.IQ2_XXS, 0, 2, "IQ2_XXS"),
    "iq2_xs": Layout(2, Scheme.IQ2_XS, 4, 2, "IQ2_XS"),
    "iq2_s": Layout(2, Scheme.IQ2_S, 8, 2, "IQ2_S"),
    "iq3_xxs": Layout(3, Scheme.IQ3_XXS, 0, 2, "IQ3_XXS"),
    "iq3_s": Layout(3, Scheme.IQ3_S, 4, 6, "IQ3_S"),
    "iq4_nl": Layout(4, Scheme.IQ4_NL, 8, 0, "IQ4_NL"),
    "iq4_xs": Layout(4, Scheme.IQ4_XS, 0, 8, "IQ4_NL"),
    "ggml_mxfp4": Layout(4, Scheme.MXFP4, 4, 0, "MXFP4"),
}


def num_steps(cols: int) -> int:
    return -(-cols // STEP)

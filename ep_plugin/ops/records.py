"""The layout in which the kernels read the scales of INT4 and NVFP4 weights.
csrc/common/nibble_formats.h is its C++ side.

The tensor is [experts, panels, steps, items], for panels of 8 rows and steps of 128 columns. Both
are padded with zeros. In memory the panels of a step follow one another, so that a tile's scales
are one run of bytes. A row has a record in each step, whose size tells what it holds:

    INT4    1, 2 or 4 scales of 16 bits. With zero points the record has a byte more for each, and
            a panel has its eight rows' scales and then their zero points.
    NVFP4   8 e4m3 scales. One more step has each row's FP32 factor, twice.
"""

from typing import TYPE_CHECKING, NamedTuple

from ep_plugin import abi
from ep_plugin.ops.packed import num_steps

if TYPE_CHECKING:
    from torch import Tensor

PANEL = abi.RECORD_ROWS


class Records(NamedTuple):
    dtypes: tuple[str, ...]  # of the tensor
    sizes: tuple[int, ...]
    has_factors: bool = False


RECORDS = {
    "int4": Records(("bfloat16", "float16"), (2, 4, 8, 3, 6, 12)),
    "nvfp4": Records(("uint8",), (8,), has_factors=True),
}


def record_bytes(scales: "Tensor") -> int:
    return scales.shape[-1] * scales.dtype.itemsize // PANEL


def has_zero_points(scales: "Tensor") -> bool:
    return record_bytes(scales) % 3 == 0


def check(scales: "Tensor", format: str, experts: int, rows: int, cols: int) -> None:
    """Of what a kernel is given."""
    if not (fits(scales, format, experts, rows, cols) and scales[0, :, 0].is_contiguous()):
        raise ValueError(f"the scales are not those of {format} weights {[experts, rows, cols]}")


def fits(scales: "Tensor", format: str, experts: int, rows: int, cols: int) -> bool:
    """Apart from their order in memory."""
    dtypes, sizes, has_factors = RECORDS[format]
    return (
        scales.ndim == 4
        and scales.shape[:3] == (experts, -(-rows // PANEL), num_steps(cols) + has_factors)
        and str(scales.dtype).removeprefix("torch.") in dtypes
        and scales.shape[3] * scales.dtype.itemsize / PANEL in sizes
    )


def to_panels(values: "Tensor", per_step: int) -> "Tensor":
    """[experts, rows, values] to bytes [experts, panels, steps, bytes]."""
    import torch

    size, data = per_step * values.dtype.itemsize, values.contiguous().view(torch.uint8)
    data = torch.nn.functional.pad(data, (0, -data.shape[2] % size, 0, -data.shape[1] % PANEL))
    panels = data.view(len(data), -1, PANEL, data.shape[2] // size, size)
    return panels.transpose(2, 3).flatten(3)


def from_panels(panels: "Tensor", rows: int) -> "Tensor":
    """One expert's [panels, steps, items] to [rows, values]."""
    by_row = panels.reshape(*panels.shape[:2], PANEL, -1).transpose(1, 2)
    return by_row.flatten(2).flatten(0, 1)[:rows]


def by_step(panels: "Tensor") -> "Tensor":
    """In the order of memory that the kernels need. This copies only if it must."""
    ordered = panels.transpose(1, 2)
    return panels if ordered[0, 0].is_contiguous() else ordered.contiguous().transpose(1, 2)

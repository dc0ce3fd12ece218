"""GGUF's Q3_K: 256 quants of 3 bits, whose top bits come first, 16 scales of 6 bits, and FP16 d.

The records have the scales' low nibbles in order, and the header d and then their top bits.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ep_plugin.formats.bits import fields, halves, join, quants
from ep_plugin.formats.plain import PlainFormat

if TYPE_CHECKING:
    from torch import Tensor

    from ep_plugin.formats.plain import Scales


def _read(b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    import torch

    values = quants(b[:, 32:96], 32, 2) | quants(b[:, :32], 32, 1) << 2
    low, top = join(quants(b[:, 96:104], 8, 4), 4), join(quants(b[:, 104:108], 4, 2), 2)
    return values, low, torch.cat([b[:, 108:], top], 1)


def _scales(records: Tensor, header: Tensor) -> Scales:
    factors = fields(records, 4) | fields(header[:, 2:], 2) << 4
    return halves(header[:, :2]) * (factors.char() - 32), None


FORMAT = PlainFormat(
    "q3_k",
    unit=(256, 110),
    read=_read,
    scales=_scales,
    factors=(108, [1 / 43]),
)

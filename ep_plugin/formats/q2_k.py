"""GGUF's Q2_K: 16 scales and minimums of 4 bits, 256 quants of 2, and an FP16 factor for each."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ep_plugin.formats.bits import halves, quants
from ep_plugin.formats.plain import PlainFormat

if TYPE_CHECKING:
    from torch import Tensor

    from ep_plugin.formats.plain import Scales


def _scales(records: Tensor, header: Tensor) -> Scales:
    factors = halves(header)
    return factors[:, :1] * (records & 15), factors[:, 1:] * (records >> 4)


FORMAT = PlainFormat(
    "q2_k",
    unit=(256, 84),
    read=lambda b: (quants(b[:, 16:80], 32, 2), b[:, :16], b[:, 80:]),
    scales=_scales,
    factors=(80, [1 / 14, 1.5 / 14]),
)

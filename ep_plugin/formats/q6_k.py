"""GGUF's Q6_K: 256 quants of 6 bits, whose top two come last, 16 byte scales, and an FP16 one."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ep_plugin.formats.bits import halves, quants
from ep_plugin.formats.plain import PlainFormat

if TYPE_CHECKING:
    from torch import Tensor

    from ep_plugin.formats.plain import Scales


def _scales(records: Tensor, header: Tensor) -> Scales:
    return halves(header) * records.char(), None


FORMAT = PlainFormat(
    "q6_k",
    unit=(256, 210),
    read=lambda b: (
        quants(b[:, :128], 64, 4) | quants(b[:, 128:192], 32, 2) << 4,
        b[:, 192:208],
        b[:, 208:],
    ),
    scales=_scales,
    factors=(208, [1 / 1370]),
)

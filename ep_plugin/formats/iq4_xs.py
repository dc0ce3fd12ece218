"""GGUF's IQ4_XS: a header of FP16 d and 8 scales of 6 bits, and 256 quants like IQ4_NL's."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ep_plugin.formats.bits import fields, halves, quants
from ep_plugin.formats.plain import LevelFormat

if TYPE_CHECKING:
    from torch import Tensor

    from ep_plugin.formats.plain import Scales


def _scales(records: Tensor, header: Tensor) -> Scales:
    factors = fields(header[:, 4:], 4) | fields(header[:, 2:4], 2) << 4
    return halves(header[:, :2]) * (factors.char() - 32), None


FORMAT = LevelFormat(
    "iq4_xs",
    unit=(256, 136),
    read=lambda b: (quants(b[:, 8:], 16, 4), b[:, :0], b[:, :8]),
    scales=_scales,
    factors=(0, [1 / 1240]),
)

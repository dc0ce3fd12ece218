"""GGUF's Q5_1: an FP16 scale and minimum, and 32 quants of 5 bits, whose top bits come first."""

from ep_plugin.formats.bits import fields, quants
from ep_plugin.formats.plain import PlainFormat, half_scales_and_minimums

FORMAT = PlainFormat(
    "q5_1",
    unit=(32, 24),
    read=lambda b: (quants(b[:, 8:], 16, 4) | fields(b[:, 4:8]) << 4, b[:, :4], b[:, :0]),
    scales=half_scales_and_minimums,
    factors=(0, [1 / 9.2, -15.5 / 9.2]),
)

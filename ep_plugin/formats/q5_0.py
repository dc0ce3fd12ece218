"""GGUF's Q5_0: an FP16 scale, and 32 quants of 5 bits, whose top bits come first."""

from ep_plugin.formats.bits import fields, quants
from ep_plugin.formats.plain import PlainFormat, half_scales

FORMAT = PlainFormat(
    "q5_0",
    unit=(32, 22),
    read=lambda b: (quants(b[:, 6:], 16, 4) | fields(b[:, 2:6]) << 4, b[:, :2], b[:, :0]),
    scales=half_scales,
    factors=(0, [1 / 9.2]),
)

"""GGUF's Q4_0: an FP16 scale, and 32 quants of 4 bits."""

from ep_plugin.formats.bits import quants
from ep_plugin.formats.plain import PlainFormat, half_scales

FORMAT = PlainFormat(
    "q4_0",
    unit=(32, 18),
    read=lambda b: (quants(b[:, 2:], 16, 4), b[:, :2], b[:, :0]),
    scales=half_scales,
    factors=(0, [1 / 4.6]),
)

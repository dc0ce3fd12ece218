"""GGUF's Q4_1: an FP16 scale and minimum, and 32 quants of 4 bits."""

from ep_plugin.formats.bits import quants
from ep_plugin.formats.plain import PlainFormat, half_scales_and_minimums

FORMAT = PlainFormat(
    "q4_1",
    unit=(32, 20),
    read=lambda b: (quants(b[:, 4:], 16, 4), b[:, :4], b[:, :0]),
    scales=half_scales_and_minimums,
    factors=(0, [1 / 4.6, -7.5 / 4.6]),
)

"""GGUF's Q4_K: a header with 6-bit scales and minimums, and 256 quants of 4 bits."""

from ep_plugin.formats.bits import quants
from ep_plugin.formats.plain import PlainFormat, six_bit_scales

FORMAT = PlainFormat(
    "q4_k",
    unit=(256, 144),
    read=lambda b: (quants(b[:, 16:], 32, 4), b[:, :0], b[:, :16]),
    scales=six_bit_scales,
    factors=(0, [1 / 260, 7.5 / 260]),
)

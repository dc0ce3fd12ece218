"""GGUF's Q5_K: Q4_K's header, and 256 quants of 5 bits, whose top bits come first."""

from ep_plugin.formats.bits import quants
from ep_plugin.formats.plain import PlainFormat, six_bit_scales

FORMAT = PlainFormat(
    "q5_k",
    unit=(256, 176),
    read=lambda b: (
        quants(b[:, 48:], 32, 4) | quants(b[:, 16:48], 32, 1) << 4,
        b[:, :0],
        b[:, :16],
    ),
    scales=six_bit_scales,
    factors=(0, [1 / 530, 15.5 / 530]),
)

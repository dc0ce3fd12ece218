"""GGUF's IQ4_NL: an FP16 scale, and 32 quants of 4 bits that name uneven levels."""

from ep_plugin.formats.bits import quants
from ep_plugin.formats.plain import LevelFormat, half_scales

FORMAT = LevelFormat(
    "iq4_nl",
    unit=(32, 18),
    read=lambda b: (quants(b[:, 2:], 16, 4), b[:, :2], b[:, :0]),
    scales=half_scales,
    factors=(0, [1 / 67]),
)

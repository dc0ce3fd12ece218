"""GGUF's Q4_0: an FP16 scale, and 32 quants of 4 bits."""

from ep_plugin.formats.gguf import GgufFormat, quants

FORMAT = GgufFormat(
    "q4_0",
    unit=(32, 18),
    read=lambda b: (quants(b[:, 2:], 16, 4), b[:, :2], b[:, :0]),
    factors=(0, [1 / 4.6]),
)

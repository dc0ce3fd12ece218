"""GGUF's Q5_0: an FP16 scale, and 32 quants of 5 bits, whose top bits come first."""

from ep_plugin.formats.gguf import GgufFormat, quants

FORMAT = GgufFormat(
    "q5_0",
    unit=(32, 22),
    read=lambda b: (quants(b[:, 6:], 16, 4) | quants(b[:, 2:6], 1, 1) << 4, b[:, :2], b[:, :0]),
    factors=(0, [1 / 9.2]),
)

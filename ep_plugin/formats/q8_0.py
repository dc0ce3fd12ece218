"""GGUF's Q8_0: an FP16 scale, and 32 signed bytes."""

from ep_plugin.formats.gguf import GgufFormat

FORMAT = GgufFormat(
    "q8_0",
    unit=(32, 34),
    read=lambda b: (b[:, 2:] ^ 0x80, b[:, :2], b[:, :0]),
    factors=(0, [1 / 74]),
)

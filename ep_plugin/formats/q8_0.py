"""GGUF's Q8_0: an FP16 scale, and 32 signed bytes."""

from ep_plugin.formats.plain import PlainFormat, half_scales

FORMAT = PlainFormat(
    "q8_0",
    unit=(32, 34),
    read=lambda b: (b[:, 2:] ^ 0x80, b[:, :2], b[:, :0]),
    scales=half_scales,
    factors=(0, [1 / 74]),
)

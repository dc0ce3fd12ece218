"""GGUF's Q6_K: 256 quants of 6 bits, whose top two come last, 16 byte scales, and an FP16 one."""

from ep_plugin.formats.gguf import GgufFormat, quants

FORMAT = GgufFormat(
    "q6_k",
    unit=(256, 210),
    read=lambda b: (
        quants(b[:, :128], 64, 4) | quants(b[:, 128:192], 32, 2) << 4,
        b[:, 192:208],
        b[:, 208:],
    ),
    factors=(208, [1 / 1370]),
)

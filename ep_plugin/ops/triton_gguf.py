"""Triton's side of ops/packed.py: one step of some rows of GGUF weights, dequantized.

Tensors here are [row, group, word], and the weights are read as 32-bit words.
"""

import triton
import triton.language as tl

from ep_plugin.ops import packed

PANEL = tl.constexpr(packed.PANEL)
STEP = tl.constexpr(packed.STEP)
PIECE_WORDS = tl.constexpr(packed.PANEL * packed.PIECE // 4)  # of all rows of a panel
HALF = tl.constexpr(int(packed.Scales.HALF))
SIX_BIT = tl.constexpr(int(packed.Scales.SIX_BIT))
TOP_NIBBLES = tl.constexpr(-0x0F0F0F10)
TOP_BYTE = tl.constexpr(-0x01000000)


@triton.jit
def _half(word: tl.tensor, index: tl.tensor) -> tl.tensor:
    return (word >> index * 16).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _codes(pieces: tl.tensor, BITS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The first and the second half of each group, with four codes in a word."""
    group, word = tl.arange(0, 4)[None, :, None], tl.arange(0, 4)[None, None, :]
    if BITS == 8:
        first = tl.load(pieces + 2 * group * PIECE_WORDS + word)
        second = tl.load(pieces + (2 * group + 1) * PIECE_WORDS + word)
    else:
        nibbles = tl.load(pieces + group * PIECE_WORDS + word)
        first, second = nibbles << 4 & TOP_NIBBLES, nibbles & TOP_NIBBLES
        for extra in tl.static_range(BITS - 4):
            bits = tl.load(pieces + (4 + extra) * PIECE_WORDS + group)
            first |= (bits >> word & 0x01010101) << 3 - extra
            second |= (bits >> word + 4 & 0x01010101) << 3 - extra
    return first, second


@triton.jit
def _widen(
    codes: tl.tensor, scale: tl.tensor, bias: tl.tensor, BITS: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """[row, group, word] to the weights [row, group, word, 2, 2]."""
    even, odd = tl.join(codes << 24, codes << 8), tl.join(codes << 16, codes)
    values = (tl.join(even, odd) & TOP_BYTE).to(tl.float32)
    values *= (scale * 2.0 ** (BITS - 32))[:, :, :, None, None]
    if bias is not None:
        values += bias[:, :, :, None, None]
    return values.to(DTYPE)


@triton.jit
def load_step(
    panels: tl.tensor,
    places: tl.tensor,
    step: tl.tensor,
    STEPS: tl.constexpr,
    BITS: tl.constexpr,
    SCALES: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """[rows, 128]. Each row is given by the start of its panel and its place in that."""
    panels, places = panels[:, None, None], places[:, None, None]
    group = tl.arange(0, 4)[None, :, None]
    first, second = _codes(panels + places * 4 + step * (BITS * PIECE_WORDS), BITS)

    after_codes = panels + STEPS * BITS * PIECE_WORDS
    bias = None
    if SCALES == SIX_BIT:
        header = after_codes + places * 4 + step // 2 * PIECE_WORDS
        both, last = tl.load(header), tl.load(header + 3) >> group * 8
        factor, minimum = tl.load(header + 1) >> group * 8, tl.load(header + 2) >> group * 8
        factor = tl.where(step % 2 == 0, factor & 63, last & 15 | factor >> 2 & 48)
        minimum = tl.where(step % 2 == 0, minimum & 63, last >> 4 & 15 | minimum >> 2 & 48)
        scale = _half(both, 0) * factor.to(tl.float32)
        second_scale = scale
        bias = scale * (1 << BITS - 1) - _half(both, 1) * minimum.to(tl.float32)
    else:
        record = tl.load(after_codes + places * 2 + step * (2 * PANEL) + group // 2)
        if SCALES == HALF:
            scale = _half(record, group % 2)
            second_scale = scale
        else:
            headers = after_codes + STEPS * 2 * PANEL + step // 2 * (PANEL // 2)
            d = _half(tl.load(headers + places // 2), places % 2)
            record <<= 16 - group % 2 * 16
            scale = d * (record << 8 >> 24).to(tl.float32)
            second_scale = d * (record >> 24).to(tl.float32)

    first = _widen(first, scale, bias, BITS, DTYPE)
    second = _widen(second, second_scale, bias, BITS, DTYPE)
    return tl.join(first, second).permute(0, 1, 5, 2, 3, 4).reshape(panels.shape[0], STEP)

"""One step of some rows of MXFP4 weights, read in the checkpoint's own layout.

Between the loads and the product there is no tl.arange(). Triton then moves the packed words to the
threads that multiply them, and not the eight times larger result.
"""

import triton
import triton.language as tl

from ep_plugin import abi

BLOCK = tl.constexpr(abi.MXFP4_BLOCK)
BYTES, WORDS = tl.constexpr(abi.MXFP4_BLOCK // 2), tl.constexpr(abi.MXFP4_BLOCK // 8)  # of a block


@triton.jit
def load_blocks(
    places: tl.tensor, blocks: tl.tensor, num_blocks: tl.tensor, RAGGED: tl.constexpr
) -> tl.tensor:
    return tl.load(places, mask=blocks < num_blocks, other=0) if RAGGED else tl.load(places)


@triton.jit
def cut_to(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """To BF16 if that is DTYPE, for values that it holds exactly. CDNA3 would round in software."""
    if DTYPE.is_bf16() and values.dtype.is_fp32():
        values = (values.to(tl.uint32, bitcast=True) >> 16).to(tl.uint16).to(DTYPE, bitcast=True)
    return values


@triton.jit
def _widen(words: tl.tensor, factors: tl.tensor, NIBBLE: tl.constexpr) -> tl.tensor:
    """That nibble of each half of a word, times its factor: [row, block, word, half]."""
    # The product lays the three low bits and the sign where a BF16 is 2^-126 of the code.
    SHIFT: tl.constexpr = NIBBLE % 2 * 4
    both = (words >> NIBBLE // 2 * 8 & 0x000F000F << SHIFT) * (0x1040 >> SHIFT) & 0x81C081C0
    if factors.dtype.is_bf16():
        halves = tl.join(both.to(tl.uint16), (both >> 16).to(tl.uint16))
        values = halves.to(tl.bfloat16, bitcast=True) * tl.full((1,), 2.0**126, tl.bfloat16)
        values *= factors
    else:
        values = tl.join(both << 16, both & 0xFFFF0000).to(tl.float32, bitcast=True)
        values = values * 2.0**126 * factors
    return values


@triton.jit
def load_mxfp4(
    words: tl.tensor,
    row_stride: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    step: tl.tensor,
    num_blocks: tl.tensor,
    BLOCK_K: tl.constexpr,
    RAGGED: tl.constexpr,
    DTYPE: tl.constexpr,
    BF16_MATH: tl.constexpr,
) -> tl.tensor:
    """[rows, BLOCK_K]: in BF16 if that is DTYPE, and else in FP32, as FP16 lacks the range. `rows`
    count from those at `words` and at `scales`."""
    BLOCKS: tl.constexpr = BLOCK_K // BLOCK
    first, rows = step * BLOCKS, rows[:, None]
    places, blocks = tl.arange(0, BLOCKS * WORDS)[None, :], tl.arange(0, BLOCKS)[None, :]
    words = words + first * WORDS + (rows * row_stride + places)
    words = load_blocks(words, places, (num_blocks - first) * WORDS, RAGGED)
    scales = scales + first + (rows * num_blocks + blocks)
    exponents = load_blocks(scales, blocks, num_blocks - first, RAGGED).to(tl.uint32)

    # Byte 0 is the subnormal 2^-127. Byte 255 gives infinity, and zero times that is its NaN.
    bits = tl.maximum(exponents << 7, 0x40)[:, :, None, None]
    if BF16_MATH and DTYPE.is_bf16():
        factors = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        factors = (bits << 16).to(tl.float32, bitcast=True)
    factors = tl.fma(factors, tl.zeros((1, 1, 1, 1), factors.dtype), factors)
    words = words.reshape(rows.shape[0], BLOCKS, WORDS)
    even = tl.join(_widen(words, factors, 0), _widen(words, factors, 2))
    odd = tl.join(_widen(words, factors, 1), _widen(words, factors, 3))
    return cut_to(tl.join(even, odd).reshape(rows.shape[0], BLOCK_K), DTYPE)


@triton.jit
def multiply_scaled(
    total: tl.tensor,
    x: tl.tensor,
    codes: tl.tensor,
    row_stride: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    step: tl.tensor,
    num_blocks: tl.tensor,
    RAGGED: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    """`total`, or None, plus x times the weights that load_mxfp4() would give, but read as bytes.

    CDNA4 multiplies the codes by FP8 as they are, and has one instruction that widens and scales
    two for BF16. Other GPUs get Triton's emulation, which is slower than load_mxfp4().
    """
    BLOCKS: tl.constexpr = x.shape[1] // BLOCK
    first, rows = step * BLOCKS, rows[:, None]
    places, blocks = tl.arange(0, BLOCKS * BYTES)[None, :], tl.arange(0, BLOCKS)[None, :]
    codes = codes + first * BYTES + (rows * row_stride + places)
    codes = load_blocks(codes, places, (num_blocks - first) * BYTES, RAGGED)
    scales = scales + first + (rows * num_blocks + blocks)
    scales = load_blocks(scales, blocks, num_blocks - first, RAGGED)
    # Without fast_math, each weight would be tested for a NaN scale, which doubles the loop.
    KIND: tl.constexpr = "e4m3" if x.dtype.is_fp8() else "bf16"
    if TRANSPOSED:
        total = tl.dot_scaled(codes, scales, "e2m1", x.T, None, KIND, total, fast_math=True)
    else:
        total = tl.dot_scaled(x, None, KIND, codes.T, scales, "e2m1", total, fast_math=True)
    return total


@triton.jit
def in_register_order(tile: tl.tensor) -> tl.tensor:
    """Weights or inputs, with each 128 columns in an order that a matrix instruction takes for
    nothing: a thread gets a whole block under one scale, and a register a word's two halves."""
    ROWS: tl.constexpr = tile.shape[0]
    COLS: tl.constexpr = tile.shape[1]
    by_block_word_half_nibble = tile.reshape(ROWS, COLS // 128, 4, WORDS, 2, 4)
    return by_block_word_half_nibble.permute(0, 1, 3, 2, 5, 4).reshape(ROWS, COLS)

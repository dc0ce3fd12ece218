"""One step of some rows of MXFP4 weights, dequantized from the checkpoint's own layout.

Tensors here are [row, block, byte].
"""

import triton
import triton.language as tl

from ep_plugin import abi

BLOCK = tl.constexpr(abi.MXFP4_BLOCK)


@triton.jit
def widen_e2m1(codes: tl.tensor, factors: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The low nibbles times `factors`. Placed in an FP16, an e2m1 code is worth 2^-14 of itself."""
    halves = ((codes & 7) << 9 | (codes & 8) << 12).to(tl.float16, bitcast=True)
    values = (halves * 16384.0).to(tl.float32) * factors
    if DTYPE.is_bf16():  # which holds them exactly, and CDNA3 would round in software
        values = (values.to(tl.uint32, bitcast=True) >> 16).to(tl.uint16).to(DTYPE, bitcast=True)
    return values


@triton.jit
def load_mxfp4(
    weight_rows: tl.tensor,
    scale_rows: tl.tensor,
    step: tl.tensor,
    COLS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """[rows, BLOCK_K]: in BF16 if that is DTYPE, and else in FP32, as FP16 lacks the range."""
    blocks = step * (BLOCK_K // BLOCK) + tl.arange(0, BLOCK_K // BLOCK)[None, :, None]
    places = blocks * (BLOCK // 2) + tl.arange(0, BLOCK // 2)[None, None, :]
    weight_rows, scale_rows = weight_rows[:, None, None], scale_rows[:, None, None]
    if COLS % BLOCK_K != 0:
        codes = tl.load(weight_rows + places, mask=blocks < COLS // BLOCK, other=0)
        exponents = tl.load(scale_rows + blocks, mask=blocks < COLS // BLOCK, other=0)
    else:
        codes, exponents = tl.load(weight_rows + places), tl.load(scale_rows + blocks)

    # The top bit of the mantissa makes byte 0 the subnormal 2^-127, and byte 255 a NaN.
    exponents = exponents.to(tl.int32)
    ends = (exponents == 0) | (exponents == 255)
    factors = (exponents << 23 | ends.to(tl.int32) << 22).to(tl.float32, bitcast=True)
    codes = codes.to(tl.uint16)
    both = tl.join(widen_e2m1(codes, factors, DTYPE), widen_e2m1(codes >> 4, factors, DTYPE))
    return both.reshape(weight_rows.shape[0], BLOCK_K)

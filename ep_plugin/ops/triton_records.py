"""One step of some rows of INT4 or NVFP4 weights, whose scales are the records of ops/records.py.

Tensors here are [row, block, byte].
"""

import triton
import triton.language as tl

from ep_plugin import abi
from ep_plugin.ops.triton_mxfp4 import cut_to, load_blocks

PANEL, STEP = tl.constexpr(abi.RECORD_ROWS), tl.constexpr(abi.STEP_COLS)
INT4_BLOCK, NVFP4_BLOCK = tl.constexpr(abi.GROUP_COLS), tl.constexpr(abi.NVFP4_BLOCK)


@triton.jit
def _widen_e2m1(codes: tl.tensor, factors: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The low nibbles times `factors`. Placed in an FP16, an e2m1 code is worth 2^-14 of itself."""
    halves = ((codes & 7) << 9 | (codes & 8) << 12).to(tl.float16, bitcast=True)
    return cut_to((halves * 16384.0).to(tl.float32) * factors, DTYPE)


@triton.jit
def load_records(
    weight_rows: tl.tensor,
    scales: tl.tensor,
    step_stride: tl.tensor,
    rows: tl.tensor,
    step: tl.tensor,
    cols: tl.tensor,
    RECORD: tl.constexpr,
    E2M1: tl.constexpr,
    RAGGED: tl.constexpr,
    BLOCK_K: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """[rows, BLOCK_K], from one expert's `scales`. INT4 is rounded to DTYPE. NVFP4 comes without
    its rows' factors: in BF16 if that is DTYPE, and else in FP32."""
    BLOCK: tl.constexpr = NVFP4_BLOCK if E2M1 else INT4_BLOCK
    count = cols // BLOCK
    blocks = step * (BLOCK_K // BLOCK) + tl.arange(0, BLOCK_K // BLOCK)[None, :, None]
    # By rows, since a load is no wider than the last dimension, and NVFP4's blocks have 8 bytes.
    places = step * (BLOCK_K // 2) + tl.arange(0, BLOCK_K // 2)[None, :]
    codes = load_blocks(weight_rows[:, None] + places, places, count * (BLOCK // 2), RAGGED)
    codes = codes.reshape(rows.shape[0], BLOCK_K // BLOCK, BLOCK // 2).to(tl.uint16)
    rows, within = rows[:, None, None], blocks % (STEP // BLOCK)
    steps = scales + blocks // (STEP // BLOCK) * step_stride

    if E2M1:
        # Placed in an FP16, an e4m3 is worth 2^-8 of itself.
        bits = load_blocks(steps + rows * RECORD + within, blocks, count, RAGGED).to(tl.uint16)
        halves = ((bits & 127) << 7 | (bits & 128) << 8).to(tl.float16, bitcast=True)
        factors = (halves * 256.0).to(tl.float32)
        low, high = _widen_e2m1(codes, factors, DTYPE), _widen_e2m1(codes >> 4, factors, DTYPE)
    else:
        COUNT: tl.constexpr = RECORD // 3 if RECORD % 3 == 0 else RECORD // 2
        panels = steps + rows // PANEL * (PANEL * RECORD // 2)
        index = rows % PANEL * COUNT + within * COUNT // (STEP // BLOCK)
        factors = load_blocks(panels + index, blocks, count, RAGGED).to(tl.float32)
        if RECORD % 3 == 0:
            points = (panels + PANEL * COUNT).to(tl.pointer_type(tl.uint8)) + index
            zeros = load_blocks(points, blocks, count, RAGGED).to(tl.float32)
        else:
            zeros = 8.0
        low = (((codes & 15).to(tl.float32) - zeros) * factors).to(DTYPE)
        high = (((codes >> 4).to(tl.float32) - zeros) * factors).to(DTYPE)
    return tl.join(low, high).reshape(weight_rows.shape[0], BLOCK_K)

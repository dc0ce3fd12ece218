"""One step of some rows of INT4 or NVFP4 weights, whose scales are the records of ops/records.py.

Tensors here are [row, block, byte].
"""

import triton
import triton.language as tl

from ep_plugin import abi
from ep_plugin.ops.triton_mxfp4 import widen_e2m1

PANEL, STEP = tl.constexpr(abi.RECORD_ROWS), tl.constexpr(abi.STEP_COLS)
INT4_BLOCK, NVFP4_BLOCK = tl.constexpr(abi.GROUP_COLS), tl.constexpr(abi.NVFP4_BLOCK)


@triton.jit
def _load(
    places: tl.tensor, blocks: tl.tensor, BLOCKS: tl.constexpr, RAGGED: tl.constexpr
) -> tl.tensor:
    return tl.load(places, mask=blocks < BLOCKS, other=0) if RAGGED else tl.load(places)


@triton.jit
def load_records(
    weight_rows: tl.tensor,
    scales: tl.tensor,
    step_stride: tl.tensor,
    rows: tl.tensor,
    step: tl.tensor,
    RECORD: tl.constexpr,
    E2M1: tl.constexpr,
    COLS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """[rows, BLOCK_K], from one expert's `scales`. NVFP4 comes as load_mxfp4() gives it, and
    without its rows' factors. INT4 is rounded to DTYPE."""
    BLOCK: tl.constexpr = NVFP4_BLOCK if E2M1 else INT4_BLOCK
    BLOCKS: tl.constexpr = COLS // BLOCK
    RAGGED: tl.constexpr = COLS % BLOCK_K != 0
    blocks = step * (BLOCK_K // BLOCK) + tl.arange(0, BLOCK_K // BLOCK)[None, :, None]
    places = blocks * (BLOCK // 2) + tl.arange(0, BLOCK // 2)[None, None, :]
    codes = _load(weight_rows[:, None, None] + places, blocks, BLOCKS, RAGGED).to(tl.uint16)
    rows, within = rows[:, None, None], blocks % (STEP // BLOCK)
    steps = scales + blocks // (STEP // BLOCK) * step_stride

    if E2M1:
        # Placed in an FP16, an e4m3 is worth 2^-8 of itself.
        bits = _load(steps + rows * RECORD + within, blocks, BLOCKS, RAGGED).to(tl.uint16)
        halves = ((bits & 127) << 7 | (bits & 128) << 8).to(tl.float16, bitcast=True)
        factors = (halves * 256.0).to(tl.float32)
        low, high = widen_e2m1(codes, factors, DTYPE), widen_e2m1(codes >> 4, factors, DTYPE)
    else:
        COUNT: tl.constexpr = RECORD // 3 if RECORD % 3 == 0 else RECORD // 2
        panels = steps + rows // PANEL * (PANEL * RECORD // 2)
        index = rows % PANEL * COUNT + within * COUNT // (STEP // BLOCK)
        factors = _load(panels + index, blocks, BLOCKS, RAGGED).to(tl.float32)
        if RECORD % 3 == 0:
            points = (panels + PANEL * COUNT).to(tl.pointer_type(tl.uint8)) + index
            zeros = _load(points, blocks, BLOCKS, RAGGED).to(tl.float32)
        else:
            zeros = 8.0
        low = (((codes & 15).to(tl.float32) - zeros) * factors).to(DTYPE)
        high = (((codes >> 4).to(tl.float32) - zeros) * factors).to(DTYPE)
    return tl.join(low, high).reshape(weight_rows.shape[0], BLOCK_K)

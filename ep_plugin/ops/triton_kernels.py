"""The Triton kernels: FP8 quantization, and the grouped matmul over tiles of sorted pairs.

No kernel is specialized on a token count, so a few warm-up calls compile all that serving reaches.
"""

import triton
import triton.language as tl

from ep_plugin import abi
from ep_plugin.ops.triton_gguf import PANEL, load_step
from ep_plugin.ops.triton_mxfp4 import load_mxfp4
from ep_plugin.ops.triton_records import load_records

FP8_BLOCK = tl.constexpr(abi.FP8_BLOCK)
FP8_MIN_AMAX = tl.constexpr(abi.FP8_MIN_AMAX)
MXFP4_BLOCK = tl.constexpr(abi.MXFP4_BLOCK)
TILE_WORDS = tl.constexpr(abi.TILE_WORDS)


@triton.jit(do_not_specialize=["num_rows"])
def quantize_kernel(
    x: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    num_live: tl.tensor,
    num_rows: tl.tensor,
    COLS: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    INVERSE_MAX: tl.constexpr,  # of the encoding of `out`
) -> None:
    GROUPS: tl.constexpr = (COLS + FP8_BLOCK - 1) // FP8_BLOCK
    if num_live is not None:
        num_rows = tl.load(num_live)
    first = tl.program_id(0) * BLOCK_GROUPS
    if first >= num_rows * GROUPS:
        return
    groups = first + tl.arange(0, BLOCK_GROUPS)
    live = groups < num_rows * GROUPS
    cols = (groups % GROUPS)[:, None] * FP8_BLOCK + tl.arange(0, FP8_BLOCK)[None, :]
    offsets = (groups // GROUPS).to(tl.int64)[:, None] * COLS + cols
    mask = live[:, None]
    if GROUPS * FP8_BLOCK != COLS:
        mask = mask & (cols < COLS)

    values = tl.load(x + offsets, mask=mask, other=0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), axis=1), FP8_MIN_AMAX) * INVERSE_MAX
    # No clamp: the largest quotient rounds to the largest code, and a NaN must stay one.
    quantized = tl.math.div_rn(values, scale[:, None])
    tl.store(out + offsets, quantized.to(out.dtype.element_ty), mask=mask)
    tl.store(scales + groups, scale, mask=live)


@triton.jit
def _load_inputs(
    x: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    step: tl.tensor,
    COLS: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A [pairs, BLOCK_K] tile, and the scale of each of its rows (used only for FP8)."""
    cols = step * BLOCK_K + tl.arange(0, BLOCK_K)
    mask = live[:, None]
    if COLS % BLOCK_K != 0:
        mask = mask & (cols < COLS)[None, :]
    tile = tl.load(x + rows[:, None] * COLS + cols[None, :], mask=mask, other=0.0)
    if scales is not None:
        groups: tl.constexpr = (COLS + FP8_BLOCK - 1) // FP8_BLOCK
        scale = tl.load(scales + rows * groups + step, mask=live, other=0.0)
    else:
        scale = tl.full(rows.shape, 1.0, tl.float32)
    return tile, scale


@triton.jit
def _row_starts(
    matrix: tl.tensor, row_stride: tl.tensor, rows: tl.tensor, BITS: tl.constexpr
) -> tl.tensor:
    """For packed weights the stride is a panel's, and so is the start."""
    return matrix + (rows if BITS is None else rows // PANEL).to(tl.int64) * row_stride


@triton.jit
def _scale_offsets(
    first_row: tl.tensor,
    rows: tl.tensor,
    COLS: tl.constexpr,
    E2M1: tl.constexpr,
    RECORD: tl.constexpr,
) -> tl.tensor:
    """Within an expert's scales: of each row for MXFP4, and of the one block row for FP8."""
    if RECORD is not None:
        offsets = 0  # load_records() finds the rows
    elif E2M1:
        offsets = rows * (COLS // MXFP4_BLOCK)
    else:
        offsets = first_row // FP8_BLOCK * ((COLS + FP8_BLOCK - 1) // FP8_BLOCK)
    return offsets


@triton.jit
def _row_factors(scales: tl.tensor, rows: tl.tensor, RECORD: tl.constexpr) -> tl.tensor:
    """From one expert's. Where there are records, they are given as bytes."""
    places = scales + (rows if RECORD is None else rows * RECORD)
    return tl.load(places.to(tl.pointer_type(tl.float32)))


@triton.jit
def _accumulate(
    total: tl.tensor,
    x: tl.tensor,
    x_scale: tl.tensor,
    weight_rows: tl.tensor,
    rows: tl.tensor,
    weight_scales: tl.tensor,
    scale_offset: tl.tensor,
    step_stride: tl.tensor,
    step: tl.tensor,
    BITS: tl.constexpr,
    SCALES: tl.constexpr,
    E2M1: tl.constexpr,
    RECORD: tl.constexpr,
    COLS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    """Adds one step's products to `total`: [pairs, features], or the reverse if TRANSPOSED."""
    cols = step * BLOCK_K + tl.arange(0, BLOCK_K)
    if BITS is not None:
        if x.dtype == tl.float32:
            x = x.to(tl.bfloat16)
        STEPS: tl.constexpr = (COLS + BLOCK_K - 1) // BLOCK_K
        w = load_step(weight_rows, rows % PANEL, weight_scales, step, STEPS, BITS, SCALES, x.dtype)
    elif RECORD is not None:
        w = load_records(
            weight_rows, weight_scales + scale_offset, step_stride, rows, step,
            RECORD, E2M1, COLS, BLOCK_K, x.dtype,
        )  # fmt: skip
    elif E2M1:
        w = load_mxfp4(weight_rows, weight_scales + scale_offset, step, COLS, BLOCK_K, x.dtype)
    elif COLS % BLOCK_K != 0:
        w = tl.load(weight_rows[:, None] + cols[None, :], mask=(cols < COLS)[None, :], other=0.0)
    else:
        w = tl.load(weight_rows[:, None] + cols[None, :])
    if w.dtype != x.dtype:
        w, x = w.to(tl.float32), x.to(tl.float32)
    if TRANSPOSED:
        left, right = w, tl.trans(x)
    else:
        left, right = x, tl.trans(w)

    if x.dtype.is_fp8():
        scale = x_scale
        if weight_scales is not None:
            scale *= tl.load(weight_scales + scale_offset + step)
        total += tl.dot(left, right) * tl.expand_dims(scale, 0 if TRANSPOSED else 1)
    else:
        total = tl.dot(left, right, total, input_precision="ieee")
    return total


@triton.jit(do_not_specialize_on_alignment=["pair_weights"])
def grouped_matmul_kernel(
    # The matrix, or the gate, with its input. The input has scales for FP8, and the matrix for FP8
    # and for MXFP4, whose codes are E2M1. For GGUF, BITS and SCALES are a packed.Layout's pieces
    # and scheme, and any codebook takes the place of the scales.
    # RECORD is the size of those of INT4 or NVFP4.
    x: tl.tensor,
    x_scales: tl.tensor,
    w: tl.tensor,
    w_scales: tl.tensor,
    w_row_scales: tl.tensor,  # or None; they cover whole rows, so they are applied last
    w_expert_stride: tl.tensor,
    w_row_stride: tl.tensor,
    w_scales_expert_stride: tl.tensor,
    w_scales_step_stride: tl.tensor,
    W_BITS: tl.constexpr,
    W_SCALES: tl.constexpr,
    W_E2M1: tl.constexpr,
    W_RECORD: tl.constexpr,
    # None, or the up matrix of a SwiGLU. Its input is None where it is the gate's.
    up_x: tl.tensor,
    up_x_scales: tl.tensor,
    up: tl.tensor,
    up_scales: tl.tensor,
    up_row_scales: tl.tensor,
    up_expert_stride: tl.tensor,
    up_row_stride: tl.tensor,
    up_scales_expert_stride: tl.tensor,
    up_scales_step_stride: tl.tensor,
    UP_BITS: tl.constexpr,
    UP_SCALES: tl.constexpr,
    UP_E2M1: tl.constexpr,
    UP_RECORD: tl.constexpr,
    swiglu_limit: tl.tensor,
    out: tl.tensor,
    pair_weights: tl.tensor,
    grouped_pairs: tl.tensor,
    tiles: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    PAIRS_PER_INPUT: tl.constexpr,  # pair p reads row p // this; zero if x is in grouped order
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:
    # Neighbouring programs share a tile's inputs, neighbouring tiles an expert's weights, and the
    # empty tiles come last.
    FEATURE_BLOCKS: tl.constexpr = (ROWS + BLOCK_N - 1) // BLOCK_N
    tile = tiles + tl.program_id(0) // FEATURE_BLOCKS * TILE_WORDS
    expert, first_row, num_rows = tl.load(tile).to(tl.int64), tl.load(tile + 1), tl.load(tile + 2)
    if num_rows == 0:
        return
    live = tl.arange(0, BLOCK_M) < num_rows
    positions = first_row.to(tl.int64) + tl.arange(0, BLOCK_M)
    pairs = tl.load(grouped_pairs + positions, mask=live, other=0).to(tl.int64)
    x_rows = positions if PAIRS_PER_INPUT == 0 else pairs // PAIRS_PER_INPUT

    first_feature = tl.program_id(0) % FEATURE_BLOCKS * BLOCK_N
    features = first_feature + tl.arange(0, BLOCK_N)
    # Features past the edge read the last row again, and are not stored.
    read = features if ROWS % BLOCK_N == 0 else tl.minimum(features, ROWS - 1)
    STEPS: tl.constexpr = (COLS + BLOCK_K - 1) // BLOCK_K

    w_rows = _row_starts(w + expert * w_expert_stride, w_row_stride, read, W_BITS)
    # FP8 has BLOCK_K = 128 and BLOCK_N <= 128.
    w_scale_offset = expert * w_scales_expert_stride
    w_scale_offset += _scale_offsets(first_feature, read, COLS, W_E2M1, W_RECORD)
    SHAPE: tl.constexpr = (BLOCK_N, BLOCK_M) if TRANSPOSED else (BLOCK_M, BLOCK_N)
    total = tl.zeros(SHAPE, tl.float32)
    if up is not None:
        up_rows = _row_starts(up + expert * up_expert_stride, up_row_stride, read, UP_BITS)
        up_scale_offset = _scale_offsets(first_feature, read, COLS, UP_E2M1, UP_RECORD)
        up_scale_offset += expert * up_scales_expert_stride
        up_total = tl.zeros(SHAPE, tl.float32)

    for step in range(STEPS):
        inputs, scale = _load_inputs(x, x_scales, x_rows, live, step, COLS, BLOCK_K)
        total = _accumulate(
            total, inputs, scale, w_rows, read, w_scales, w_scale_offset,
            w_scales_step_stride, step,
            W_BITS, W_SCALES, W_E2M1, W_RECORD, COLS, BLOCK_K, TRANSPOSED,
        )  # fmt: skip
        if up is not None:
            if up_x is not None:
                inputs, scale = _load_inputs(up_x, up_x_scales, x_rows, live, step, COLS, BLOCK_K)
            up_total = _accumulate(
                up_total, inputs, scale, up_rows, read, up_scales, up_scale_offset,
                up_scales_step_stride, step,
                UP_BITS, UP_SCALES, UP_E2M1, UP_RECORD, COLS, BLOCK_K, TRANSPOSED,
            )  # fmt: skip

    if w_row_scales is not None:
        of_rows = _row_factors(w_row_scales + expert * w_scales_expert_stride, read, W_RECORD)
        total *= tl.expand_dims(of_rows, 1 if TRANSPOSED else 0)
    if up_row_scales is not None:
        of_rows = _row_factors(up_row_scales + expert * up_scales_expert_stride, read, UP_RECORD)
        up_total *= tl.expand_dims(of_rows, 1 if TRANSPOSED else 0)
    if up is not None:
        if swiglu_limit is not None:
            total = tl.where(total > swiglu_limit, swiglu_limit, total)
            up_total = tl.where(up_total > swiglu_limit, swiglu_limit, up_total)
            up_total = tl.where(up_total < -swiglu_limit, -swiglu_limit, up_total)
        total = total * tl.sigmoid(total) * up_total
    if TRANSPOSED:
        total = tl.trans(total)
    if pair_weights is not None:
        total *= tl.load(pair_weights + pairs, mask=live, other=0.0)[:, None]

    # SwiGLU's result stays in grouped order, for the down matrix to read.
    out_rows = pairs if up is None else positions
    mask = live[:, None]
    if ROWS % BLOCK_N != 0:
        mask = mask & (features < ROWS)[None, :]
    result = total.to(out.dtype.element_ty)
    tl.store(out + out_rows[:, None] * ROWS + features[None, :], result, mask=mask)

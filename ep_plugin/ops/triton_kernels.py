"""The Triton kernel of the grouped matmul over tiles of sorted pairs.

It is specialized neither on a token count nor on a matrix's size. So a few warm-up calls compile
all that serving reaches, and what the compiler reports of a tile holds for every model.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ep_plugin import abi
from ep_plugin.ops.triton_fp8 import quantize
from ep_plugin.ops.triton_gguf import PANEL, load_step
from ep_plugin.ops.triton_mxfp4 import in_register_order, load_mxfp4, multiply_scaled
from ep_plugin.ops.triton_records import load_records

FP8_BLOCK = tl.constexpr(abi.FP8_BLOCK)
MXFP4_BLOCK = tl.constexpr(abi.MXFP4_BLOCK)
TILE_WORDS = tl.constexpr(abi.TILE_WORDS)
FEW_PAIRS = tl.constexpr(32)  # of a tile; up to this many, its inputs pass through registers anyway


class Factors(NamedTuple):
    """A matrix and its input. The input has scales for FP8, and the matrix for FP8 and for MXFP4,
    whose codes are E2M1 and come in words. For GGUF, BITS and SCHEME are those of a packed.Layout,
    any codebook takes the place of the scales, and `row_stride` is a panel's."""

    x: tl.tensor  # None in the second matrix, where it is the first one's
    x_scales: tl.tensor
    w: tl.tensor
    scales: tl.tensor
    row_scales: tl.tensor  # or None; they cover whole rows, so they are applied last
    expert_stride: tl.tensor
    row_stride: tl.tensor
    scales_expert_stride: tl.tensor
    scales_step_stride: tl.tensor
    BITS: tl.constexpr
    SCHEME: tl.constexpr
    E2M1: tl.constexpr
    RECORD: tl.constexpr  # the size of those of INT4 or NVFP4


class Results(NamedTuple):
    out: tl.tensor
    scales: tl.tensor  # or None; with them, `out` is FP8 and a tile has FP8_BLOCK features
    pair_weights: tl.tensor
    swiglu_limit: tl.tensor
    SWIGLU: tl.constexpr  # else any second matrix gives the BLOCK_N features after the first one's


class Blocking(NamedTuple):
    BLOCK_N: tl.constexpr
    BLOCK_K: tl.constexpr
    PAIRED: tl.constexpr  # whether there is a second matrix
    RAGGED_ROWS: tl.constexpr  # whether the matrix ends within a block
    RAGGED_COLS: tl.constexpr
    SPANS: tl.constexpr  # whether a program has several blocks of features, one after another
    HUGE: tl.constexpr  # whether offsets into x need 64 bits
    BF16_MATH: tl.constexpr  # whether the GPU multiplies in BF16
    SCALED_FP4: tl.constexpr  # whether it takes MXFP4 as it is. Then the codes come in bytes


@triton.jit
def _load_inputs(
    x: tl.tensor, rows: tl.tensor, live: tl.tensor, step: tl.tensor, cols: tl.tensor, B: Blocking
) -> tl.tensor:
    places, mask = tl.arange(0, B.BLOCK_K)[None, :], live[:, None]
    if B.RAGGED_COLS:
        mask = mask & (places < cols - step * B.BLOCK_K)
    return tl.load(x + step * B.BLOCK_K + (rows[:, None] * cols + places), mask=mask, other=0.0)


@triton.jit
def _feature_places(first: tl.tensor, rows: tl.tensor, B: Blocking) -> tl.tensor:
    """From `first`. Features past the edge read the last row again, and are not stored."""
    places = tl.arange(0, B.BLOCK_N)
    return tl.minimum(places, rows - 1 - first) if B.RAGGED_ROWS else places


@triton.jit
def _mxfp4_scales(
    of: Factors, expert: tl.tensor, first: tl.tensor, size: tl.tuple, B: Blocking
) -> tuple[tl.tensor, tl.tensor]:
    """Those of row `first`, and how many a row has."""
    _, cols, steps = size
    # As a product, the compiler sees how the scales are aligned.
    blocks = cols // MXFP4_BLOCK if B.RAGGED_COLS else steps * (B.BLOCK_K // MXFP4_BLOCK)
    return of.scales + expert * of.scales_expert_stride + first * blocks, blocks


@triton.jit
def _load_weights(
    of: Factors,
    expert: tl.tensor,
    first: tl.tensor,
    step: tl.tensor,
    size: tl.tuple,
    DTYPE: tl.constexpr,
    B: Blocking,
) -> tl.tensor:
    """[BLOCK_N, BLOCK_K]. Large offsets go into one base, so each thread's stay at 32 bits."""
    rows, cols, steps = size
    places, w = _feature_places(first, rows, B), of.w + expert * of.expert_stride
    own_rows = w + first.to(tl.int64) * of.row_stride
    if of.BITS is not None:
        panels = w + ((first + places) // PANEL).to(tl.int64) * of.row_stride
        in_panel = (first + places) % PANEL
        tile = load_step(
            panels, in_panel, of.scales, step, steps, of.BITS.value, of.SCHEME.value, DTYPE
        )
    elif of.RECORD is not None:
        tile = load_records(
            own_rows + places * of.row_stride, of.scales + expert * of.scales_expert_stride,
            of.scales_step_stride, first + places, step, cols,
            of.RECORD, of.E2M1, B.RAGGED_COLS, B.BLOCK_K, DTYPE,
        )  # fmt: skip
    elif of.E2M1:
        scales, blocks = _mxfp4_scales(of, expert, first, size, B)
        tile = load_mxfp4(
            own_rows, of.row_stride, scales, places, step, blocks,
            B.BLOCK_K, B.RAGGED_COLS, DTYPE, B.BF16_MATH,
        )  # fmt: skip
    else:
        within = tl.arange(0, B.BLOCK_K)[None, :]
        pointers = own_rows + step * B.BLOCK_K + (places[:, None] * of.row_stride + within)
        if B.RAGGED_COLS:
            tile = tl.load(pointers, mask=within < cols - step * B.BLOCK_K, other=0.0)
        else:
            tile = tl.load(pointers)
    return tile


@triton.jit
def _load_fp8_scales(
    of: Factors,
    x_scales: tl.tensor,
    expert: tl.tensor,
    x_rows: tl.tensor,
    first: tl.tensor,
    step: tl.tensor,
    size: tl.tuple,
) -> tuple[tl.tensor, tl.tensor]:
    """Each pair's and the weights', for a step of FP8_BLOCK columns. Ones without FP8."""
    rows, _, steps = size
    of_pairs, of_weights = 1.0, 1.0
    if x_scales is not None:
        of_pairs = tl.load(x_scales + x_rows * steps + step)
        if of.scales is not None and not of.E2M1:
            place = tl.minimum(first, rows - 1) // FP8_BLOCK * steps + step
            of_weights = tl.load(of.scales + expert * of.scales_expert_stride + place)
    return of_pairs, of_weights


@triton.jit
def _accumulate(
    total: tl.tensor,
    x: tl.tensor,
    scales: tl.tuple,
    of: Factors,
    expert: tl.tensor,
    first: tl.tensor,
    step: tl.tensor,
    size: tl.tuple,
    B: Blocking,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    """Adds one step's products to `total`: [pairs, features], or the reverse if TRANSPOSED."""
    start = None if x.dtype.is_fp8() else total  # a step of FP8 has scales of its own
    if B.SCALED_FP4 and of.E2M1 and of.RECORD is None:
        exponents, blocks = _mxfp4_scales(of, expert, first, size, B)
        sums = multiply_scaled(
            start, x, of.w + expert * of.expert_stride + first.to(tl.int64) * of.row_stride,
            of.row_stride, exponents, _feature_places(first, size[0], B), step, blocks,
            B.RAGGED_COLS, TRANSPOSED,
        )  # fmt: skip
    else:
        if of.BITS is not None and x.dtype == tl.float32:
            x = x.to(tl.bfloat16)
        w = _load_weights(of, expert, first, step, size, x.dtype, B)
        if of.E2M1 and of.RECORD is None and x.shape[0] <= FEW_PAIRS and B.BLOCK_K >= 128:
            w, x = in_register_order(w), in_register_order(x)
        if w.dtype != x.dtype:
            w, x = w.to(tl.float32), x.to(tl.float32)
        if TRANSPOSED:
            left, right = w, tl.trans(x)
        else:
            left, right = x, tl.trans(w)
        if x.dtype.is_fp8():
            sums = tl.dot(left, right)
        else:
            sums = tl.dot(left, right, start, input_precision="ieee")
    if x.dtype.is_fp8():
        sums = total + sums * tl.expand_dims(scales[0] * scales[1], 0 if TRANSPOSED else 1)
    return sums


@triton.jit
def _apply_row_scales(
    total: tl.tensor,
    of: Factors,
    expert: tl.tensor,
    first: tl.tensor,
    rows: tl.tensor,
    B: Blocking,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    """Where there are records, the scales are given as bytes."""
    if of.row_scales is not None:
        features = first + _feature_places(first, rows, B)
        places = of.row_scales + expert * of.scales_expert_stride
        places += features if of.RECORD is None else features * of.RECORD
        factors = tl.load(places.to(tl.pointer_type(tl.float32)))
        total *= tl.expand_dims(factors, 1 if TRANSPOSED else 0)
    return total


@triton.jit
def _swiglu(gate: tl.tensor, up: tl.tensor, limit: tl.tensor) -> tl.tensor:
    if limit is not None:  # a NaN passes these
        gate = tl.where(gate > limit, limit, gate)
        up = tl.where(up > limit, limit, up)
        up = tl.where(up < -limit, -limit, up)
    # The sigmoid is this squared, in a third of the instructions of a quotient.
    root = tl.rsqrt(1.0 + tl.exp2(gate * -1.4426950408889634))
    return gate * root * root * up


@triton.jit
def _store(
    total: tl.tensor,
    to: Results,
    pairs: tl.tuple,
    first: tl.tensor,
    rows: tl.tensor,
    B: Blocking,
    TRANSPOSED: tl.constexpr,
) -> None:
    out_rows, live, weights = pairs
    out_rows = out_rows.to(tl.int64)
    if TRANSPOSED:
        total = tl.trans(total)
    if to.pair_weights is not None:
        total *= weights[:, None]
    if to.scales is not None:  # the bits that quantize_kernel would make of BF16
        total, scales = quantize(total.to(tl.bfloat16), to.out.dtype.element_ty)
        groups = tl.cdiv(rows, FP8_BLOCK)
        tl.store(to.scales + out_rows * groups + first // FP8_BLOCK, scales, mask=live)
    places, mask = tl.arange(0, B.BLOCK_N)[None, :], live[:, None]
    if B.RAGGED_ROWS:
        mask = mask & (places < rows - first)
    result = total.to(to.out.dtype.element_ty)
    tl.store(to.out + first + (out_rows[:, None] * rows + places), result, mask=mask)


@triton.jit
def _finish(
    totals: tl.tuple,
    a: Factors,
    b: Factors,
    to: Results,
    expert: tl.tensor,
    pairs: tl.tuple,
    firsts: tl.tuple,
    rows: tl.tensor,
    B: Blocking,
    TRANSPOSED: tl.constexpr,
) -> None:
    total = _apply_row_scales(totals[0], a, expert, firsts[0], rows, B, TRANSPOSED)
    if B.PAIRED:
        second = _apply_row_scales(totals[1], b, expert, firsts[1], rows, B, TRANSPOSED)
        if to.SWIGLU:
            total = _swiglu(total, second, to.swiglu_limit)
        else:
            _store(second, to, pairs, firsts[1], rows, B, TRANSPOSED)
    _store(total, to, pairs, firsts[0], rows, B, TRANSPOSED)


@triton.jit
def _place(
    index: tl.tensor, block: tl.tensor, steps: tl.tensor, SHIFT: tl.constexpr, B: Blocking
) -> tuple[tuple[tl.tensor, tl.tensor], tl.tensor]:
    """The first feature of each matrix and the step, at that index of a program's loop."""
    if B.SPANS:
        block, index = block + index // steps, index % steps
    first = block * (B.BLOCK_N + SHIFT)
    return (first, first + SHIFT), index


@triton.jit
def _multiply_tile(
    a: Factors,
    b: Factors,
    to: Results,
    grouped_pairs: tl.tensor,
    tile: tl.tuple,
    share: tl.tuple,
    size: tl.tuple,
    per_input: tl.tensor,
    B: Blocking,
    BLOCK_M: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:
    """`share` is the program's first block of features, and how many it has."""
    expert, first_row, num_rows = tile
    block, num_blocks = share
    rows, cols, steps = size
    expert, live = expert.to(tl.int64), tl.arange(0, BLOCK_M) < num_rows
    positions = first_row + tl.minimum(tl.arange(0, BLOCK_M), num_rows - 1)
    numbers = tl.load(grouped_pairs + positions)
    x_rows = positions if per_input is None else numbers // per_input
    if B.HUGE:
        x_rows = x_rows.to(tl.int64)
    weights = 1.0 if to.pair_weights is None else tl.load(to.pair_weights + numbers)
    # SwiGLU's result stays in grouped order, for the down matrix to read.
    pairs = (positions if to.SWIGLU else numbers, live, weights)

    SHIFT: tl.constexpr = B.BLOCK_N if B.PAIRED and not to.SWIGLU else 0
    SHAPE: tl.constexpr = (B.BLOCK_N, BLOCK_M) if TRANSPOSED else (BLOCK_M, B.BLOCK_N)
    total, second = tl.zeros(SHAPE, tl.float32), tl.zeros(SHAPE, tl.float32)
    count = num_blocks * steps
    tl.assume(count > 0)
    # Triton loads ahead only what it multiplies, so the loop does that for the scales.
    start, _ = _place(0, block, steps, SHIFT, B)
    scales = _load_fp8_scales(a, a.x_scales, expert, x_rows, start[0], 0, size)
    b_scales = scales
    if B.PAIRED:
        b_x_scales = a.x_scales if b.x is None else b.x_scales
        b_scales = _load_fp8_scales(b, b_x_scales, expert, x_rows, start[1], 0, size)

    for index in range(count):
        firsts, step = _place(index, block, steps, SHIFT, B)
        nexts, next_step = _place(tl.minimum(index + 1, count - 1), block, steps, SHIFT, B)
        x = _load_inputs(a.x, x_rows, live, step, cols, B)
        later = _load_fp8_scales(a, a.x_scales, expert, x_rows, nexts[0], next_step, size)
        b_later = later
        if B.PAIRED:
            b_later = _load_fp8_scales(b, b_x_scales, expert, x_rows, nexts[1], next_step, size)
        total = _accumulate(total, x, scales, a, expert, firsts[0], step, size, B, TRANSPOSED)
        if B.PAIRED:
            if b.x is not None:
                x = _load_inputs(b.x, x_rows, live, step, cols, B)
            second = _accumulate(
                second, x, b_scales, b, expert, firsts[1], step, size, B, TRANSPOSED
            )
            b_scales = b_later
        scales = later
        if B.SPANS:  # noqa: SIM102
            if step == steps - 1:
                _finish((total, second), a, b, to, expert, pairs, firsts, rows, B, TRANSPOSED)
                total, second = tl.zeros(SHAPE, tl.float32), tl.zeros(SHAPE, tl.float32)
    if not B.SPANS:
        _finish((total, second), a, b, to, expert, pairs, start, rows, B, TRANSPOSED)


@triton.jit
def _load_tile(tiles: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, ...]:
    """Its expert, first row and number of rows."""
    tile = tiles + index * TILE_WORDS
    return tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)


@triton.jit(do_not_specialize=["per_input", "span"])
def grouped_matmul_kernel(
    a: Factors,
    b: Factors,  # or None
    to: Results,
    grouped_pairs: tl.tensor,
    num_live: tl.tensor,
    tiles: tl.tensor,
    per_input: tl.tensor,  # pair p reads row p // this; None if x is in grouped order
    rows: tl.tensor,
    cols: tl.tensor,
    span: tl.tensor,  # the blocks of features of a program
    B: Blocking,
    BLOCK_M: tl.constexpr,
    TAIL: tl.constexpr,  # a tile with no more pairs than these is multiplied as one of this size
    TRANSPOSED: tl.constexpr,
) -> None:
    # Neighbouring programs share a tile's inputs, and neighbouring tiles an expert's weights.
    FEATURES: tl.constexpr = 2 * B.BLOCK_N if B.PAIRED and not to.SWIGLU else B.BLOCK_N
    blocks = tl.cdiv(rows, FEATURES)
    programs = tl.cdiv(blocks, span) if B.SPANS else blocks  # of a tile
    own, block = tl.program_id(0) // programs, tl.program_id(0) % programs
    share = (block * span, tl.minimum(span, blocks - block * span)) if B.SPANS else (block, 1)
    size = (rows, cols, tl.cdiv(cols, B.BLOCK_K))
    num_tiles, stride = tl.load(num_live + 1), tl.num_programs(0) // programs
    tile = _load_tile(tiles, own)  # without waiting for their number
    # Moving the addresses out of this loop, which seldom repeats, would only take registers.
    for index in tl.range(own, num_tiles, stride, disable_licm=True):
        if TAIL > 0 and tile[2] <= TAIL:
            NARROW: tl.constexpr = TRANSPOSED or (TAIL < 64 and not a.E2M1)
            _multiply_tile(a, b, to, grouped_pairs, tile, share, size, per_input, B, TAIL, NARROW)
        else:
            _multiply_tile(
                a, b, to, grouped_pairs, tile, share, size, per_input, B, BLOCK_M, TRANSPOSED
            )
        tile = _load_tile(tiles, tl.minimum(index + stride, num_tiles - 1))

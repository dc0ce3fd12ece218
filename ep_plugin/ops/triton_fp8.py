"""The Triton kernel that rounds activations to FP8, with a scale for each 128 columns."""

import triton
import triton.language as tl

from ep_plugin import abi

BLOCK, MIN_AMAX = tl.constexpr(abi.FP8_BLOCK), tl.constexpr(abi.FP8_MIN_AMAX)


@triton.jit
def quantize(values: tl.tensor, ENCODING: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The codes of [groups, BLOCK] values, and the scale of each group."""
    values = values.to(tl.float32)
    inverse_max: tl.constexpr = 1 / 448 if ENCODING.is_fp8e4nv() else 1 / 240
    scales = tl.maximum(tl.max(tl.abs(values), axis=1), MIN_AMAX) * inverse_max
    # One correction makes the product with the reciprocal the correctly rounded quotient.
    inverses = tl.math.div_rn(1.0, scales)[:, None]
    rough = values * inverses
    quotients = tl.fma(tl.fma(rough, scales[:, None], values * -1.0) * -1.0, inverses, rough)
    # No clamp: the largest quotient rounds to the largest code, and a NaN must stay one.
    return quotients.to(ENCODING), scales


@triton.jit(do_not_specialize=["num_rows", "topk"])
def quantize_kernel(
    x: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    num_live: tl.tensor,  # or None; the rows from there on are skipped
    pair_expert: tl.tensor,  # or None; a row is skipped if all of its `topk` are negative
    num_rows: tl.tensor,
    topk: tl.tensor,
    COLS: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    SLOTS: tl.constexpr,  # a power of two, at least `topk`
) -> None:
    GROUPS: tl.constexpr = (COLS + BLOCK - 1) // BLOCK
    if num_live is not None:
        num_rows = tl.load(num_live)
    stride = tl.num_programs(0) * BLOCK_GROUPS
    for first in range(tl.program_id(0) * BLOCK_GROUPS, num_rows * GROUPS, stride):
        groups = first + tl.arange(0, BLOCK_GROUPS)
        rows, live = (groups // GROUPS).to(tl.int64)[:, None], groups < num_rows * GROUPS
        if pair_expert is not None:
            slots = tl.minimum(tl.arange(0, SLOTS), topk - 1)[None, :]
            experts = tl.load(pair_expert + rows * topk + slots, mask=live[:, None], other=-1)
            live = tl.max(experts, axis=1) >= 0
        cols = (groups % GROUPS)[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
        mask = live[:, None]
        if GROUPS * BLOCK != COLS:
            mask = mask & (cols < COLS)
        values = tl.load(x + rows * COLS + cols, mask=mask, other=0.0)
        codes, scale = quantize(values, out.dtype.element_ty)
        tl.store(out + rows * COLS + cols, codes, mask=mask)
        tl.store(scales + groups, scale, mask=live)

"""The kernel of ops/screen.py."""

import triton
import triton.language as tl


@triton.jit
def screen_kernel(
    ids: tl.tensor,
    names: tl.tensor,
    rows: tl.tensor,
    out: tl.tensor,
    weights: tl.tensor,
    fillers: tl.tensor,
    new_weights: tl.tensor,
    new_ids: tl.tensor,
    NUM_EXPERTS: tl.constexpr,
    TOPK: tl.constexpr,
    SLOTS: tl.constexpr,
    COLS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    slots = tl.arange(0, SLOTS)
    pairs = row * TOPK + slots
    expert = tl.load(ids + pairs, mask=slots < TOPK, other=-1)
    name = tl.load(names + expert, mask=(expert >= 0) & (expert < NUM_EXPERTS), other=-1)

    cols = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live = tl.max(name, axis=0) >= 0
    values = tl.load(rows + row * COLS + cols, mask=(cols < COLS) & live, other=0)
    tl.store(out + row * COLS + cols, values, mask=cols < COLS)

    if new_ids is not None:
        writes = (slots < TOPK) & (tl.program_id(1) == 0)
        filler = tl.load(fillers + slots, mask=writes, other=-1)
        weight = tl.load(weights + pairs, mask=writes & (name >= 0), other=0.0)
        tl.store(new_ids + pairs, tl.where(name >= 0, name, filler), mask=writes)
        tl.store(new_weights + pairs, weight, mask=writes)

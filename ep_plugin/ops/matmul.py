"""Ops over the Triton kernels. Triton is imported only when one runs."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from ep_plugin.abi import FP8_BLOCK, MXFP4_BLOCK, TILE_WORDS
from ep_plugin.ops import records
from ep_plugin.ops.codebooks import codebook
from ep_plugin.ops.library import address, kernel_op
from ep_plugin.ops.packed import GROUP, LAYOUTS, STEP
from ep_plugin.reference import FP8_TYPES


class Storage(NamedTuple):
    """How the kernel finds the weights of a format."""

    per_item: int = 1  # weights. Two are e2m1 codes
    scales: torch.dtype | None = None
    block: tuple[int, int] = (1, 1)  # rows and columns under a scale; 0 columns stand for all
    fp8_inputs: bool = False


STORAGE = {
    "dense": Storage(),
    "fp8_block": Storage(1, torch.float32, (FP8_BLOCK, FP8_BLOCK), fp8_inputs=True),
    "fp8_channel": Storage(1, torch.float32, (1, 0), fp8_inputs=True),
    "mxfp4": Storage(2, torch.uint8, (1, MXFP4_BLOCK)),
}
_PACKED, _RECORDS = Storage(block=(1, STEP)), Storage(2, block=(1, GROUP))


def num_blocks(size: int, block: int = FP8_BLOCK) -> int:
    return -(-size // block)


@kernel_op("out", "scales")
def quantize_fp8(x: Tensor, num_live: Tensor | None, out: Tensor, scales: Tensor) -> None:
    """x [rows, cols] to FP8, a scale for each 128 columns; only `num_live` rows if given."""
    from ep_plugin.ops.triton_kernels import quantize_kernel

    rows, cols = x.shape
    address("x", x, x.dtype, rows, cols)
    if out.dtype not in FP8_TYPES:
        raise ValueError(f"out must be float8_e4m3fn or float8_e4m3fnuz, not {out.dtype}")
    address("out", out, out.dtype, rows, cols)
    address("scales", scales, torch.float32, rows, num_blocks(cols))
    groups_per_program = 16
    quantize_kernel[(num_blocks(scales.numel(), groups_per_program),)](
        x, out, scales, num_live, rows,
        COLS=cols, BLOCK_GROUPS=groups_per_program, INVERSE_MAX=1 / torch.finfo(out.dtype).max,
    )  # fmt: skip


def to_fp8(x: Tensor, encoding: torch.dtype, num_live: Tensor | None) -> tuple[Tensor, Tensor]:
    codes, (rows, cols) = torch.empty_like(x, dtype=encoding), x.shape
    scales = x.new_empty((rows, num_blocks(cols)), dtype=torch.float32)
    quantize_fp8(x, num_live, codes, scales)
    return codes, scales


def _operands(
    factors: Sequence[Tensor | None], format: str | None, rows: int, cols: int, tiling: list[int]
) -> tuple[object, ...]:
    """One matrix and its input, as the kernel takes them."""
    x, x_scales, w, w_scales = factors or (None,) * 4
    if w is None or format is None:
        return (None, None, None, None, None, 0, 0, 0, 0, None, None, None, None)
    layout, (_, features, depth, *_) = LAYOUTS.get(format), tiling
    per_item, scales_dtype, block, fp8 = STORAGE.get(format, _PACKED if layout else _RECORDS)
    if x is not None:
        address("x", x, x.dtype, len(x), cols)
        if (x_scales is not None) != fp8 or (fp8 and x.dtype != w.dtype):
            raise ValueError("FP8 weights and FP8 inputs go together, in one encoding")
        if x_scales is not None:
            address("x_scales", x_scales, torch.float32, len(x), num_blocks(cols))
    step = FP8_BLOCK if fp8 else block[1]
    if (
        depth % step
        or ((fp8 or layout) and depth != step)
        or (block[0] > 1 and block[0] % features)
    ):
        raise ValueError(f"tiling {tiling} cuts across the blocks of {format} weights")
    if layout:
        layout.check(w, format, rows, cols)
        words = w.view(torch.int32)
        strides = (*words.stride()[:2], 0, 0)
        table = codebook(format, w.device)
        return (
            x,
            None,
            words,
            table,
            None,
            *strides,
            layout.pieces,
            int(layout.scheme),
            False,
            None,
        )
    width = cols // per_item
    if w.shape[1:] != (rows, width) or (width > 1 and w.stride(2) != 1):
        raise ValueError(f"the weights must be [experts, {rows}, {width}], with contiguous rows")
    if format in records.RECORDS and w_scales is not None:
        records.check(w_scales, format, len(w), rows, cols)
        is_e2m1, size = records.RECORDS[format].has_factors, records.record_bytes(w_scales)
        strides = w.stride(0), w.stride(1), w_scales.stride(0), w_scales.stride(2)
        of_rows = w_scales[:, :, -1] if is_e2m1 else None
        return (x, None, w, w_scales, of_rows, *strides, None, None, is_e2m1, size)
    if format in records.RECORDS or (w_scales is None) != (scales_dtype is None):
        raise ValueError("quantized weights have scales, and dense ones do not")
    if w_scales is not None and scales_dtype is not None:
        shape = num_blocks(rows, block[0]), num_blocks(cols, block[1] or cols)
        address("an expert's scales", w_scales[w.shape[0] - 1], scales_dtype, *shape)
    strides = w.stride(0), w.stride(1), 0 if w_scales is None else w_scales.stride(0), 0
    scales = (w_scales, None) if block[1] else (None, w_scales)
    return (x, x_scales, w, *scales, *strides, None, None, per_item == 2, None)


@kernel_op("out")
def grouped_matmul(
    out: Tensor,
    factors: list[Tensor | None],
    format: str,
    up: list[Tensor | None],
    up_format: str | None,
    groups: list[Tensor],
    pairs_per_input: int,
    tiling: list[int],
    pair_weights: Tensor | None,
    swiglu_limit: float | None,
) -> None:
    """`factors` are x, its scales, w [experts, rows, cols] and its scales. Each live pair's row of
    x is multiplied by its expert's w, which is packed if its format has codes of few bits.

    Pair p reads row p // pairs_per_input, or its grouped position if that is zero. Without `up`,
    it writes row p of out [pairs, rows], times its weight if there are `pair_weights`. With `up`,
    whose x is None where it is the same, w is the gate, and SwiGLU of the two goes to the pair's
    grouped position. `tiling` has the fields of tuning.settings.Tile.
    """
    from ep_plugin.ops.triton_kernels import grouped_matmul_kernel

    block_m, block_n, block_k, warps, stages, transposed = tiling
    x, (grouped_pairs, _, tiles) = cast(Tensor, factors[0]), groups
    num_pairs, rows, cols = len(grouped_pairs), out.shape[-1], x.shape[-1]
    address("out", out, out.dtype, num_pairs, rows)
    address("grouped_pairs", grouped_pairs, torch.int32, num_pairs)
    address("tiles", tiles, torch.int32, len(tiles), TILE_WORDS)
    if pair_weights is not None:
        address("pair_weights", pair_weights, torch.float32, num_pairs)
    if len(x) * max(pairs_per_input, 1) != num_pairs:
        raise ValueError("the inputs do not fit the pairs")

    grouped_matmul_kernel[(len(tiles) * num_blocks(rows, block_n),)](
        *_operands(factors, format, rows, cols, tiling),
        *_operands(up, up_format, rows, cols, tiling),
        swiglu_limit,
        out,
        pair_weights,
        grouped_pairs,
        tiles,
        ROWS=rows,
        COLS=cols,
        PAIRS_PER_INPUT=pairs_per_input,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        BLOCK_K=block_k,
        TRANSPOSED=bool(transposed),
        num_warps=warps,
        num_stages=stages,
    )

"""Ops over the Triton kernels. Triton is imported only when one runs."""

import torch
from torch import Tensor

from ep_plugin.ops.library import address, kernel_op
from ep_plugin.ops.packed import LAYOUTS, STEP, check_packed
from ep_plugin.ops.pairs import TILE_WORDS
from ep_plugin.reference import FP8_BLOCK, FP8_TYPES, MXFP4_BLOCK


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


def _operands(
    x: Tensor | None,
    x_scales: Tensor | None,
    w: Tensor | None,
    w_scales: Tensor | None,
    format: str | None,
    rows: int,
    cols: int,
) -> tuple[object, ...]:
    """One matrix and its input, as the kernel takes them."""
    if w is None:
        return (None, None, None, None, 0, 0, 0, None, None)
    if x is not None:
        address("x", x, x.dtype, len(x), cols)
        fp8 = format == "fp8_block"
        if (x_scales is not None) != fp8 or (fp8 and x.dtype != w.dtype):
            raise ValueError("FP8 weights and FP8 inputs go together, in one encoding")
        if x_scales is not None:
            address("x_scales", x_scales, torch.float32, len(x), num_blocks(cols))
    if format in LAYOUTS:
        check_packed(w, format, rows, cols)
        words, (bits, scales, *_) = w.view(torch.int32), LAYOUTS[format]
        return (x, None, words, None, words.stride(0), words.stride(1), 0, bits, int(scales))
    width = cols // 2 if format == "mxfp4" else cols
    if w.shape[1:] != (rows, width) or (width > 1 and w.stride(2) != 1):
        raise ValueError(f"the weights must be [experts, {rows}, {width}], with contiguous rows")
    if (w_scales is None) != (format == "dense"):
        raise ValueError("FP8 and MXFP4 weights have scales, and dense ones do not")
    if w_scales is not None:
        name, last = "an expert's scales", w_scales[len(w) - 1]
        if format == "mxfp4":
            address(name, last, torch.uint8, rows, num_blocks(cols, MXFP4_BLOCK))
        else:
            address(name, last, torch.float32, num_blocks(rows), num_blocks(cols))
    scales_stride = 0 if w_scales is None else w_scales.stride(0)
    return (x, x_scales, w, w_scales, w.stride(0), w.stride(1), scales_stride, None, None)


@kernel_op("out")
def grouped_matmul(
    x: Tensor,
    x_scales: Tensor | None,
    w: Tensor,
    w_scales: Tensor | None,
    format: str,
    up_x: Tensor | None,
    up_x_scales: Tensor | None,
    up: Tensor | None,
    up_scales: Tensor | None,
    up_format: str | None,
    swiglu_limit: float | None,
    pair_weights: Tensor | None,
    grouped_pairs: Tensor,
    tiles: Tensor,
    pairs_per_input: int,
    tiling: list[int],
    out: Tensor,
) -> None:
    """Multiplies each live pair's row of x by its expert's w [experts, rows, cols], which is packed
    if its format is GGUF or MXFP4.

    Pair p reads row p // pairs_per_input, or its grouped position if that is zero. Without `up`,
    it writes row p of out [pairs, rows], times its weight if there are `pair_weights`. With `up`,
    w is the gate, and SwiGLU of the two goes to the pair's grouped position. `tiling` has the
    fields of experts.tilings.Tiling.
    """
    from ep_plugin.ops.triton_kernels import grouped_matmul_kernel

    block_m, block_n, block_k, warps, stages, transposed = tiling
    num_pairs, rows, cols = len(grouped_pairs), out.shape[-1], x.shape[-1]
    address("out", out, out.dtype, num_pairs, rows)
    address("grouped_pairs", grouped_pairs, torch.int32, num_pairs)
    address("tiles", tiles, torch.int32, len(tiles), TILE_WORDS)
    if pair_weights is not None:
        address("pair_weights", pair_weights, torch.float32, num_pairs)
    if len(x) * max(pairs_per_input, 1) != num_pairs or (up is not None and len(up) != len(w)):
        raise ValueError("the inputs or the up matrix do not fit the pairs and the matrix")
    if "mxfp4" in (format, up_format) and block_k % MXFP4_BLOCK:
        raise ValueError(f"tiling {tiling} cuts across MXFP4 blocks")
    if "fp8_block" in (format, up_format) and (block_k != FP8_BLOCK or FP8_BLOCK % block_n):
        raise ValueError(f"tiling {tiling} cuts across FP8 blocks")
    if (format in LAYOUTS or up_format in LAYOUTS) and block_k != STEP:
        raise ValueError(f"tiling {tiling} cuts across the steps of packed weights")

    grouped_matmul_kernel[(len(tiles) * num_blocks(rows, block_n),)](
        *_operands(x, x_scales, w, w_scales, format, rows, cols),
        *_operands(up_x, up_x_scales, up, up_scales, up_format, rows, cols),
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

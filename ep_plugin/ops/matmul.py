"""Ops over the Triton kernels. Triton is imported only when one runs."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, cast

import torch
from torch import Tensor

from ep_plugin.abi import FP8_BLOCK, MXFP4_BLOCK, TILE_WORDS
from ep_plugin.ops import records
from ep_plugin.ops.codebooks import codebook
from ep_plugin.ops.library import address, kernel_op, optional_address
from ep_plugin.ops.packed import GROUP, LAYOUTS, STEP
from ep_plugin.reference import FP8_TYPES
from ep_plugin.tuning.gpus import Gpu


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

SHORT_ROWS = 512  # columns; up to these, a program's start and end take longer than its products
_SMALL = 1 << 31  # bytes, within which offsets have 32 bits
_SCALED_INPUTS = (torch.bfloat16, torch.float8_e4m3fn)  # FP16 lacks the range of MXFP4's scales


def num_blocks(size: int, block: int = FP8_BLOCK) -> int:
    return -(-size // block)


@kernel_op("out", "scales")
def quantize_fp8(
    x: Tensor, num_live: Tensor | None, pair_expert: Tensor | None, out: Tensor, scales: Tensor
) -> None:
    """x [rows, cols] to FP8, a scale for each 128 columns. It leaves out the rows from `num_live`
    on, and those whose `pair_expert` [rows, topk] are all -1."""
    from ep_plugin.ops.triton_fp8 import quantize_kernel

    (rows, cols), topk = x.shape, 1 if pair_expert is None else pair_expert.shape[1]
    address("x", x, x.dtype, rows, cols)
    if out.dtype not in FP8_TYPES:
        raise ValueError(f"out must be float8_e4m3fn or float8_e4m3fnuz, not {out.dtype}")
    address("out", out, out.dtype, rows, cols)
    address("scales", scales, torch.float32, rows, num_blocks(cols))
    optional_address("pair_expert", pair_expert, torch.int32, rows, topk)
    groups_per_program, most_programs = 16, 4096
    quantize_kernel[(min(num_blocks(scales.numel(), groups_per_program), most_programs),)](
        x, out, scales, num_live, pair_expert, rows, topk,
        COLS=cols, BLOCK_GROUPS=groups_per_program, SLOTS=1 << (topk - 1).bit_length(),
    )  # fmt: skip


def empty_fp8(like: Tensor, rows: int, cols: int, encoding: torch.dtype) -> tuple[Tensor, Tensor]:
    scales = like.new_empty((rows, num_blocks(cols)), dtype=torch.float32)
    return like.new_empty((rows, cols), dtype=encoding), scales


def to_fp8(
    x: Tensor,
    encoding: torch.dtype,
    num_live: Tensor | None = None,
    pair_expert: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    codes, scales = empty_fp8(x, len(x), x.shape[1], encoding)
    quantize_fp8(x, num_live, pair_expert, codes, scales)
    return codes, scales


def _operands(
    factors: Sequence[Tensor | None],
    format: str,
    rows: int,
    cols: int,
    features: int,
    depth: int,
    scaled_fp4: bool,
) -> tuple[object, ...]:
    """The fields of a triton_kernels.Factors."""
    x, x_scales, w, w_scales = factors
    assert w is not None
    layout = LAYOUTS.get(format)
    per_item, scales_dtype, block, fp8 = STORAGE.get(format, _PACKED if layout else _RECORDS)
    if x is not None:
        address("x", x, x.dtype, len(x), cols)
        encoding = w.dtype
        if scaled_fp4 and format in STORAGE and per_item == 2 and x_scales is not None:
            fp8, encoding = True, torch.float8_e4m3fn
        if (x_scales is not None) != fp8 or (fp8 and x.dtype != encoding):
            raise ValueError("FP8 weights and FP8 inputs go together, in one encoding")
        if x_scales is not None:
            address("x_scales", x_scales, torch.float32, len(x), num_blocks(cols))
    step = FP8_BLOCK if fp8 else block[1]
    if (
        depth % step
        or ((fp8 or layout) and depth != step)
        or (block[0] > 1 and block[0] % features)
    ):
        raise ValueError(f"a tile of {features} x {depth} cuts across the blocks of {format}")
    if layout:
        layout.check(w, format, rows, cols)
        words, table = w.view(torch.int32), codebook(format, w.device)
        kind = _kind(layout.pieces, int(layout.scheme), False, None)
        return (x, None, words, table, None, *words.stride()[:2], 0, 0, *kind)
    width = cols // per_item
    if w.shape[1:] != (rows, width) or (width > 1 and w.stride(2) != 1):
        raise ValueError(f"the weights must be [experts, {rows}, {width}], with contiguous rows")
    if min(features, rows) * w.stride(1) * w.itemsize >= _SMALL and rows > 1:
        raise ValueError("an expert's rows lie too far apart; make the weights contiguous")
    if format in records.RECORDS and w_scales is not None:
        records.check(w_scales, format, len(w), rows, cols)
        is_e2m1, size = records.RECORDS[format].has_factors, records.record_bytes(w_scales)
        strides = w.stride(0), w.stride(1), w_scales.stride(0), w_scales.stride(2)
        of_rows = w_scales[:, :, -1] if is_e2m1 else None
        return (x, None, w, w_scales, of_rows, *strides, *_kind(None, None, is_e2m1, size))
    if format in records.RECORDS or (w_scales is None) != (scales_dtype is None):
        raise ValueError("quantized weights have scales, and dense ones do not")
    if w_scales is not None and scales_dtype is not None:
        shape = num_blocks(rows, block[0]), num_blocks(cols, block[1] or cols)
        address("an expert's scales", w_scales[w.shape[0] - 1], scales_dtype, *shape)
    w = w.view(torch.uint32) if per_item == 2 and not scaled_fp4 else w
    strides = w.stride(0), w.stride(1), 0 if w_scales is None else w_scales.stride(0), 0
    scales = (w_scales, None) if block[1] else (None, w_scales)
    return (x, x_scales, w, *scales, *strides, *_kind(None, None, per_item == 2, None))


@lru_cache(maxsize=None, typed=True)
def _kind(*values: object) -> tuple[object, ...]:
    """As constants of a kernel. They are plain values, as Triton gives its hooks those in JSON."""
    from triton.language import constexpr

    return tuple(None if value is None else constexpr(value) for value in values)


def launch_options(gpu: Gpu, depth: int) -> dict[str, int]:
    """CDNA's, as nearly all of AITER's and vLLM's tuned tiles have them: the 16x16 instruction, and
    on CDNA3 the operands of two from each read of the LDS."""
    if not gpu.arch.startswith("gfx9"):
        return {}
    return {"matrix_instr_nonkdim": 16, "kpack": 2 if gpu.arch == "gfx942" and depth >= 64 else 1}


@kernel_op("out", "out_scales")
def grouped_matmul(
    out: Tensor,
    out_scales: Tensor | None,
    factors: list[Tensor | None],
    format: str,
    up: list[Tensor | None],
    up_format: str | None,
    groups: list[Tensor],
    likely_tiles: int,
    pairs_per_input: int,
    tiling: list[int],
    pair_weights: Tensor | None,
    swiglu_limit: float | None,
    arch: str,
) -> None:
    """`factors` are x, its scales, w [experts, rows, cols] and its scales. Each live pair's row of
    x is multiplied by its expert's w, which is packed if its format has codes of few bits.

    Pair p reads row p // pairs_per_input, or its grouped position if that is zero. Without `up`,
    it writes row p of out [pairs, rows], times its weight if there are `pair_weights`. With `up`,
    whose x is None where it is the same, w is the gate, and SwiGLU of the two goes to the pair's
    grouped position. With `out_scales`, `out` is FP8, from BF16. `tiling` has the fields of
    tuning.settings.Tile. The grid has room for `likely_tiles`, and takes any others in turns.
    """
    from ep_plugin.ops import triton_kernels as kernels

    block_m, features, depth, warps, stages, transposed, tail, reach = tiling
    x, (grouped_pairs, num_live, tiles) = cast(Tensor, factors[0]), groups
    num_pairs, rows, cols = len(grouped_pairs), out.shape[-1], x.shape[-1]
    address("out", out, out.dtype, num_pairs, rows)
    address("grouped_pairs", grouped_pairs, torch.int32, num_pairs)
    address("num_live", num_live, torch.int32, 2)
    address("tiles", tiles, torch.int32, len(tiles), TILE_WORDS)
    optional_address("pair_weights", pair_weights, torch.float32, num_pairs)
    if len(x) * max(pairs_per_input, 1) != num_pairs:
        raise ValueError("the inputs do not fit the pairs")
    if out_scales is not None:
        address("out_scales", out_scales, torch.float32, num_pairs, num_blocks(rows))
        if features != FP8_BLOCK:
            raise ValueError(f"only tiles of {FP8_BLOCK} features can write FP8")

    # A step's FP8 products need registers beside the sums, so a wide tile takes them in halves.
    halves = not up and features == 2 * FP8_BLOCK and factors[1] is not None
    block_n = features // 2 if halves else features
    gpu = Gpu("", arch, allows_hopper=False)  # or each launch would read the environment
    inputs = (each for each in (x, *up[:1]) if each is not None)
    scaled_fp4 = gpu.has_scaled_fp4 and all(each.dtype in _SCALED_INPUTS for each in inputs)
    sizes = rows, cols, block_n, depth, scaled_fp4
    first = kernels.Factors(*_operands(factors, format, *sizes))
    second = first._replace(x=None, x_scales=None) if halves else None
    if up_format is not None:
        second = kernels.Factors(*_operands(up, up_format, *sizes))
    span = reach // cols if cols <= SHORT_ROWS else 0
    blocking = _kind(
        block_n, depth, second is not None, rows % features > 0, cols % depth > 0, span > 1,
        x.nbytes >= _SMALL, gpu.has_bf16_math, scaled_fp4,
    )  # fmt: skip
    programs = num_blocks(num_blocks(rows, features), max(span, 1))
    kernels.grouped_matmul_kernel[(min(len(tiles), likely_tiles) * programs,)](
        first,
        second,
        kernels.Results(out, out_scales, pair_weights, swiglu_limit, *_kind(bool(up))),
        grouped_pairs,
        num_live,
        tiles,
        pairs_per_input or None,
        rows,
        cols,
        span,
        kernels.Blocking(*blocking),
        BLOCK_M=block_m,
        TAIL=tail if tail < block_m else 0,
        TRANSPOSED=bool(transposed),
        num_warps=warps,
        num_stages=stages,
        **launch_options(gpu, depth),
    )

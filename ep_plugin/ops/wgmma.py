"""The op over csrc/hopper: all of a layer's experts but the sum over slots."""

from collections.abc import Sequence
from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ep_plugin.ops import extension
from ep_plugin.ops.library import address, kernel_op, optional_address, stream_of
from ep_plugin.ops.pairs import TILE_WORDS, max_tiles, native_grouping
from ep_plugin.reference import FP8_BLOCK, MXFP4_BLOCK

FEW_PAIRS = 64  # ep::kFewPairs
NARROW_PAIRS = 16  # a narrow block's tile
STEP = 128  # of the intermediate size; the hidden size is a multiple of two

NOT_BUILT = "the Hopper kernels are not in this build, so slower ones run"
TO_BUILD = "Reinstall ep-plugin with CUDA 12.3 or later, and 9.0 in any TORCH_CUDA_ARCH_LIST."


class Format(NamedTuple):
    data: torch.dtype
    per_item: int  # weights
    inputs: torch.dtype
    scales: torch.dtype | None = None
    block: tuple[int, int] = (1, 1)  # rows and columns under a scale


FORMATS = {  # in the order of ep::WgmmaFormat
    "dense": Format(torch.bfloat16, 1, torch.bfloat16),
    "fp8_block": Format(
        torch.float8_e4m3fn, 1, torch.float8_e4m3fn, torch.float32, (FP8_BLOCK,) * 2
    ),
    "mxfp4": Format(torch.uint8, 2, torch.bfloat16, torch.uint8, (1, MXFP4_BLOCK)),
}


class Launch(NamedTuple):
    pairs: int  # of a tile. Above NARROW_PAIRS, blocks are wide: they have two multipliers
    stages: int
    blocks: int
    burst: int
    reads_once: int


def is_built() -> bool:
    return hasattr(extension.load(), "wgmma_matmul")


def takes(data: Tensor, format: str, scales: Tensor | None) -> bool:
    """Of weights on an sm_90 GPU."""
    known = format in FORMATS and data.dtype == FORMATS[format].data
    return known and data.is_cuda and is_built() and _is_aligned(data, scales)


def _is_aligned(data: Tensor, scales: Tensor | None) -> bool:
    """Whether the copy engine can read these weights, and four bytes at a time their scales."""
    return _lies_on(16, data) and (scales is None or _lies_on(4, scales))


def _lies_on(unit: int, tensor: Tensor) -> bool:
    *strides, last = tensor.stride()
    offsets = (tensor.data_ptr(), *(stride * tensor.itemsize for stride in strides))
    return last == 1 and all(strides) and not any(offset % unit for offset in offsets)


def _native_matrix(data: Tensor, scales: Tensor | None, format: Format, *shape: int) -> Any:
    """An ep::WgmmaMatrix."""
    experts, rows, cols = shape
    wanted = [
        (format.data, (experts, rows, cols // format.per_item)),
        format.scales
        and (format.scales, (experts, rows // format.block[0], cols // format.block[1])),
    ]
    given = [None if t is None else (t.dtype, t.shape) for t in (data, scales)]
    if given != wanted or not _is_aligned(data, scales):
        raise ValueError(f"the weights and their scales must be aligned {wanted}, not {given}")

    def place(tensor: Tensor | None) -> tuple[int, ...]:
        if tensor is None:
            return 0, 0, 0
        return tensor.data_ptr(), *(stride * tensor.itemsize for stride in tensor.stride()[:2])

    return extension.load().WgmmaMatrix(*place(data), *place(scales))


class _Inputs(NamedTuple):
    """Rows as a format multiplies them."""

    values: Tensor
    scales: Tensor | None = None

    @staticmethod
    def empty(like: Tensor, rows: int, cols: int, format: Format) -> "_Inputs":
        values = like.new_empty((rows, cols), dtype=format.inputs)
        if format.inputs == torch.bfloat16:
            return _Inputs(values)
        return _Inputs(values, like.new_empty((rows, cols // FP8_BLOCK), dtype=torch.float32))

    def addresses(self) -> tuple[int, int]:
        rows, cols = self.values.shape
        scales = optional_address("scales", self.scales, torch.float32, rows, cols // FP8_BLOCK)
        return self.values.data_ptr(), scales


@kernel_op("pair_rows", "pair_expert", "counters")
def wgmma_pairs(
    x: Tensor,
    x_scales: Tensor | None,
    ids: Tensor,
    expert_map: Tensor | None,
    gate: Tensor,
    gate_scales: Tensor | None,
    up: Tensor,
    up_scales: Tensor | None,
    down: Tensor,
    down_scales: Tensor | None,
    format: str,
    swiglu_limit: float | None,
    launch: list[int],
    pair_rows: Tensor,
    pair_expert: Tensor,
    counters: Tensor | None,
    place: Sequence[int],
) -> None:
    """Writes each live pair's unweighted result to pair_rows [pairs, hidden], and each pair's local
    expert or -1 to pair_expert [T, k]. Opens the span.

    x is BF16, or with `x_scales` the FP8 that "fp8_block" multiplies. `launch` is a Launch.
    """
    native, traits, settings = extension.load(), FORMATS[format], Launch(*launch)
    (tokens, topk), (experts, inner, _), hidden = ids.shape, gate.shape, down.shape[1]
    pairs, wide = tokens * topk, settings.pairs > NARROW_PAIRS
    if address("x", x, torch.bfloat16 if x_scales is None else traits.inputs, tokens, hidden) % 16:
        x = x.clone()
    first = _native_matrix(gate, gate_scales, traits, experts, inner, hidden)
    second = _native_matrix(up, up_scales, traits, experts, inner, hidden)
    third = _native_matrix(down, down_scales, traits, experts, hidden, inner)
    out = address("pair_rows", pair_rows, torch.bfloat16, pairs, hidden)

    # A few pairs are sorted by each block that multiplies, which saves a kernel's latency.
    sorts = wide or pairs > FEW_PAIRS
    tiles = ids.new_empty((max_tiles(pairs, experts, settings.pairs), TILE_WORDS))
    grouped_pairs, num_live = ids.new_empty(pairs), ids.new_empty(1)
    routing = (ids, expert_map, experts, settings.pairs, pair_expert, grouped_pairs)
    routing_out = (num_live, tiles if sorts else None)
    opening = native_grouping(*routing, *routing_out, counters, place)
    grouping = opening if counters is None else native_grouping(*routing, *routing_out, None, ())
    draws = ids.new_empty(2)
    common = (list(FORMATS).index(format), stream_of(x))
    sizes = (topk, inf if swiglu_limit is None else swiglu_limit)
    geometry = native.WgmmaLaunch(wide, *settings[1:-1], bool(settings.reads_once))

    inputs, converts = _Inputs(x, x_scales), format != "dense" and x_scales is None
    if converts:
        inputs = _Inputs.empty(x, tokens, hidden, traits)
    if converts or sorts:
        rows = (tokens if converts else 0, hidden)
        native.convert_inputs(
            opening, x.data_ptr(), *inputs.addresses(), 0, draws.data_ptr(), *rows, *common
        )
        opening = grouping

    # A narrow block has only half of the values that are converted together.
    gated = middle = _Inputs.empty(x, pairs, inner, traits)
    if format != "dense" and not wide:
        gated = _Inputs.empty(x, pairs, inner, FORMATS["dense"])
    native.wgmma_matmul(
        opening, first, second, *inputs.addresses(), True, *gated.addresses(),
        inner, hidden, *sizes, draws.data_ptr(), sorts or not converts, geometry, *common,
    )  # fmt: skip
    if gated is not middle:
        native.convert_inputs(
            None, gated.values.data_ptr(), *middle.addresses(), num_live.data_ptr(), 0,
            pairs, inner, *common,
        )  # fmt: skip
    native.wgmma_matmul(
        grouping, third, third, *middle.addresses(), False, out, 0,
        hidden, inner, *sizes, draws.data_ptr() + 4, False, geometry, *common,
    )  # fmt: skip

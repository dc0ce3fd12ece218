"""The op over csrc/hopper: all of a layer's experts but the sum over slots."""

from collections.abc import Sequence
from functools import lru_cache
from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ep_plugin.abi import FEW_PAIRS, FP8_BLOCK, WGMMA_FORMATS, WGMMA_NARROW_PAIRS
from ep_plugin.ops import extension
from ep_plugin.ops.library import address, kernel_op, optional_address, stream_of
from ep_plugin.ops.matmul import STORAGE, Storage
from ep_plugin.ops.packed import LAYOUTS, PANEL
from ep_plugin.ops.pairs import empty_groups, native_grouping

NOT_BUILT = "the Hopper kernels are not in this build, so slower ones run"
TO_BUILD = "Reinstall ep-plugin with CUDA 12.3 or later, and 9.0 in any TORCH_CUDA_ARCH_LIST."

FORMATS = {"dense": torch.bfloat16, "fp8_block": torch.float8_e4m3fn, "mxfp4": torch.uint8}
FORMATS |= dict.fromkeys(LAYOUTS, torch.uint8)


def is_built() -> bool:
    return hasattr(extension.load(), "wgmma_matmul")


class _Layout(NamedTuple):
    address: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def of(tensor: Tensor) -> "_Layout":
        return _Layout(tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())

    @property
    def place(self) -> tuple[int, ...]:
        """The address, and in bytes the strides of an expert and of a row."""
        return self.address, *(stride * self.dtype.itemsize for stride in self.strides[:-1])

    def lies_on(self, unit: int) -> bool:
        is_dense = self.strides[-1] == 1 and all(self.strides)
        return is_dense and not any(offset % unit for offset in self.place)


def _layouts(data: Tensor, scales: Tensor | None) -> tuple[_Layout, _Layout | None]:
    return _Layout.of(data), None if scales is None else _Layout.of(scales)


def takes(data: Tensor, format: str, scales: Tensor | None) -> bool:
    """Of weights on an sm_90 GPU."""
    known = data.dtype == FORMATS.get(format)
    return known and data.is_cuda and is_built() and _is_aligned(*_layouts(data, scales))


def _is_aligned(data: _Layout, scales: _Layout | None) -> bool:
    """Whether the copy engine can read these weights, and four bytes at a time their scales."""
    return data.lies_on(16) and (scales is None or scales.lies_on(4))


def _native_matrix(data: Tensor, scales: Tensor | None, format: str, *shape: int) -> Any:
    """An ep::Matrix."""
    if format in LAYOUTS:
        return _native_panels(data, format, *shape)
    return extension.load().Matrix(*_checked_places(*_layouts(data, scales), format, *shape))


@lru_cache(maxsize=4096)  # every step of a model asks about the same matrices
def _checked_places(
    data: _Layout, scales: _Layout | None, format: str, experts: int, rows: int, cols: int
) -> tuple[int, ...]:
    per_item, scales_dtype, block, _ = STORAGE[format]
    wanted = [
        (FORMATS[format], (experts, rows, cols // per_item)),
        scales_dtype and (scales_dtype, (experts, rows // block[0], cols // block[1])),
    ]
    given = [None if t is None else (t.dtype, t.shape) for t in (data, scales)]
    if given != wanted or not _is_aligned(data, scales):
        raise ValueError(f"the weights and their scales must be aligned {wanted}, not {given}")
    return *data.place, *(scales.place if scales else (0, 0, 0))


def _native_panels(data: Tensor, format: str, experts: int, rows: int, cols: int) -> Any:
    LAYOUTS[format].check(data, format, rows, cols)
    if len(data) != experts or not _Layout.of(data).lies_on(16):
        raise ValueError(f"the packed weights must be aligned, and those of {experts} experts")
    _, panels, size = data.shape
    return extension.load().Matrix(data.data_ptr(), panels * size, size // PANEL, 0, 0, 0)


def _rows(data: Tensor, format: str) -> int:
    return data.shape[1] * (PANEL if format in LAYOUTS else 1)


def native_matrices(
    matrices: list[Tensor],
    scales: list[Tensor | None],
    formats: list[str],
    experts: int,
    hidden: int,
) -> list[Any]:
    """Of gate, up and down."""
    inner = _rows(matrices[0], formats[0])
    shapes = ((inner, hidden), (inner, hidden), (hidden, inner))
    return [
        _native_matrix(data, own, format, experts, *shape)
        for data, own, format, shape in zip(matrices, scales, formats, shapes, strict=True)
    ]


class _Inputs(NamedTuple):
    """Rows as a format multiplies them."""

    values: Tensor
    scales: Tensor | None = None

    @staticmethod
    def empty(like: Tensor, rows: int, cols: int, dtype: torch.dtype) -> "_Inputs":
        values = like.new_empty((rows, cols), dtype=dtype)
        if dtype == torch.bfloat16:
            return _Inputs(values)
        return _Inputs(values, like.new_empty((rows, cols // FP8_BLOCK), dtype=torch.float32))

    def addresses(self, row: int = 0) -> tuple[int, int]:
        """Of the values and the scales, from this row on."""
        rows, cols = self.values.shape
        scales = optional_address("scales", self.scales, torch.float32, rows, cols // FP8_BLOCK)
        values = self.values.data_ptr() + row * cols * self.values.itemsize
        return values, scales and scales + row * cols // FP8_BLOCK * 4


@kernel_op("pair_rows", "shared_rows", "pair_expert", "counters")
def wgmma_pairs(
    x: Tensor,
    x_scales: Tensor | None,
    ids: Tensor,
    expert_map: Tensor | None,
    matrices: list[Tensor],
    scales: list[Tensor | None],
    format: str,
    swiglu_limit: float | None,
    launch: list[int],
    pair_rows: Tensor | None,
    shared_rows: Tensor | None,
    pair_expert: Tensor,
    counters: Tensor | None,
    place: Sequence[int],
    homes: Sequence[int] | None = None,
    home_tokens: int = 0,
    first_token: int = 0,
) -> None:
    """Writes each live pair's unweighted result to pair_rows [pairs, hidden], and each pair's local
    expert or -1 to pair_expert [T, k]. Opens the span.

    x is BF16, or with `x_scales` the FP8 that "fp8_block" multiplies. `matrices` are gate, up and
    down. With `shared_rows` [T, hidden], those of a shared expert follow, whose results go there.
    With GGUF weights down may have a `format` of its own, as in "q4_k+q8_0".
    `launch` has the fields of a tuning.table.WgmmaRow, with the whole GPU's blocks.
    The last three are an ops.pairs.Homes, which stands in for pair_rows.
    """
    native, (tile_rows, stages, blocks, burst, reads_once, rounds) = extension.load(), launch
    format, _, of_down = format.partition("+")
    formats = [format, format, of_down or format]
    storage = Storage() if format in LAYOUTS else STORAGE[format]
    # Only weights with scales need their inputs converted.
    scaled = format in LAYOUTS or storage.scales is not None
    encoding = torch.float8_e4m3fn if storage.fp8_inputs or rounds else torch.bfloat16
    if x_scales is not None and not storage.fp8_inputs:
        raise ValueError(f"{format} weights take x in BF16, without scales")
    (tokens, topk), hidden = ids.shape, x.shape[1]
    experts, inner = len(matrices[0]), _rows(matrices[0], format)
    pairs, wide = tokens * topk, tile_rows > WGMMA_NARROW_PAIRS  # with two multipliers
    if address("x", x, torch.bfloat16 if x_scales is None else encoding, tokens, hidden) % 16:
        x = x.clone()
    gate, up, down = native_matrices(matrices[:3], scales[:3], formats, experts, hidden)
    out = optional_address("pair_rows", pair_rows, torch.bfloat16, pairs, hidden)
    if (pair_rows is None) == (homes is None) or (homes and shared_rows is not None):
        raise ValueError("give pair_rows, or else homes and no shared expert")
    native_homes = None
    if homes is not None:
        if not 0 <= first_token <= len(homes) * home_tokens - tokens:
            raise ValueError(f"the homes have no room for {tokens} tokens from {first_token}")
        native_homes = native.WgmmaHomes(homes, home_tokens * topk, first_token * topk, 2 * hidden)

    # A few pairs are sorted by each block that multiplies, which saves a kernel's latency.
    sorts = wide or pairs > FEW_PAIRS
    grouped_pairs, num_live, tiles = empty_groups(ids, experts, tile_rows)
    routing = (ids, expert_map, experts, tile_rows, pair_expert)
    groups = (grouped_pairs, num_live, tiles if sorts else None)
    opening = native_grouping(*routing, groups, counters, place)
    grouping = opening if counters is None else native_grouping(*routing, groups, None, ())
    draws = ids.new_empty(2 + pairs + tokens)  # and after those two, the tiles' progress
    common = (WGMMA_FORMATS.index(f"{format}_fp8" if rounds else format), stream_of(x))
    sizes = (topk, inf if swiglu_limit is None else swiglu_limit)
    geometry = native.WgmmaLaunch(wide, stages, blocks, burst, bool(reads_once))

    inputs, converts = _Inputs(x, x_scales), scaled and x_scales is None
    if converts:
        inputs = _Inputs.empty(x, tokens, hidden, encoding)
    if converts or sorts:
        rows = (tokens if converts else 0, hidden, 0 if shared_rows is None else tokens)
        native.convert_inputs(
            opening, x.data_ptr(), *inputs.addresses(), 0, draws.data_ptr(), *rows, *common
        )
        opening = grouping

    # SwiGLU's results of the shared expert fill some rows ahead of the pairs', whatever their own
    # width, so that one launch converts both.
    shared_inner = 0 if shared_rows is None else _rows(matrices[3], format)
    ahead = -(-tokens * shared_inner // inner)
    gated = middle = _Inputs.empty(x, ahead + pairs, inner, encoding)
    if scaled and not wide:  # a narrow block has only half of the values that share a scale
        gated = _Inputs.empty(x, ahead + pairs, inner, torch.bfloat16)
    # Unless a kernel comes between them, down starts on each tile as gate and up finish it.
    progress = draws.data_ptr() + 8 if sorts and gated is middle else 0
    part, source = native.WgmmaPart, inputs.addresses()
    first = part(gate, up, *source, *gated.addresses(ahead), inner, hidden)
    second = part(down, down, *middle.addresses(ahead), out, 0, hidden, inner)
    shared_first = shared_second = None
    if shared_rows is not None:
        gate, up, down = native_matrices(matrices[3:], scales[3:], formats, 1, hidden)
        out = address("shared_rows", shared_rows, torch.bfloat16, tokens, hidden)
        shared_first = part(gate, up, *source, *gated.addresses(), shared_inner, hidden)
        shared_second = part(down, down, *middle.addresses(), out, 0, hidden, shared_inner)

    native.wgmma_matmul(
        opening, first, shared_first, True, *sizes, draws.data_ptr(), progress,
        sorts or not converts, geometry, *common,
    )  # fmt: skip
    if of_down:
        common = (WGMMA_FORMATS.index(of_down), stream_of(x))
    if gated is not middle:
        native.convert_inputs(
            None, gated.values.data_ptr(), *middle.addresses(), num_live.data_ptr(), 0,
            ahead + pairs, inner, ahead, *common,
        )  # fmt: skip
    native.wgmma_matmul(
        grouping, second, shared_second, False, *sizes, draws.data_ptr() + 4, progress, False,
        geometry, *common, native_homes,
    )  # fmt: skip

"""The op over csrc/hopper: all of a layer's experts."""

from collections.abc import Sequence
from functools import lru_cache
from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ep_plugin.abi import FP8_BLOCK, PACK_BYTES, WGMMA_FORMATS
from ep_plugin.ops import extension, records
from ep_plugin.ops.codebooks import codebook
from ep_plugin.ops.library import address, kernel_op, optional_address, stream_of
from ep_plugin.ops.matmul import STORAGE
from ep_plugin.ops.packed import LAYOUTS, PANEL
from ep_plugin.ops.stamps import native_routing, native_span

NOT_BUILT = "the Hopper kernels are not in this build, so slower ones run"
TO_BUILD = "Reinstall ep-plugin with CUDA 12.3 or later, and 9.0 in any TORCH_CUDA_ARCH_LIST."

FORMATS = {"dense": torch.bfloat16, "fp8_block": torch.float8_e4m3fn, "mxfp4": torch.uint8}
FORMATS["fp8_channel"] = FORMATS["fp8_block"]
FORMATS |= dict.fromkeys((*records.RECORDS, *LAYOUTS), torch.uint8)


class _Layout(NamedTuple):
    address: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def place(self) -> tuple[int, ...]:
        """The address, and in bytes the strides of an expert and of a row."""
        return self.address, *(stride * self.dtype.itemsize for stride in self.strides[:-1])

    def lies_on(self, unit: int) -> bool:
        is_dense = self.strides[-1] == 1 and all(self.strides)
        return is_dense and not any(offset % unit for offset in self.place)


def _layouts(tensors: Sequence[Tensor | None]) -> tuple[Any, ...]:
    """The fields of a _Layout for each, as plain tuples, which are quicker to make."""
    return tuple(
        [t if t is None else (t.data_ptr(), t.dtype, t.shape, t.stride()) for t in tensors]
    )


def is_aligned(data: Tensor, format: str, scales: Tensor | None) -> bool:
    """Whether weights have the type and the alignment that these kernels and decode's read."""
    if _as_ocp(data.dtype) != FORMATS.get(format) or not data.is_cuda:
        return False
    if format in records.RECORDS:
        return _records_are_aligned(*(_Layout(*fields) for fields in _layouts((data, scales))))
    return _rows_are_aligned(*(fields and _Layout(*fields) for fields in _layouts((data, scales))))


def _as_ocp(dtype: torch.dtype) -> torch.dtype:
    return torch.float8_e4m3fn if dtype == torch.float8_e4m3fnuz else dtype


def variant(format: str, scales: Tensor | None) -> tuple[torch.dtype, int]:
    """What all matrices of a call share beside their format: the type of the activations, which is
    that of INT4's scales, and the size of any records."""
    if scales is None or format not in records.RECORDS:
        return torch.bfloat16, 0
    dtype = scales.dtype if scales.dtype.is_floating_point else torch.bfloat16
    return dtype, records.record_bytes(scales)


def kernel_of(format: str, scales: Tensor | None, suffix: str = "") -> int:
    """The place in WGMMA_FORMATS. INT4 in BF16 has kernels with and without zero points."""
    if scales is not None and scales.dtype == torch.float16:
        suffix = "_fp16"
    elif scales is not None and scales.dtype == torch.bfloat16:
        suffix = "" if records.has_zero_points(scales) else "_symmetric"
    return WGMMA_FORMATS.index(format + suffix)


def _records_are_aligned(data: _Layout, scales: _Layout) -> bool:
    address, expert, _, step = scales.place
    has_steps = scales.shape[2] > 1  # or else their stride is arbitrary, and unused
    return data.lies_on(16) and not (address | expert | step * has_steps) % 16


def _rows_are_aligned(data: _Layout, scales: _Layout | None) -> bool:
    """Whether the copy engine can read these weights, and four bytes at a time their scales."""
    return data.lies_on(16) and (scales is None or scales.lies_on(4))


def _place(
    data: _Layout, scales: _Layout | None, format: str, experts: int, rows: int, cols: int
) -> tuple[int, ...]:
    """The fields of an ep::Matrix."""
    if format in records.RECORDS and scales is not None:
        return _place_with_records(data, scales, format, experts, rows, cols)
    per_item, scales_dtype, block, _ = STORAGE[format]
    wanted = [
        (FORMATS[format], (experts, rows, cols // per_item)),
        scales_dtype and (scales_dtype, (experts, rows // block[0], cols // (block[1] or cols))),
    ]
    given = [None if t is None else (_as_ocp(t.dtype), t.shape) for t in (data, scales)]
    if given != wanted or not _rows_are_aligned(data, scales):
        raise ValueError(f"the weights and their scales must be aligned {wanted}, not {given}")
    return *data.place, *(scales.place if scales else (0, 0, 0)), 0


def _place_with_records(
    data: _Layout, scales: _Layout, format: str, experts: int, rows: int, cols: int
) -> tuple[int, ...]:
    like = torch.empty_strided(scales.shape, scales.strides, dtype=scales.dtype, device="meta")
    records.check(like, format, experts, rows, cols)
    wanted = (FORMATS[format], (experts, rows, cols // 2))
    if (data.dtype, data.shape) != wanted or not _records_are_aligned(data, scales):
        raise ValueError(f"the weights must be {wanted}, and they and their scales aligned")
    address, expert, _, step = scales.place
    return *data.place, address, expert, records.record_bytes(like), step


def _place_of_panels(
    data: _Layout, device: torch.device, format: str, experts: int, rows: int, cols: int
) -> tuple[int, ...]:
    like = torch.empty_strided(data.shape, data.strides, dtype=data.dtype, device="meta")
    LAYOUTS[format].check(like, format, rows, cols)
    if len(like) != experts or not data.lies_on(16):
        raise ValueError(f"the packed weights must be aligned, and those of {experts} experts")
    _, panels, size = data.shape
    table = codebook(format, device)
    address = 0 if table is None else table.data_ptr()
    return data.address, panels * size, size // PANEL, address, 0, 0, 0


def native_experts(
    matrices: list[Tensor],
    scales: list[Tensor | None],
    format: str,
    format_of_down: str,
    hidden: int,
) -> tuple[Any, Any]:
    """The ep::ExpertMatrices of the routed experts and of the shared one. `matrices` are gate, up
    and down, and then those of a shared expert if there is one."""
    formats = (format, format, format_of_down)
    return _checked_experts(
        extension.load(), _layouts(matrices), _layouts(scales), formats, hidden, matrices[0].device
    )


@lru_cache(maxsize=1024)  # every step of a model asks about the same layers
def _checked_experts(
    native: Any,
    matrices: Any,
    scales: Any,
    formats: tuple[str, ...],
    hidden: int,
    device: torch.device,
) -> tuple[Any, Any]:
    given = [
        (_Layout(*data), own and _Layout(*own)) for data, own in zip(matrices, scales, strict=True)
    ]

    kinds = {own and (own.dtype, own.shape[-1]) for _, own in given}
    if formats[0] in records.RECORDS and len(kinds) > 1:
        raise ValueError("all matrices must have one size of group, and one type of scales")

    def part(three: list[tuple[_Layout, _Layout | None]], experts: int) -> Any:
        inner = three[0][0].shape[1] * (PANEL if formats[0] in LAYOUTS else 1)
        shapes = ((inner, hidden), (inner, hidden), (hidden, inner))
        each = zip(three, formats, shapes, strict=True)
        places = (
            _place_of_panels(data, device, format, experts, *shape)
            if format in LAYOUTS
            else _place(data, own, format, experts, *shape)
            for (data, own), format, shape in each
        )
        return native.ExpertMatrices(*(native.Matrix(*place) for place in places), inner)

    routed = part(given[:3], given[0][0].shape[0])
    return routed, part(given[3:], 1) if given[3:] else native.ExpertMatrices()


@kernel_op("out", "counters")
def wgmma_experts(
    x: Tensor,
    x_scales: Tensor | None,
    weights: Tensor,
    ids: Tensor,
    expert_map: Tensor | None,
    matrices: list[Tensor],
    scales: list[Tensor | None],
    format: str,
    format_of_down: str,
    swiglu_limit: float | None,
    launch: Sequence[int],
    rounds_to_fp8: bool,
    out: Tensor,
    counters: Tensor | None,
    place: Sequence[int],
    opens: bool,
    route: int,
    scratch_limit: int,
    homes: Sequence[int] | None = None,
    home_tokens: int = 0,
    first_token: int = 0,
) -> None:
    """Writes out [T, hidden], and counts in the span as sum_pairs() does.

    x has the type of variant(), or with `x_scales` the FP8 that FP8 weights multiply. Only GGUF
    weights may have another format for down. `launch` has the first fields of a
    tuning.table.WgmmaRow, with the whole GPU's blocks. The last three are an ops.pairs.Homes. With
    that, each live pair's unweighted result goes there instead, and nothing is counted.
    """
    native, (tokens, topk), hidden = extension.load(), ids.shape, x.shape[1]
    if x_scales is not None and not (format in STORAGE and STORAGE[format].fp8_inputs):
        raise ValueError(f"{format} weights take x in 16 bits, without scales")
    dtype, _ = variant(format, scales[0])
    if address("x", x, dtype if x_scales is None else FORMATS[format], tokens, hidden) % PACK_BYTES:
        x = x.clone()
    suffix = "_fp8" if rounds_to_fp8 else ""
    layer = native.WgmmaLayer(
        *native_experts(matrices, scales, format, format_of_down, hidden),
        kernel_of(format, scales[0], suffix),
        kernel_of(format_of_down, scales[2], suffix),
        hidden,
        inf if swiglu_limit is None else swiglu_limit,
        native_routing(ids, expert_map, matrices[0].shape[0]),
        x.data_ptr(),
        optional_address("x_scales", x_scales, torch.float32, tokens, hidden // FP8_BLOCK),
        address("weights", weights, torch.float32, tokens, topk),
        address("out", out, dtype, tokens, hidden),
        native_span(counters, place),
        opens,
        route,
        scratch_limit,
        *launch,
    )
    if homes is not None:
        if len(matrices) > 3 or not 0 <= first_token <= len(homes) * home_tokens - tokens:
            raise ValueError(
                f"the homes have no room for {tokens} tokens from {first_token}, or a shared expert"
            )
        layer.send_home(list(homes), home_tokens * topk, first_token * topk)
    scratch = x.new_empty(layer.scratch_bytes(), dtype=torch.uint8)
    native.wgmma_experts(layer, scratch.data_ptr(), stream_of(x))

"""What a weight format declares. Only the methods that take or make tensors import torch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Literal

from ep_plugin.tuning.gpus import Gpu
from ep_plugin.tuning.settings import Tile

if TYPE_CHECKING:
    import torch
    from torch import Generator, Tensor

    from ep_plugin.ops.device import Device


class WeightFormat(ABC):
    """Weights [experts, rows, cols] are given as `data` [experts, rows, width], and perhaps as
    `scales` [experts, block rows, block columns]. Types go by their names in torch."""

    name: str  # in ExpertMatrix, profiles and logs
    short_name: str | None = None  # in --format and in sentences, if that differs
    dtypes: tuple[str, ...] = ("uint8",)  # of the data; the first is the usual one
    unit = (1, 1)  # so many weights of a row take so many items of data, and rows are whole units
    unit_hint = "check the format"
    block = (1, 1)  # the rows and columns that share a scale; 0 columns stand for all
    tile_depth: int | None = None  # if a tile can have only that one
    scales_dtype: str | None = None  # None if no scales are given beside the data
    scales_suffix = "_scale"  # what a checkpoint adds to the name of the weights, for their scales
    extras: tuple[str, ...] = ()  # what else ExpertMatrix may be given, by its keyword
    fast_dtypes: tuple[str, ...] = ("bfloat16",)  # of activations, to which codes are widened
    # These two choose the tolerance of a check. `activations` is what the kernels round those to.
    quantized = True
    activations: Literal["fp8", "q8_1"] | None = None
    allows_fp8 = False  # a kernel may round them to FP8 where that is faster, though none has to

    @abstractmethod
    def dequantize(self, data: Tensor, scales: Tensor | None, rows: int, cols: int) -> Tensor:
        """One expert's part of what pack() gave, as FP32 [rows, cols]."""

    def checked_scales(
        self, scales: Tensor | None, shape: list[int], data: Tensor, extras: dict[str, Tensor]
    ) -> Tensor | None:
        """For pack(), from those that are given for weights of `shape`."""
        if self.scales_dtype is None:
            if scales is not None:
                raise ValueError(
                    f"{self.name} data has no scales to pass; leave them out, or name the format"
                )
            return None
        own = self.scales_shape(*shape)
        if scales is None or not is_like(scales, (self.scales_dtype,), own, data):
            rows, cols = self.block
            covered = f"{rows}x{cols} block" if rows > 1 else f"{cols} columns" if cols else "row"
            raise ValueError(
                f"{self.name} scales must be {self.torch_scales_dtype} {own} on {data.device}, one "
                f"for each {covered}, not {show(scales)}"
            )
        return scales if scales[0].is_contiguous() else scales.contiguous()

    def pack_scales(self, scales: Tensor, cols: int, **extras: Tensor) -> Tensor:
        """One tensor for a checkpoint's scales and extras, which ExpertMatrix uses in place."""
        return scales

    def pack(
        self, data: Tensor, scales: Tensor | None, device: Device
    ) -> tuple[Tensor, Tensor | None]:
        """The tensors as the kernels read them. Those that are given stay as they are."""
        return data if data.stride(2) == 1 else data.contiguous(), scales

    def prepare(self, data: Tensor) -> None:  # noqa: B027
        """Puts on the data's device what all matrices of the format share."""

    def adapt_in_place(self, data: Tensor, scales: Tensor | None, device: Device) -> Tensor:
        """For the owner of the tensors: rewrites them if that spares pack() a copy."""
        return data

    def round_activations(self, x: Tensor, data: Tensor) -> Tensor:
        """x [n, cols] as the reference multiplies it by `data`, in FP32."""
        return x.float()

    def why_not(self, gpu: Gpu) -> str | None:
        """Why no kernel can multiply such weights on that GPU."""
        return None

    def dtype_hint(self, dtype: torch.dtype) -> str:
        """Ends the refusal of data of that type."""
        return ""

    def tile_flaws(self, tile: Tile) -> Iterator[tuple[str, str]]:
        """Each field of a tile that would cut across a block, and what is wrong with it."""
        if self.tile_depth not in (None, tile.depth):
            yield "depth", f"is {tile.depth}, and quantized weights need {self.tile_depth}"

    def tp_sizes(self, inner: int) -> list[int]:
        """The numbers of shards that an intermediate size can be cut into, between blocks."""
        return [tp for tp in range(1, inner + 1) if inner % (tp * max(self.block)) == 0]

    @property
    def word(self) -> str:
        return self.short_name or self.name

    @cached_property
    def torch_dtypes(self) -> tuple[torch.dtype, ...]:
        import torch

        return tuple(getattr(torch, name) for name in self.dtypes)

    @cached_property
    def torch_scales_dtype(self) -> torch.dtype | None:
        import torch

        return None if self.scales_dtype is None else getattr(torch, self.scales_dtype)

    def cols(self, width: int) -> int:
        weights, items = self.unit
        if width % items:
            raise ValueError(
                f"a row of {self.name} is whole blocks of {items} bytes, and {width} bytes are "
                f"not; {self.unit_hint}"
            )
        return width // items * weights

    def width(self, cols: int) -> int:
        return cols // self.unit[0] * self.unit[1]

    def scales_shape(self, experts: int, rows: int, cols: int) -> list[int]:
        return [experts, -(-rows // self.block[0]), -(-cols // (self.block[1] or cols))]

    def allocate(
        self, experts: int, rows: int, cols: int, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor | None]:
        """Data and scales for a loader to fill, in a model whose activations have `dtype`. A loader
        of dummy weights fills no integers, so those start as zeros, which are never NaN."""
        import torch

        own, of_scales = self.torch_dtypes[0] if self.quantized else dtype, self.torch_scales_dtype
        make = torch.empty if own.is_floating_point else torch.zeros
        data = make((experts, rows, self.width(cols)), dtype=own)
        if of_scales is None:
            return data, None
        shape = self.scales_shape(experts, rows, cols)
        return data, torch.full(shape, int(of_scales.is_floating_point), dtype=of_scales)

    def random_rows(self, rows: int, cols: int, random: Generator) -> Tensor:
        """For benchmarks: data [rows, width] that, with random_scales(), keeps a vector's size."""
        import torch

        shape = (rows, self.width(cols))
        return torch.randint(256, shape, generator=random, dtype=torch.uint8, device=random.device)

    def random_scales(self, experts: int, rows: int, cols: int, random: Generator) -> Tensor | None:
        return None

    def random_extras(
        self, experts: int, rows: int, cols: int, random: Generator
    ) -> dict[str, Tensor]:
        return {}


def is_like(value: object, dtypes: tuple[str, ...], shape: list[int], beside: Tensor) -> bool:
    """Whether it is a tensor of one of these types and this shape, on the other's device."""
    import torch

    return (
        isinstance(value, torch.Tensor)
        and str(value.dtype).removeprefix("torch.") in dtypes
        and (list(value.shape), value.device) == (shape, beside.device)
    )


def show(value: object) -> str:
    """A tensor's type, shape and device, for messages."""
    import torch

    if isinstance(value, torch.Tensor):
        return f"{value.dtype} {list(value.shape)} on {value.device}"
    return "None" if value is None else f"a {type(value).__name__}"

"""GGUF's block formats: from a file's bytes to the layout of ops/packed.py, and on to FP32."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from ep_plugin.formats.base import WeightFormat
from ep_plugin.ops.packed import GROUP, LAYOUTS, PANEL, PIECE, STEP, Layout, Scales, num_steps

if TYPE_CHECKING:
    from torch import Generator, Tensor

    from ep_plugin.ops.device import Device

_WEIGHTS_AT_A_TIME = 1 << 24  # bounds the memory that repacking needs beside its result


class GgufFormat(WeightFormat):
    unit_hint = "check the format, and pass the rows as the GGUF file has them"
    activations, tile_depth = "q8_1", STEP

    def __init__(
        self,
        name: str,
        unit: tuple[int, int],
        read: Callable[[Tensor], tuple[Tensor, Tensor, Tensor]],
        factors: tuple[int, list[float]],
        layout: Layout | None = None,
    ) -> None:
        """`read` takes blocks [n, bytes] apart: the quants in the weights' order, the scales and
        the header. `factors` has the place of a block's FP16 factors, and values for them that make
        random weights about 1. `layout` is for a format that the kernels do not list."""
        self.name, self.unit, self.block = name, unit, (1, unit[0])
        self.ggml_type = name.removeprefix("ggml_").upper()
        self._read, self._factors, self.layout = read, factors, layout or LAYOUTS[name]

    def pack(self, data: Tensor, scales: Tensor | None, device: Device) -> tuple[Tensor, None]:
        """Into a new tensor, which loses nothing."""
        import torch.nn.functional as F

        experts, rows, cols = *data.shape[:2], self.cols(data.shape[2])
        packed = data.new_empty((experts, *self.layout.shape(rows, cols)))
        count = max(1, _WEIGHTS_AT_A_TIME // (rows * cols))
        for source, target in zip(data.split(count), packed.split(count), strict=True):
            padded = F.pad(source, (0, 0, 0, -rows % PANEL)).flatten(0, 1)
            target.copy_(self._pack_rows(padded, cols).view(target.shape))
        return packed, None

    def _pack_rows(self, rows: Tensor, cols: int) -> Tensor:
        import torch
        import torch.nn.functional as F

        layout, fields = self.layout, self._read(rows.reshape(-1, self.unit[1]))
        values, scales, headers = (f.unflatten(0, (len(rows), -1)).flatten(1) for f in fields)
        codes = F.pad((values << 8 - layout.bits) ^ 0x80, (0, -cols % STEP))
        scales = F.pad(scales, (0, layout.part_bytes(cols)[1] - scales.shape[1]))
        parts = (_to_pieces(codes, layout.bits), scales, headers)
        panels = [
            part.reshape(len(rows) // PANEL, PANEL, -1, run).transpose(1, 2).flatten(1)
            for part, run in zip(parts, _runs(layout), strict=True)
            if run
        ]
        return torch.cat(panels, 1)

    def dequantize(self, data: Tensor, scales: Tensor | None, rows: int, cols: int) -> Tensor:
        """With the bits that ggml gives."""
        import torch

        layout = self.layout
        parts = data.split([PANEL * size for size in layout.part_bytes(cols)], 1)
        pieces, own, headers = (
            part.unflatten(1, (-1, PANEL, run)).transpose(1, 2).flatten(2).flatten(0, 1)
            if run
            else part
            for part, run in zip(parts, _runs(layout), strict=True)
        )
        centred = _from_pieces(pieces, layout.bits).view(torch.int8) >> 8 - layout.bits
        weights: Tensor
        if layout.scales == Scales.HALF:
            weights = centred.view(-1, GROUP) * own.view(torch.float16).float().view(-1, 1)
        elif layout.scales == Scales.INT8:
            d = headers.view(torch.float16).float().view(-1, 1, 1)
            weights = d * own.view(torch.int8).view(-1, 16, 1) * centred.view(-1, 16, GROUP // 2)
        else:
            scale, minimum = _six_bit_scales(headers.view(-1, layout.header_bytes))
            weights = scale * (centred.view(-1, 8, GROUP) + (1 << layout.bits - 1)) - minimum
        return weights.view(-1, num_steps(cols) * STEP)[:rows, :cols]

    def random_rows(self, rows: int, cols: int, random: Generator) -> Tensor:
        import torch

        blocks = super().random_rows(rows, cols, random).view(rows, -1, self.unit[1])
        offset, factors = self._factors
        halves = (torch.tensor(factors, device=random.device) * cols**-0.5).half().view(torch.uint8)
        blocks[..., offset : offset + len(halves)] = halves
        return blocks.flatten(1)


def quants(data: Tensor, run: int, width: int) -> Tensor:
    """Every `run` bytes hold `run` weights in their lowest field, then `run` in the next."""
    return _split(data.unflatten(1, (-1, run)), width).flatten(1)


def _split(data: Tensor, width: int) -> Tensor:
    """Bytes [..., n] to their fields of `width` bits, lowest first: [..., 8 / width, n]."""
    import torch

    shifts = torch.arange(0, 8, width, dtype=torch.uint8, device=data.device)
    return (data.unsqueeze(-2) >> shifts[:, None]) & ((1 << width) - 1)


def _runs(layout: Layout) -> tuple[int, int, int]:
    """For each part of a panel, the bytes that a row has before the next row's turn."""
    return PIECE, layout.step_bytes, layout.header_bytes


def _to_pieces(codes: Tensor, bits: int) -> Tensor:
    import torch

    if bits == 8:
        return codes
    halves = codes.view(len(codes), -1, STEP // GROUP, 2, PIECE)
    pieces = [halves[..., 0, :] >> 4 | halves[..., 1, :] & 0xF0]
    words = codes.view(len(codes), -1, STEP // GROUP, 8, 4)
    places = torch.arange(8, dtype=torch.uint8, device=codes.device)[:, None]
    for bit in range(3, 7 - bits, -1):
        pieces.append(((words >> bit & 1) << places).sum(-2, dtype=torch.uint8))
    return torch.cat([piece.flatten(2) for piece in pieces], 2)


def _from_pieces(pieces: Tensor, bits: int) -> Tensor:
    if bits == 8:
        return pieces
    steps = pieces.reshape(-1, bits * PIECE)
    codes = quants(steps[:, : 4 * PIECE], PIECE, 4) << 4
    for extra in range(bits - 4):
        codes |= quants(steps[:, (4 + extra) * PIECE :][:, :PIECE], 4, 1) << 3 - extra
    return codes.view(len(pieces), -1)


def _six_bit_scales(headers: Tensor) -> tuple[Tensor, Tensor]:
    """The scale and the minimum of each of a block's groups: FP32 [n, 8, 1]."""
    import torch

    factors = headers[:, :4].view(torch.float16).float()
    first = headers[:, 4:12].unflatten(1, (2, 4))
    second = _split(headers[:, 12:], 4) | first >> 6 << 4
    both = factors[:, :, None] * torch.cat([first & 63, second], 2)
    return both[:, 0, :, None], both[:, 1, :, None]

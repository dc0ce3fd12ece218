"""GGUF's block formats: from a file's bytes to the layout of ops/packed.py, and on to FP32."""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING

from ep_plugin.formats.base import WeightFormat
from ep_plugin.ops.packed import LAYOUTS, PANEL, PIECE, STEP, num_steps

if TYPE_CHECKING:
    from torch import Generator, Tensor

    from ep_plugin.ops.device import Device

_WEIGHTS_AT_A_TIME = 1 << 24  # bounds the memory that repacking needs beside its result


class GgufFormat(WeightFormat):
    unit_hint = "check the format, and pass the rows as the GGUF file has them"
    activations, tile_depth = "q8_1", STEP

    def __init__(self, name: str, unit: tuple[int, int], factors: tuple[int, list[float]]) -> None:
        """`factors` has the place of a block's FP16 factors, and values for them that make random
        weights about 1."""
        self.name, self.unit, self.block, self._factors = name, unit, (1, unit[0]), factors
        self.ggml_type, self.layout = name.removeprefix("ggml_").upper(), LAYOUTS[name]
        # For each part of a panel, the bytes that a row has before the next row's turn.
        self._runs = PIECE, self.layout.step_bytes, self.layout.header_bytes

    @abstractmethod
    def take_apart(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Rows of a file to the pieces of all their steps, and each row's records and headers."""

    @abstractmethod
    def weights(self, pieces: Tensor, records: Tensor, headers: Tensor) -> Tensor:
        """From those parts, each as bytes [n, ...] of n steps or blocks, whichever are longer."""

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

        pieces, records, headers = self.take_apart(rows)
        records = F.pad(records, (0, self.layout.part_bytes(cols)[1] - records.shape[1]))
        panels = [
            part.reshape(len(rows) // PANEL, PANEL, -1, run).transpose(1, 2).flatten(1)
            for part, run in zip((pieces, records, headers), self._runs, strict=True)
            if run
        ]
        return torch.cat(panels, 1)

    def dequantize(self, data: Tensor, scales: Tensor | None, rows: int, cols: int) -> Tensor:
        """With the bits that ggml gives."""
        padded = num_steps(cols) * STEP
        count = len(data) * PANEL * padded // max(STEP, self.unit[0])
        parts = data.split([PANEL * size for size in self.layout.part_bytes(cols)], 1)
        by_row = (
            part.unflatten(1, (-1, PANEL, run)).transpose(1, 2).contiguous() if run else part
            for part, run in zip(parts, self._runs, strict=True)
        )
        weights = self.weights(*(part.reshape(count, part.numel() // count) for part in by_row))
        return weights.view(-1, padded)[:rows, :cols]

    def prepare(self, data: Tensor) -> None:
        from ep_plugin.ops.codebooks import codebook

        codebook(self.name, data.device)

    def codebook(self, beside: Tensor) -> Tensor:
        """As signed bytes."""
        import torch

        from ep_plugin.ops.codebooks import on_device

        return on_device(self.layout.codebook, beside.device).view(torch.int8)

    def random_rows(self, rows: int, cols: int, random: Generator) -> Tensor:
        import torch

        blocks = super().random_rows(rows, cols, random).view(rows, -1, self.unit[1])
        self._set_factors(blocks, torch.tensor(self._factors[1], device=random.device) * cols**-0.5)
        return blocks.flatten(1)

    def _set_factors(self, blocks: Tensor, factors: Tensor) -> None:
        halves = factors.half().view(blocks.dtype)
        blocks[..., self._factors[0] :][..., : len(halves)] = halves

"""GGUF formats that store a quant for each weight: a number, or the place of a level."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from ep_plugin.formats.bits import fields, halves, join, number, quants, split
from ep_plugin.formats.gguf import GgufFormat
from ep_plugin.ops.packed import GROUP, LEVELS, PIECE, STEP

if TYPE_CHECKING:
    from torch import Tensor

    Scales = tuple[Tensor, Tensor | None]

GROUPS = STEP // GROUP


def half_scales(records: Tensor, headers: Tensor) -> Scales:
    return halves(records), None


def half_scales_and_minimums(records: Tensor, headers: Tensor) -> Scales:
    both = halves(records)
    return both[:, ::2], -both[:, 1::2]


def six_bit_scales(records: Tensor, headers: Tensor) -> Scales:
    import torch

    first = headers[:, 4:12].unflatten(1, (2, 4))
    second = split(headers[:, 12:], 4) | first >> 6 << 4
    both = halves(headers[:, :4])[:, :, None] * torch.cat([first & 63, second], 2)
    return both[:, 0], both[:, 1]


class PlainFormat(GgufFormat):
    def __init__(
        self,
        name: str,
        unit: tuple[int, int],
        read: Callable[[Tensor], tuple[Tensor, Tensor, Tensor]],
        scales: Callable[[Tensor, Tensor], Scales],
        factors: tuple[int, list[float]],
    ) -> None:
        """`read` takes blocks [n, bytes] apart: the quants in the weights' order, the record and
        the header. From the last two, `scales` gives a block's scales and any minimums, each for
        an equal run of weights. Without minimums, the middle quant is zero."""
        super().__init__(name, unit, factors)
        self._read, self._scales = read, scales

    def take_apart(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        import torch.nn.functional as F

        parts = self._read(rows.reshape(-1, self.unit[1]))
        values, records, headers = (f.reshape(len(rows), -1) for f in parts)
        steps = F.pad(values, (0, -values.shape[1] % STEP)).reshape(-1, STEP)
        return self._to_pieces(steps), records, headers

    def weights(self, pieces: Tensor, records: Tensor, headers: Tensor) -> Tensor:
        scales, minimums = self._scales(records, headers)
        values = self._values(pieces.view(-1, self.layout.pieces * PIECE))
        values = values.view(*scales.shape, -1)
        if minimums is None:
            return scales[..., None] * values
        return scales[..., None] * (values + (1 << self.layout.pieces - 1)) - minimums[..., None]

    def _to_pieces(self, steps: Tensor) -> Tensor:
        import torch

        bits = self.layout.pieces
        codes = (steps << 8 - bits) ^ 0x80
        if bits == 8:
            return codes
        top, words = 2 if bits < 4 else 4, codes.view(-1, GROUPS, 2, 4, 4)
        order = (0, 2, 1, 4, 3) if top == 2 else (0, 1, 3, 4, 2)
        pieces = [join(words.permute(order) >> 8 - top, top)]
        by_byte = codes.view(-1, GROUPS, 8, 4).transpose(2, 3)
        pieces += [number(by_byte >> 7 - bit & 1).flatten(1) for bit in range(top, bits)]
        return torch.cat(pieces, 1)

    def _values(self, steps: Tensor) -> Tensor:
        """The quants, less the middle one."""
        import torch

        bits, codes = self.layout.pieces, steps
        if bits < 4:
            by_half = quants(steps[:, : 2 * PIECE], 4, 2).view(-1, 2, GROUPS, PIECE)
            codes = by_half.transpose(1, 2).flatten(1) << 6
        elif bits < 8:
            codes = quants(steps[:, : 4 * PIECE], PIECE, 4) << 4
        for bit in range(2 if bits < 4 else 4 if bits < 8 else 8, bits):
            codes |= quants(steps[:, bit * PIECE :][:, :PIECE], 4, 1) << 7 - bit
        return codes.view(torch.int8) >> 8 - bits


class LevelFormat(PlainFormat):
    """A quant of four bits names one of the codebook's levels."""

    def _to_pieces(self, steps: Tensor) -> Tensor:
        return join(steps.view(-1, GROUPS, 2, 4, 4).transpose(2, 3), 4)

    def _values(self, steps: Tensor) -> Tensor:
        places = fields(steps, 4).view(-1, 4, 2, 4).transpose(1, 2).flatten().int()
        return self.codebook(steps)[:LEVELS].index_select(0, places)

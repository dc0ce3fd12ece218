"""GGUF's I-quants of one to three bits, whose weights are entries of a grid, with signs.

In each piece of a step, group g has word g. The first piece has the low bytes of the group's four
indices. Where it has eight, of four weights each, the second piece has those of its second half.

If a last piece follows, it has the signs: bit 4j + e is that of weight 8e + j. Where GGUF leaves
out every eighth sign, because it makes their number even, a nibble holds the XOR of the signs up to
its own. The eighth nibble, which would be zero, then has the group's four spare bits.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from ep_plugin.formats.bits import fields, halves, join, number
from ep_plugin.formats.gguf import GgufFormat
from ep_plugin.ops.packed import LEVELS, PIECE

if TYPE_CHECKING:
    from torch import Tensor


class Stored(NamedTuple):
    """Of n blocks."""

    indices: Tensor  # their low bytes
    signs: Tensor | None  # from all_signs() or even_signs()
    records: Tensor
    header: Tensor


class Decoded(NamedTuple):
    d: Tensor  # two bytes
    factors: Tensor  # s stands for 2s + 1
    high: Tensor | None = None  # what each index has above its low byte
    signs: Tensor | None = None  # for each eight weights, if no piece has them


def all_signs(data: Tensor) -> Tensor:
    """From a bit for each weight, in their order."""
    return join(fields(data).view(-1, 8, 4, 8).transpose(2, 3))


def even_signs(sevens: Tensor, spare: Tensor) -> Tensor:
    """From bits [n, 8, 28] and [n, 8, 4]."""
    import torch

    parities = sevens.reshape(-1, 8, 4, 7).transpose(2, 3).cumsum(2, dtype=torch.uint8) & 1
    return join(torch.cat([parities, spare[:, :, None]], 2))


def ternary_records(nibbles: Tensor) -> Tensor:
    """IQ1's, from a nibble for each index. Byte e of a word has the e-th of two groups."""
    return join(nibbles.reshape(-1, 4, 2, 4).transpose(2, 3), 4)


def ternary_nibbles(records: Tensor) -> Tensor:
    return fields(records, 4).view(-1, 4, 4, 2).transpose(2, 3).reshape(-1, 8, 4)


class GridFormat(GgufFormat):
    def __init__(
        self,
        name: str,
        block_bytes: int,
        read: Callable[[Tensor], Stored],
        decode: Callable[[Tensor, Tensor, Tensor], Decoded],
        step: float,
        factors: tuple[int, list[float]],
        is_even: bool = False,
    ) -> None:
        """`decode` takes the records, the header and the top nibble of each word of signs. `step`
        is what d times the smallest factor makes of a level of one."""
        super().__init__(name, (256, block_bytes), factors)
        self._read, self._decode, self._step, self._is_even = read, decode, step, is_even
        self._index_pieces = max(1, self.layout.pieces - 1)

    def take_apart(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        import torch

        indices, signs, records, header = self._read(rows.reshape(-1, self.unit[1]))
        pieces = [indices.reshape(-1, 4, self._index_pieces, 4).transpose(1, 2).flatten(1)]
        pieces += [] if signs is None else [signs.view(-1, PIECE)]
        return torch.cat(pieces, 1), records.reshape(len(rows), -1), header.reshape(len(rows), -1)

    def weights(self, pieces: Tensor, records: Tensor, headers: Tensor) -> Tensor:
        import torch

        count, steps = len(pieces), pieces.view(-1, self.layout.pieces, 4, 4)
        nibbles = fields(steps[:, -1], 4).view(count, 8, 8)
        d, factors, high, signs = self._decode(records, headers, nibbles[..., 7].clone())
        if signs is None:
            if self._is_even:
                nibbles[..., 7] = 0
                nibbles = nibbles ^ nibbles.roll(1, 2)
            signs = fields(nibbles[..., None])[..., :4].transpose(2, 3)
        indices = steps[:, : self._index_pieces].transpose(1, 2).flatten().int()
        if high is not None:
            indices |= high.flatten().int() << 8
        plus, minus = (t.index_select(0, indices).view(count, 32, 8) for t in self._entries(pieces))
        values = torch.where(signs.reshape(count, 32, -1).bool(), minus, plus)
        scales = halves(d) * (2 * factors.flatten(1) + 1) * self._step
        return scales[..., None] * values.view(*scales.shape, -1)

    def _entries(self, beside: Tensor) -> tuple[Tensor, Tensor]:
        """Without a sign, and with one."""
        import torch

        codebook = self.codebook(beside)
        entries = codebook[LEVELS:].view(-1, 4)
        if self._index_pieces == 2:
            return entries, -entries
        places = fields(entries.view(torch.uint8), 4).long()
        return codebook[places], codebook[places + 4]


def three_bit_numbers(bits: Tensor) -> Tensor:
    return number(bits.unflatten(-1, (-1, 3)))

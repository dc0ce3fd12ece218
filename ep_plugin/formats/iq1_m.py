"""GGUF's IQ1_M: 32 indices' low bytes, a nibble for each, and 16 scales of 3 bits around FP16 d.

A nibble has three more bits of the index and the sign of its shift. Each word of the header has a
step's scales, and then a byte of d.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ep_plugin.formats.bits import fields, join
from ep_plugin.formats.grid import (
    Decoded,
    GridFormat,
    Stored,
    ternary_nibbles,
    ternary_records,
    three_bit_numbers,
)

if TYPE_CHECKING:
    from torch import Tensor


def _read(b: Tensor) -> Stored:
    import torch

    rest = fields(b[:, 48:]).view(-1, 2, 2, 16)
    header = join(torch.cat([rest[..., :12].flatten(2), rest[..., 12:].flatten(2)], 2))
    return Stored(b[:, :32], None, ternary_records(fields(b[:, 32:48], 4)), header)


def _decode(records: Tensor, header: Tensor, spare: Tensor) -> Decoded:
    nibbles, words = ternary_nibbles(records), header.view(-1, 2, 4)
    scales = three_bit_numbers(fields(words[..., :3]))
    return Decoded(words[..., 3], scales, nibbles & 7, nibbles >> 3)


class Iq1M(GridFormat):
    def _set_factors(self, blocks: Tensor, factors: Tensor) -> None:
        tops = blocks[..., self._factors[0] :: 2]
        tops.copy_(tops & 15 | fields(factors.half().view(blocks.dtype), 4) << 4)


FORMAT = Iq1M("iq1_m", 56, _read, _decode, step=1 / 8, factors=(49, [1 / 7.4]))

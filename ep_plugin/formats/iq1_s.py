"""GGUF's IQ1_S: FP16 d, 32 indices' low bytes, and 16 more bits for each group.

Those are three of each index, a scale of 3 bits and the sign of the group's shift. In the records,
the last four are the top bits of the indices' nibbles.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ep_plugin.formats.bits import fields, number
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
    rest = fields(b[:, 34:]).view(-1, 8, 16)
    nibbles = three_bit_numbers(rest[..., :12]) | rest[..., 12:] << 3
    return Stored(b[:, 2:34], None, ternary_records(nibbles), b[:, :2])


def _decode(records: Tensor, header: Tensor, spare: Tensor) -> Decoded:
    nibbles = ternary_nibbles(records)
    tops = nibbles >> 3
    return Decoded(header, number(tops[..., :3]), nibbles & 7, tops[..., 3:].expand(-1, -1, 4))


FORMAT = GridFormat("iq1_s", 50, _read, _decode, step=1 / 8, factors=(0, [1 / 7.4]))

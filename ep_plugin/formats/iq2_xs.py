"""GGUF's IQ2_XS: FP16 d, 32 indices of 9 bits with 7 signs each, and 16 scales of 4 bits.

The spare bits are the indices' ninth, and the records have the scales.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ep_plugin.formats.bits import fields
from ep_plugin.formats.grid import Decoded, GridFormat, Stored, even_signs

if TYPE_CHECKING:
    from torch import Tensor


def _read(b: Tensor) -> Stored:
    rest = fields(b[:, 3:66:2]).view(-1, 8, 4, 8)
    return Stored(b[:, 2:66:2], even_signs(rest[..., 1:], rest[..., 0]), b[:, 66:], b[:, :2])


def _decode(records: Tensor, header: Tensor, spare: Tensor) -> Decoded:
    return Decoded(header, fields(records, 4), high=fields(spare[..., None])[..., :4])


FORMAT = GridFormat("iq2_xs", 74, _read, _decode, step=1 / 8, factors=(0, [1 / 51]), is_even=True)

"""GGUF's IQ3_XXS: FP16 d, 64 indices, and for each group 28 signs and a scale of 4 bits."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ep_plugin.formats.bits import fields
from ep_plugin.formats.grid import Decoded, GridFormat, Stored, even_signs

if TYPE_CHECKING:
    from torch import Tensor


def _read(b: Tensor) -> Stored:
    rest = fields(b[:, 66:]).view(-1, 8, 32)
    return Stored(b[:, 2:66], even_signs(rest[..., :28], rest[..., 28:]), b[:, :0], b[:, :2])


def _decode(records: Tensor, header: Tensor, spare: Tensor) -> Decoded:
    return Decoded(header, spare)


FORMAT = GridFormat("iq3_xxs", 98, _read, _decode, step=1 / 4, factors=(0, [1 / 150]), is_even=True)

"""GGUF's IQ2_XXS: FP16 d, and for each group four indices, 28 signs and a scale of 4 bits."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ep_plugin.formats.bits import fields
from ep_plugin.formats.grid import Decoded, GridFormat, Stored, even_signs

if TYPE_CHECKING:
    from torch import Tensor


def _read(b: Tensor) -> Stored:
    groups = b[:, 2:].unflatten(1, (8, 8))
    rest = fields(groups[..., 4:])
    return Stored(groups[..., :4], even_signs(rest[..., :28], rest[..., 28:]), b[:, :0], b[:, :2])


def _decode(records: Tensor, header: Tensor, spare: Tensor) -> Decoded:
    return Decoded(header, spare)


FORMAT = GridFormat("iq2_xxs", 66, _read, _decode, step=1 / 8, factors=(0, [1 / 51]), is_even=True)

"""GGUF's IQ2_S: FP16 d, 32 indices' low bytes, 256 signs, 2 more bits of each index, 16 scales.

A record has a word of scales, and one where byte e has those bits of each group's e-th index.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ep_plugin.formats.bits import fields, join
from ep_plugin.formats.grid import Decoded, GridFormat, Stored, all_signs

if TYPE_CHECKING:
    from torch import Tensor


def _read(b: Tensor) -> Stored:
    import torch

    high = join(fields(b[:, 66:74], 2).view(-1, 2, 4, 4).transpose(2, 3), 2)
    records = torch.cat([part.unflatten(1, (2, 4)) for part in (b[:, 74:], high)], 2)
    return Stored(b[:, 2:34], all_signs(b[:, 34:66]), records, b[:, :2])


def _decode(records: Tensor, header: Tensor, spare: Tensor) -> Decoded:
    scales, high = records.view(-1, 2, 2, 4).unbind(2)
    return Decoded(header, fields(scales, 4), fields(high, 2).view(-1, 4, 4).transpose(1, 2))


FORMAT = GridFormat("iq2_s", 82, _read, _decode, step=1 / 8, factors=(0, [1 / 51]))

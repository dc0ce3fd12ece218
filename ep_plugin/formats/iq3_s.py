"""GGUF's IQ3_S: FP16 d, 64 indices' low bytes, their ninth bits, 256 signs and 8 scales.

Byte p of a record has that bit of each half group's p-th index. The header has d and the scales.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ep_plugin.formats.bits import fields, join
from ep_plugin.formats.grid import Decoded, GridFormat, Stored, all_signs

if TYPE_CHECKING:
    from torch import Tensor


def _read(b: Tensor) -> Stored:
    import torch

    high = join(fields(b[:, 66:74]).view(-1, 2, 8, 4).transpose(2, 3))
    header = torch.cat([b[:, :2], b[:, 106:]], 1)
    return Stored(b[:, 2:66], all_signs(b[:, 74:106]), high, header)


def _decode(records: Tensor, header: Tensor, spare: Tensor) -> Decoded:
    high = fields(records).view(-1, 4, 8).transpose(1, 2)
    return Decoded(header[:, :2], fields(header[:, 2:], 4), high)


FORMAT = GridFormat("iq3_s", 110, _read, _decode, step=1, factors=(0, [1 / 150]))

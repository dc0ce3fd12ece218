"""GGUF's MXFP4: an E8M0 scale and 32 E2M1 codes. ggml doubles the codes and halves the scale."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ep_plugin.formats.bits import quants
from ep_plugin.formats.plain import LevelFormat

if TYPE_CHECKING:
    from torch import Tensor

    from ep_plugin.formats.plain import Scales


def _scales(records: Tensor, headers: Tensor) -> Scales:
    import torch

    powers = records.int()
    bits = torch.where(powers < 2, (powers + 1) << 21, (powers - 1) << 23)  # two are subnormal
    return bits.view(torch.float32), None


class GgmlMxfp4(LevelFormat):
    def _set_factors(self, blocks: Tensor, factors: Tensor) -> None:
        blocks[..., :1] = factors.log2().round() + 128


FORMAT = GgmlMxfp4(
    "ggml_mxfp4",
    unit=(32, 17),
    read=lambda b: (quants(b[:, 1:], 16, 4), b[:, :1], b[:, :0]),
    scales=_scales,
    factors=(0, [1 / 5.9]),
)

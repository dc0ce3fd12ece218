"""FP8 weights with an FP32 scale for each row. A scale for a whole tensor is repeated for its rows.

All else is as with blocks. So activations keep a scale for each 128 values, which is finer than
the one for a token or a tensor that such checkpoints are made for.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ep_plugin.formats.fp8_block import Fp8Block

if TYPE_CHECKING:
    from torch import Generator, Tensor


class Fp8Channel(Fp8Block):
    name = short_name = "fp8_channel"
    block, scales_suffix = (1, 0), "_scale"

    def dequantize(self, data: Tensor, scales: Tensor | None, rows: int, cols: int) -> Tensor:
        assert scales is not None
        return data.float() * scales


class Fp8PerTensor(Fp8Channel):
    """The engines have other kernels for it. It is the same format to a profile."""

    short_name = "fp8_tensor"

    def random_scales(self, experts: int, rows: int, cols: int, random: Generator) -> Tensor:
        return super().random_scales(experts, 1, cols, random).repeat(1, rows, 1)


FORMAT, PER_TENSOR = Fp8Channel(), Fp8PerTensor()

"""Two e2m1 codes a byte, low nibble first, and an e8m0 scale as uint8 for each 32 columns."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from ep_plugin.abi import MXFP4_BLOCK as GROUP
from ep_plugin.formats.base import WeightFormat
from ep_plugin.tuning.settings import Tile

if TYPE_CHECKING:
    from torch import Generator, Tensor

    from ep_plugin.ops.device import Device


class Mxfp4(WeightFormat):
    name = "mxfp4"
    unit, unit_hint = (GROUP, GROUP // 2), "pass two codes in a byte, and the scales apart"
    block = (1, GROUP)
    scales_dtype = "uint8"

    def dequantize(self, data: Tensor, scales: Tensor | None, rows: int, cols: int) -> Tensor:
        from ep_plugin.reference import dequantize_fp4

        assert scales is not None
        return dequantize_fp4(data, scales)

    def pack(
        self, data: Tensor, scales: Tensor | None, device: Device
    ) -> tuple[Tensor, Tensor | None]:
        """The kernels read words."""
        if any(offset % 4 for offset in (data.storage_offset(), *data.stride()[:2])):
            data = data.new_empty(data.shape).copy_(data)
        return super().pack(data, scales, device)

    def tile_flaws(self, tile: Tile) -> Iterator[tuple[str, str]]:
        if tile.depth < GROUP:
            yield "depth", f"is {tile.depth}, and an MXFP4 scale covers {GROUP}"

    def random_scales(self, experts: int, rows: int, cols: int, random: Generator) -> Tensor:
        """Random codes are about 3 in size."""
        import torch

        shape, least = self.scales_shape(experts, rows, cols), 127 - 2 - cols.bit_length() // 2
        return torch.randint(
            least, least + 2, shape, generator=random, dtype=torch.uint8, device=random.device
        )


class Mxfp4WithFp8(Mxfp4):
    """For models that are meant to run with FP8 activations. It is the same format to a profile."""

    short_name, allows_fp8 = "mxfp4_fp8", True


FORMAT, WITH_FP8 = Mxfp4(), Mxfp4WithFp8()

"""Two e2m1 codes a byte, low nibble first, and an e8m0 scale as uint8 for each 32 columns."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from ep_plugin.abi import MXFP4_BLOCK as GROUP
from ep_plugin.formats.base import WeightFormat, codes_of
from ep_plugin.tuning.settings import Tile

if TYPE_CHECKING:
    from torch import Generator, Tensor

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def e2m1_values(data: Tensor) -> Tensor:
    import torch

    values = data.new_tensor([*_E2M1, *(-value for value in _E2M1)], dtype=torch.float32)
    return values[codes_of(data).int()]


class Mxfp4(WeightFormat):
    name = "mxfp4"
    unit, unit_hint = (GROUP, GROUP // 2), "pass two codes in a byte, and the scales apart"
    block = (1, GROUP)
    scales_dtype = "uint8"

    def dequantize(self, data: Tensor, scales: Tensor | None, rows: int, cols: int) -> Tensor:
        import torch

        assert scales is not None
        # 2^-127 is a subnormal, so it is not its exponent field alone.
        factors = (scales.int() << 23).clamp(min=1 << 22).view(torch.float32)
        factors = factors.masked_fill(scales == 255, torch.nan)
        return (e2m1_values(data).view(*scales.shape, GROUP) * factors[..., None]).flatten(1)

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

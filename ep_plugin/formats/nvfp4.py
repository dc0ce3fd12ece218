"""e2m1 codes, with an e4m3 scale for each 16 columns and an FP32 scale for each expert. A weight is
the product of the three."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ep_plugin.abi import NVFP4_BLOCK as GROUP
from ep_plugin.abi import STEP_COLS
from ep_plugin.formats.base import WeightFormat, is_like, show
from ep_plugin.formats.nibbles import Nibbles
from ep_plugin.ops import records

if TYPE_CHECKING:
    from torch import Generator, Tensor

_PER_STEP = STEP_COLS // GROUP


class Nvfp4(Nibbles):
    name = "nvfp4"
    unit, block = (GROUP, GROUP // 2), (1, GROUP)
    scales_dtype = "float8_e4m3fn"
    extras = ("global_scales",)

    def check_unpacked(
        self, scales: Tensor | None, shape: list[int], data: Tensor, extras: dict[str, Tensor]
    ) -> None:
        WeightFormat.checked_scales(self, scales, shape, data, extras)
        if not is_like(factors := extras.get("global_scales"), ("float32",), shape[:1], data):
            raise ValueError(
                f"nvfp4 needs global_scales, torch.float32 {shape[:1]} on {data.device}, by which "
                f"each expert's weights are multiplied, not {show(factors)}"
            )

    def pack_scales(self, scales: Tensor, cols: int, **extras: Tensor) -> Tensor:
        """`global_scales` may also be [experts, parts], for equal parts of the rows."""
        import torch

        codes, (experts, rows, _) = scales.view(torch.uint8), scales.shape
        factors = extras["global_scales"].detach().reshape(experts, -1, 1)
        factors = factors.repeat_interleave(rows // factors.shape[1], 1)
        # The kernels read e4m3's NaN as a number, so the row's factor carries it.
        factors = factors.masked_fill((codes & 0x7F == 0x7F).any(2, keepdim=True), torch.nan)
        parts = records.to_panels(codes, _PER_STEP), records.to_panels(factors.repeat(1, 1, 2), 2)
        return records.by_step(torch.cat(parts, 2))

    def dequantize(self, data: Tensor, scales: Tensor | None, rows: int, cols: int) -> Tensor:
        import torch

        from ep_plugin.reference import e2m1_values

        assert scales is not None
        own = records.from_panels(scales[:, :-1], rows)[:, : cols // GROUP]
        factors = records.from_panels(scales[:, -1:].view(torch.float32), rows)[:, :1]
        blocks = e2m1_values(data).view(rows, -1, GROUP)
        return (blocks * own.view(torch.float8_e4m3fn).float()[..., None]).flatten(1) * factors

    def random_scales(self, experts: int, rows: int, cols: int, random: Generator) -> Tensor:
        """From 64 to 240."""
        import torch

        shape, device = self.scales_shape(experts, rows, cols), random.device
        codes = torch.randint(0x68, 0x78, shape, generator=random, dtype=torch.uint8, device=device)
        return codes.view(torch.float8_e4m3fn)

    def random_extras(
        self, experts: int, rows: int, cols: int, random: Generator
    ) -> dict[str, Tensor]:
        """Random codes are about 3 in size, and random scales about 150."""
        import torch

        factors = torch.rand(experts, generator=random, device=random.device) / 2 + 0.75
        return {"global_scales": factors * cols**-0.5 / 450}


FORMAT = Nvfp4()

"""Unsigned 4-bit codes. A weight is (code - zero point) x scale, with a 16-bit scale for each group
of a row. Without zero points, that is 8."""

from __future__ import annotations

from math import gcd
from typing import TYPE_CHECKING

from ep_plugin.abi import GROUP_COLS, STEP_COLS
from ep_plugin.formats.base import is_like, show
from ep_plugin.formats.bits import fields
from ep_plugin.formats.nibbles import Nibbles
from ep_plugin.ops import records

if TYPE_CHECKING:
    from torch import Generator, Tensor


class Int4(Nibbles):
    name = "int4"
    unit = (GROUP_COLS, GROUP_COLS // 2)
    scales_dtype = "bfloat16"
    fast_dtypes = ("bfloat16", "float16")
    extras = ("zero_points",)

    def __init__(self, group: int = GROUP_COLS, has_zero_points: bool = False) -> None:
        """These two say how a model is cut and what random weights are like. A matrix goes by the
        tensors that it is given, and all are the same format to a profile."""
        self.block, self.has_zero_points = (1, group), has_zero_points
        if group != GROUP_COLS or has_zero_points:
            self.short_name = f"int4_g{group}" + "_zp" * has_zero_points

    def check_unpacked(
        self, scales: Tensor | None, shape: list[int], data: Tensor, extras: dict[str, Tensor]
    ) -> None:
        experts, rows, cols = shape
        groups = max([1, *getattr(scales, "shape", ())[2:3]])
        own = [experts, rows, groups]
        if cols % (groups * GROUP_COLS) or not is_like(scales, self.fast_dtypes, own, data):
            raise ValueError(
                f"int4 scales must be bfloat16 or float16 [{experts}, {rows}, groups] on "
                f"{data.device}, for equal groups of a multiple of {GROUP_COLS} of the {cols} "
                f"columns, not {show(scales)}"
            )
        if extras and not is_like(zeros := extras["zero_points"], ("uint8",), own, data):
            raise ValueError(
                f"zero_points must be torch.uint8 {own} on {data.device}, one for each scale, not "
                f"{show(zeros)}"
            )

    def pack_scales(self, scales: Tensor, cols: int, **extras: Tensor) -> Tensor:
        """A group that is longer than a step, or out of step, has its scale more than once."""
        import torch

        group = cols // scales.shape[2]
        covered = STEP_COLS if group == cols else gcd(group, STEP_COLS)
        parts = [
            records.to_panels(part.repeat_interleave(-(-group // covered), 2), STEP_COLS // covered)
            for part in (scales, *extras.values())
        ]
        return records.by_step(torch.cat(parts, 3).view(scales.dtype))

    def dequantize(self, data: Tensor, scales: Tensor | None, rows: int, cols: int) -> Tensor:
        import torch

        assert scales is not None
        has_zeros = records.has_zero_points(scales)
        count = records.record_bytes(scales) // (2 + has_zeros)

        def spread(panels: Tensor) -> Tensor:
            values = records.from_panels(panels, rows).float()
            return values.repeat_interleave(STEP_COLS // count, 1)[:, :cols]

        own, rest = scales.tensor_split([records.PANEL * count], 2)
        zeros = spread(rest.view(torch.uint8)) if has_zeros else 8
        return torch.mul(fields(data, 4).float() - zeros, spread(own))

    def random_scales(self, experts: int, rows: int, cols: int, random: Generator) -> Tensor:
        """Random codes are about 4.6 in size."""
        import torch

        shape = self.scales_shape(experts, rows, cols)
        factors = torch.rand(shape, generator=random, device=random.device) + 0.5
        return factors.mul_(cols**-0.5 / 4.6).bfloat16()

    def random_extras(
        self, experts: int, rows: int, cols: int, random: Generator
    ) -> dict[str, Tensor]:
        import torch

        if not self.has_zero_points:
            return {}
        shape, device = self.scales_shape(experts, rows, cols), random.device
        zeros = torch.randint(6, 10, shape, generator=random, dtype=torch.uint8, device=device)
        return {"zero_points": zeros}


FORMAT = Int4()  # as Kimi K2 Thinking has it
VARIANTS = (Int4(STEP_COLS), Int4(STEP_COLS, True))  # as most GPTQ and most AWQ models have it

"""FP8 weights with an FP32 scale for each 128x128 block. Activations become FP8 in groups of 128.

Checkpoints have OCP's encoding, and gfx942 multiplies FNUZ. There the same byte is worth half as
much, so the scales double and no value is rounded.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from ep_plugin.abi import FP8_BLOCK
from ep_plugin.formats.base import WeightFormat
from ep_plugin.tuning.gpus import Gpu
from ep_plugin.tuning.settings import Tile

if TYPE_CHECKING:
    from torch import Generator, Tensor

    from ep_plugin.ops.device import Device


class Fp8Block(WeightFormat):
    name, short_name = "fp8_block", "fp8"
    dtypes = ("float8_e4m3fn", "float8_e4m3fnuz")
    block: tuple[int, int] = (FP8_BLOCK, FP8_BLOCK)
    scales_dtype, scales_suffix = "float32", "_scale_inv"
    activations, tile_depth = "fp8", FP8_BLOCK

    def dequantize(self, data: Tensor, scales: Tensor | None, rows: int, cols: int) -> Tensor:
        assert scales is not None
        spread = scales.repeat_interleave(FP8_BLOCK, 0).repeat_interleave(FP8_BLOCK, 1)
        return data.float() * spread[:rows, :cols]

    def pack(
        self, data: Tensor, scales: Tensor | None, device: Device
    ) -> tuple[Tensor, Tensor | None]:
        if data.dtype == self.torch_dtypes[1] and device.arch not in ("gfx942", "cpu"):
            raise ValueError(
                f"float8_e4m3fnuz is the FP8 of gfx942, and this GPU is {device.arch}; "
                "pass the checkpoint's float8_e4m3fn"
            )
        if scales is None or not self._needs_fnuz(data, device):
            return super().pack(data, scales, device)
        copy, scales = data.new_empty(data.shape), scales.detach().clone()
        return self.adapt_in_place(copy.copy_(data.detach()), scales, device), scales

    def adapt_in_place(self, data: Tensor, scales: Tensor | None, device: Device) -> Tensor:
        import torch

        if scales is None or not self._needs_fnuz(data, device):
            return data
        for codes in data.view(torch.uint8):  # an expert at a time, as the masks take memory
            codes.masked_fill_(codes == 0x80, 0)  # OCP's -0 would be NaN
            codes.masked_fill_(codes & 0x7F == 0x7F, 0x80)  # and its NaNs would be numbers
        scales.mul_(2)
        return data.view(device.fp8)

    def _needs_fnuz(self, data: Tensor, device: Device) -> bool:
        return (data.dtype, device.fp8) == self.torch_dtypes

    def round_activations(self, x: Tensor, data: Tensor) -> Tensor:
        from ep_plugin.reference import round_to

        return round_to(x, data.dtype)

    def why_not(self, gpu: Gpu) -> str | None:
        return gpu.why_no_fp8()

    def tile_flaws(self, tile: Tile) -> Iterator[tuple[str, str]]:
        yield from super().tile_flaws(tile)
        if tile.features > self.block[0] > 1:
            yield "features", f"is {tile.features}, and an FP8 scale covers only {FP8_BLOCK}"

    def random_rows(self, rows: int, cols: int, random: Generator) -> Tensor:
        import torch

        data = torch.randn((rows, cols), generator=random, device=random.device)
        return data.mul_(64).clamp_(-448, 448).to(torch.float8_e4m3fn)

    def random_scales(self, experts: int, rows: int, cols: int, random: Generator) -> Tensor:
        """Powers of two, as DeepGEMM wants them."""
        import torch

        shape = self.scales_shape(experts, rows, cols)
        factors = 1 << torch.randint(2, shape, generator=random, device=random.device)
        return factors.float() * 2.0 ** -(6 + (cols.bit_length() + 1) // 2)


FORMAT = Fp8Block()

"""Weights in bfloat16, float16 or float32."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ep_plugin.formats.base import WeightFormat

if TYPE_CHECKING:
    import torch
    from torch import Generator, Tensor

_HINTS = {
    "torch.float8_e4m3fn": " (for FP8 pass format='fp8_block' and scales)",
    "torch.uint8": " (for bytes name their format, such as format='q4_k' or format='mxfp4')",
}


class Dense(WeightFormat):
    name, short_name = "dense", "bf16"
    dtypes = ("bfloat16", "float16", "float32")
    quantized = False

    def dequantize(self, data: Tensor, scales: Tensor | None, rows: int, cols: int) -> Tensor:
        return data.float()

    def dtype_hint(self, dtype: torch.dtype) -> str:
        return _HINTS.get(str(dtype), "")

    def random_rows(self, rows: int, cols: int, random: Generator) -> Tensor:
        import torch

        data = torch.randn((rows, cols), generator=random, device=random.device)
        return data.mul_(cols**-0.5).bfloat16()


FORMAT = Dense()

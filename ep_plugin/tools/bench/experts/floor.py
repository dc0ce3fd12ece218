"""The least time of a point, from what this GPU is measured to copy and to multiply."""

from collections.abc import Callable
from functools import partial
from statistics import median
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ep_plugin.experts.timing import Inputs, Round, microseconds
from ep_plugin.formats import WeightFormat
from ep_plugin.ops.device import describe
from ep_plugin.tools.bench.experts.report import Floor

_COPY_BYTES, _SIDE = 1 << 30, 8192


class Rates(NamedTuple):
    bytes_per_us: float  # read plus written
    flops_per_us: float

    @classmethod
    def measure(cls, format: WeightFormat, device: torch.device) -> Self:
        """The matmul is in the type that the format's kernels multiply in."""
        source = torch.randn(_COPY_BYTES // 4, device=device)
        copy_us = _median_us(partial(torch.neg, source, out=torch.empty_like(source)), source)
        a, b = torch.randn((2, _SIDE, _SIDE), dtype=torch.bfloat16, device=device)
        multiply: Callable[[], Tensor] = partial(torch.mm, a, b.T)
        takes_fp8 = describe(device).runs_hopper or describe(device).has_scaled_fp4
        if format.activations == "fp8" or (format.allows_fp8 and takes_fp8):
            a, b, one = a.to(describe(device).fp8), b.to(describe(device).fp8), source.new_ones(())
            multiply = partial(torch._scaled_mm, a, b.T, one, one, out_dtype=torch.bfloat16)
        elif format.activations == "q8_1" and describe(device).has_int8_mma:
            a, b = (a * 16).to(torch.int8), (b * 16).to(torch.int8)
            multiply = partial(torch._int_mm, a, b.T)
        return cls(2 * _COPY_BYTES / copy_us, 2 * _SIDE**3 / _median_us(multiply, source))

    def floor(self, num_bytes: float, flops: float) -> Floor:
        times = (num_bytes / self.bytes_per_us, flops / self.flops_per_us)
        return Floor(max(times), *times, self.bytes_per_us / 1e3, self.flops_per_us / 1e6)


def _median_us(call: Callable[[], Tensor], on_device: Tensor) -> float:
    unused = Inputs(on_device, on_device, on_device)
    return median(microseconds([Round([lambda _: call()], [unused] * 2, False)], 3, 9)[0])

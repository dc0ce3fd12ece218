"""Experts as the engines keep them on a layer: `w13_weight`, with gate above up, and `w2_weight`.
Each is in the checkpoint's own layout, and may have scales under its name and a suffix."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ep_plugin.experts.matrix import ExpertMatrix
from ep_plugin.experts.swiglu import Experts
from ep_plugin.formats import WeightFormat
from ep_plugin.ops.device import describe
from ep_plugin.tuning.settings import TileSpan

_NAMES = ("w13_weight", "w2_weight")


class Stacked(NamedTuple):
    format: WeightFormat
    scales_suffix: str

    def allocate(
        self, experts: int, hidden: int, inner: int, dtype: torch.dtype
    ) -> Iterator[tuple[str, Tensor, bool]]:
        """Each tensor that a loader is to fill, between its name and whether it holds scales."""
        for name, shape in zip(_NAMES, ((2 * inner, hidden), (hidden, inner)), strict=True):
            data, scales = self.format.allocate(experts, *shape, dtype)
            yield name, data, False
            if scales is not None:
                yield name + self.scales_suffix, scales, True

    def adapt_in_place(self, layer: Any) -> None:
        for data, scales in self._parameters(layer):
            if scales is not None:
                data.data = self.format.adapt_in_place(data.data, scales, describe(data.device))

    def experts(
        self,
        layer: Any,
        expert_map: Tensor | None,
        swiglu_limit: float | None,
        tuned: tuple[TileSpan, ...] = (),
    ) -> Experts:
        """Views of the parameters as they are now."""
        (both, scales), (down, down_scales) = self._parameters(layer)
        if self.format.dtypes == ("uint8",):  # a loader may want another type for the same bytes
            both, down = both.view(torch.uint8), down.view(torch.uint8)
        gate, up = both.chunk(2, dim=1)
        gate_scales, up_scales = (None, None) if scales is None else scales.chunk(2, dim=1)
        return Experts(
            ExpertMatrix(gate, self.format.name, gate_scales),
            ExpertMatrix(up, self.format.name, up_scales),
            ExpertMatrix(down, self.format.name, down_scales),
            expert_map,
            swiglu_limit,
            tuned=tuned,
        )

    def _parameters(self, layer: Any) -> Iterator[tuple[Tensor, Tensor | None]]:
        dtype = self.format.torch_scales_dtype
        for name in _NAMES:
            scales = getattr(layer, name + self.scales_suffix).data.view(dtype) if dtype else None
            yield getattr(layer, name), scales

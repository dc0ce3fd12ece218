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

Weights = tuple[Tensor, Tensor | None]  # and their scales


def matrices_of(
    format: WeightFormat, *parts: Weights
) -> tuple[ExpertMatrix, ExpertMatrix, ExpertMatrix]:
    """Gate, up and down, as views of w13 and w2."""
    (both, scales), (down, down_scales) = parts
    if format.dtypes == ("uint8",):  # a loader may want another type for the same bytes
        both, down = both.view(torch.uint8), down.view(torch.uint8)
    gate, up = both.chunk(2, dim=1)
    gate_scales, up_scales = (None, None) if scales is None else scales.chunk(2, dim=1)
    return (
        ExpertMatrix(gate, format, gate_scales),
        ExpertMatrix(up, format, up_scales),
        ExpertMatrix(down, format, down_scales),
    )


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
        matrices = matrices_of(self.format, *self._parameters(layer))
        return Experts(*matrices, expert_map, swiglu_limit, tuned=tuned)

    def holds(self, *linears: Any) -> bool:
        """Whether each of these layers has a weight in this format, and nothing else."""

        def layout(tensors: dict[str, Tensor | None]) -> dict[str, object]:
            return {name: (t.dtype, t.shape) for name, t in tensors.items() if t is not None}

        for linear in linears:
            own = {name: tensor[None] for name, tensor in linear.named_parameters()}
            size = (linear.output_size_per_partition, linear.input_size_per_partition)
            with torch.device("meta"):
                data, scales = self.format.allocate(1, *size, linear.params_dtype)
            if layout(own) != layout({"weight": data, "weight" + self.scales_suffix: scales}):
                return False
        return True

    def mlp(self, gate_up: Any, down: Any, swiglu_limit: float | None) -> Experts:
        """Views of two linear layers that it holds(), as one expert."""
        parts = (self._parameter(linear, "weight") for linear in (gate_up, down))
        stacks = ((data[None], None if own is None else own[None]) for data, own in parts)
        return Experts(*matrices_of(self.format, *stacks), None, swiglu_limit)

    def _parameters(self, layer: Any) -> Iterator[Weights]:
        return (self._parameter(layer, name) for name in _NAMES)

    def _parameter(self, layer: Any, name: str) -> Weights:
        dtype = self.format.torch_scales_dtype
        scales = getattr(layer, name + self.scales_suffix).data.view(dtype) if dtype else None
        return getattr(layer, name), scales

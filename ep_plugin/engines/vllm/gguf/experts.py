"""A layer's routed experts, read from the GGUF into the layout of our kernels."""

from math import prod
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from ep_plugin.checkpoints.gguf.weights import ExpertWeight, GgufWeights
from ep_plugin.engines.vllm.method import PluginMethod
from ep_plugin.engines.vllm.support import resolve_grouped_mmid
from ep_plugin.experts.matrix import ExpertMatrix
from ep_plugin.experts.swiglu import Experts
from ep_plugin.formats import GgufFormat, WeightFormat
from ep_plugin.options import Options

_LOADED_AT_ONCE = 64 << 20  # bytes, or one expert
_FLOATS = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32}

_fillers: WeakValueDictionary[tuple[int, torch.device], Tensor] = WeakValueDictionary()


class GgufExpertsMethod(PluginMethod):
    def __init__(
        self, config: Any, options: Options, moe: Any, weights: GgufWeights, prefix: str
    ) -> None:
        self._grouped_mmid = resolve_grouped_mmid(options, torch.device(moe.device))
        formats = "+".join(weights.expert_formats())
        super().__init__(config, options, moe, f"gguf {formats}, grouped_mmid={self._grouped_mmid}")
        self._stored = weights.experts[prefix]
        self._layers = list(weights.experts.values())
        hidden, inner = moe.hidden_dim, moe.intermediate_size // moe.tp_size
        self._shapes = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}

    def create_weights(
        self, layer: Any, num_experts: int, *args: Any, params_dtype: torch.dtype, **kwargs: Any
    ) -> None:
        self._dtype = params_dtype
        for role, stored in self._stored.items():
            shape, dtype = self._storage(role, stored.format)
            data = torch.empty((num_experts, *shape), dtype=dtype)
            parameter = torch.nn.Parameter(data, requires_grad=False)
            layer.register_parameter(f"{role}_blocks", parameter)
        if self.moe.moe_parallel_config.enable_eplb:
            self._filler = _shared_filler(num_experts * self._widest_mixed(), data.device)

    def _storage(self, role: str, format: WeightFormat) -> tuple[tuple[int, ...], torch.dtype]:
        """Of one expert. Floats take the model's type, as those of any checkpoint do."""
        if isinstance(format, GgufFormat):
            return format.layout.shape(*self._shapes[role]), torch.uint8
        return self._shapes[role], self._dtype

    def pad_for_eplb(self, weights: list[Tensor]) -> list[Tensor]:
        """EPLB moves all layers through one buffer, shaped as the first, but formats differ from
        layer to layer. So each lists a tensor for every format that a matrix has in any, and for
        those that are not its own a filler, which is moved along and never used."""
        return [
            weight if name == self._stored[role].format.name else self._fill(len(weight), *row)
            for role, weight in zip(self._shapes, weights, strict=True)
            for name, row in self._expert_bytes(role).items()
        ]

    def _expert_bytes(self, role: str) -> dict[str, tuple[int, torch.dtype]]:
        """With their type, for each format that this matrix has in some layer."""
        formats = {layer[role].format.name: layer[role].format for layer in self._layers}
        storage = {name: self._storage(role, formats[name]) for name in sorted(formats)}
        return {name: (prod(shape) * t.itemsize, t) for name, (shape, t) in storage.items()}

    def _widest_mixed(self) -> int:
        rows = [self._expert_bytes(role).values() for role in self._shapes]
        return max((size for some in rows if len(some) > 1 for size, _ in some), default=0)

    def _fill(self, num_experts: int, size: int, dtype: torch.dtype) -> Tensor:
        return self._filler[: num_experts * size].view(num_experts, size).view(dtype)

    def load(self, layer: Any) -> None:
        """Reads this rank's experts and no others, a few at a time."""
        every = range(self.moe.num_experts)
        places = every if layer.expert_map is None else layer.expert_map.tolist()
        held = sorted(zip(places, self.attachment.initial_experts, strict=True))
        local = [expert for place, expert in held if place >= 0]
        rank = self.moe.tp_rank
        for role, (rows, cols) in self._shapes.items():
            stored, packed = self._stored[role], getattr(layer, f"{role}_blocks").data
            width = stored.tensor.bytes_of(cols)
            top, left = (0, rank * width) if role == "down" else (rank * rows, 0)
            step = max(1, _LOADED_AT_ONCE // (rows * width))
            for start in range(0, len(local), step):
                shard = stored.map()[:, top : top + rows, left : left + width]
                blocks = torch.from_numpy(np.stack([shard[e] for e in local[start : start + step]]))
                packed[start : start + step] = _repacked(blocks.to(packed.device), stored)

    def _experts(self, layer: Any) -> Experts:
        gate, up, down = (
            _matrix(getattr(layer, f"{role}_blocks"), self._stored[role].format, *shape)
            for role, shape in self._shapes.items()
        )
        return Experts(
            gate, up, down, layer.expert_map, self.moe.swiglu_limit, self._grouped_mmid, self._tuned
        )


def _repacked(blocks: Tensor, stored: ExpertWeight) -> Tensor:
    if isinstance(stored.format, GgufFormat):
        return ExpertMatrix(blocks, stored.format).data
    return blocks.view(_FLOATS[stored.tensor.type.name])


def _matrix(data: Tensor, format: WeightFormat, rows: int, cols: int) -> ExpertMatrix:
    if isinstance(format, GgufFormat):
        return ExpertMatrix.from_packed(data, format.name, rows, cols)
    return ExpertMatrix(data, format)


def _shared_filler(size: int, device: torch.device) -> Tensor:
    filler = _fillers.get((size, device))
    if filler is None:
        filler = _fillers[size, device] = torch.zeros(size, dtype=torch.uint8, device=device)
    return filler

"""A layer's routed experts, read from the GGUF into the layout of our kernels."""

from typing import Any

import numpy as np
import torch

from ep_plugin.engines.gguf.weights import Weights
from ep_plugin.engines.vllm.method import PluginMethod
from ep_plugin.engines.vllm.support import refuse_any, resolve_grouped_mmid
from ep_plugin.experts import ExpertMatrix, Experts
from ep_plugin.ops.packed import LAYOUTS
from ep_plugin.options import Options

_LOADED_AT_ONCE = 64 << 20  # bytes, or one expert


class GgufExpertsMethod(PluginMethod):
    def __init__(
        self, config: Any, options: Options, moe: Any, weights: Weights, prefix: str
    ) -> None:
        _check_tp(moe, weights)
        self._grouped_mmid = resolve_grouped_mmid(options, torch.device(moe.device))
        formats = "+".join(sorted({tensor.format for tensor in weights.expert_tensors()}))
        super().__init__(config, options, moe, f"gguf {formats}, grouped_mmid={self._grouped_mmid}")
        self._stored = weights.experts[prefix]
        hidden, inner = moe.hidden_dim, moe.intermediate_size // moe.tp_size
        self._shapes = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}

    def create_weights(self, layer: Any, num_experts: int, *args: Any, **kwargs: Any) -> None:
        for role, (rows, cols) in self._shapes.items():
            shape = LAYOUTS[self._stored[role].tensor.format].shape(rows, cols)
            data = torch.empty((num_experts, *shape), dtype=torch.uint8)
            parameter = torch.nn.Parameter(data, requires_grad=False)
            layer.register_parameter(f"{role}_blocks", parameter)

    def load(self, layer: Any) -> None:
        """Reads this rank's experts and no others, a few at a time."""
        every = range(self.moe.num_experts)
        places = every if layer.expert_map is None else layer.expert_map.tolist()
        local = [e for _, e in sorted((place, e) for e, place in enumerate(places) if place >= 0)]
        rank = self.moe.tp_rank
        for role, (rows, cols) in self._shapes.items():
            stored, packed = self._stored[role], getattr(layer, f"{role}_blocks").data
            width = stored.tensor.bytes_of(cols)
            top, left = (0, rank * width) if role == "down" else (rank * rows, 0)
            step = max(1, _LOADED_AT_ONCE // (rows * width))
            for start in range(0, len(local), step):
                shard = stored.map()[:, top : top + rows, left : left + width]
                blocks = torch.from_numpy(np.stack([shard[e] for e in local[start : start + step]]))
                matrix = ExpertMatrix(blocks.to(packed.device), stored.tensor.format)
                packed[start : start + step] = matrix.data

    def _experts(self, layer: Any) -> Experts:
        gate, up, down = (
            ExpertMatrix.from_packed(
                getattr(layer, f"{role}_blocks"), self._stored[role].tensor.format, *shape
            )
            for role, shape in self._shapes.items()
        )
        return Experts(gate, up, down, layer.expert_map, self.moe.swiglu_limit, self._grouped_mmid)


def _check_tp(moe: Any, weights: Weights) -> None:
    """Without EP, each rank holds some columns of every down matrix."""
    down = max((layer["down"].tensor for layer in weights.experts.values()), key=lambda t: t.block)
    blocks = down.shape[-1] // down.block
    sizes = [tp for tp in range(1, blocks + 1) if blocks % tp == 0]
    refuse_any(
        (
            moe.tp_size not in sizes,
            f"cutting the {down.type.name} blocks of tensor {down.name} with -tp {moe.tp_size}",
            f"Add --enable-expert-parallel, or choose -tp from {sizes}",
        )
    )

"""Linear layers and embeddings that stay in GGUF blocks, and run on vllm-gguf-plugin's kernels.

That plugin's own layers are not used. In 0.0.5 they cannot load a replicated layer, give every TP
rank the first rank's rows of a fused one, and copy the weights of a mixed one in each step.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gguf import GGMLQuantizationType
from torch import Tensor
from vllm.model_executor.layers.linear import LinearMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.platforms import current_platform
from vllm_gguf_plugin import ops
from vllm_gguf_plugin.quantization import apply_gguf_embedding, fused_mul_mat_gguf

from ep_plugin.checkpoints.gguf.checkpoint import StoredTensor, dequantize

# The matrix kernel reads whole tiles, and so past the last row. What it finds there is multiplied
# by zero, and must not be NaN.
_TILE_COLS = 512

# The extension's codebook for IQ3_S has 15.5 where ggml's has 15, which puts a matrix off by 2%.
# Without this entry the type runs on the Triton kernels, whose codebook is the gguf package's.
ops._CUDA_GEMV_QUANT_TYPES -= {GGMLQuantizationType.IQ3_S}


@dataclass
class _Part:
    """A parameter: this rank's rows of one tensor, or of neighbours with the same format."""

    name: str
    type: int
    tensors: list[tuple[StoredTensor, int]]  # with the number of rows
    rows: int = 0  # of them all

    def weight(self, layer: Any) -> Tensor:
        """Without the spare rows. They are in the parameter, so that offloading keeps them."""
        parameter: Tensor = getattr(layer, self.name)
        return parameter[: self.rows]


class PackedLinearMethod(LinearMethodBase):
    def __init__(self, tensors: dict[str, StoredTensor]) -> None:
        self.tensors = tensors
        self._parts: list[_Part] = []
        self._on_cpu = current_platform.is_cpu()

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        self._cols, self._dtype = input_size_per_partition, params_dtype
        for tensor, rows in zip(self.tensors.values(), output_partition_sizes, strict=True):
            if not self._parts or self._parts[-1].type != tensor.type:
                self._parts.append(_Part(f"blocks_{len(self._parts)}", int(tensor.type), []))
            self._parts[-1].tensors.append((tensor, rows))
            self._parts[-1].rows += rows
        for part in self._parts:
            spare = -(-_TILE_COLS // self._cols)
            row_bytes = part.tensors[0][0].bytes_of(self._cols)
            data = torch.zeros((part.rows + spare, row_bytes), dtype=torch.uint8)
            layer.register_parameter(part.name, torch.nn.Parameter(data, requires_grad=False))

    def load(self, layer: Any) -> None:
        for part in self._parts:
            places = part.weight(layer).split([rows for _, rows in part.tensors])
            for (tensor, rows), place in zip(part.tensors, places, strict=True):
                shard = torch.from_numpy(np.array(self._shard(layer, tensor, rows)))
                place[: len(shard)].copy_(shard)  # a vocabulary is padded

    def _shard(self, layer: Any, tensor: StoredTensor, rows: int) -> Any:
        stored = tensor.map()
        if isinstance(layer, VocabParallelEmbedding):
            indices = layer.shard_indices
            return stored[indices.org_vocab_start_index : indices.org_vocab_end_index]
        if rows < len(stored):  # with more ranks than KV heads, neighbours hold the same one
            shard = layer.tp_rank * (len(stored) // rows) // layer.tp_size
            return stored[shard * rows :][:rows]
        if self._cols < tensor.shape[-1]:
            width = tensor.bytes_of(self._cols)
            return stored[:, layer.tp_rank * width :][:, :width]
        return stored

    def process_weights_after_loading(self, layer: Any) -> None:
        """vllm-gguf-plugin has no CPU kernels, so on that device the blocks become floats."""
        for part in self._parts:
            parameter = getattr(layer, part.name)
            if self._on_cpu and parameter.dtype == torch.uint8:
                kind = GGMLQuantizationType(part.type)
                parameter.data = dequantize(parameter.numpy(), kind, self._dtype)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        outputs = [self._multiply(x, part.weight(layer), part.type) for part in self._parts]
        out = outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=-1)
        return out if bias is None else out + bias

    def _multiply(self, x: Tensor, weight: Tensor, kind: int) -> Tensor:
        if self._on_cpu:
            return torch.nn.functional.linear(x, weight)
        out: Tensor = fused_mul_mat_gguf(x.contiguous(), weight, kind)  # it ignores strides
        return out

    def embedding(self, layer: Any, ids: Tensor) -> Tensor:
        part = self._parts[0]
        weight = part.weight(layer)
        if self._on_cpu:
            return torch.nn.functional.embedding(ids, weight)
        out: Tensor = apply_gguf_embedding(ids, weight, part.type, self._cols, self._dtype)
        return out

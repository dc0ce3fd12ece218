"""Which tensor of a GGUF is which weight of the transformers model."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import gguf
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ep_plugin.checkpoints.gguf.architectures import architecture_of
from ep_plugin.checkpoints.gguf.architectures.table import (
    ExpertIds,
    KvB,
    Qkv,
    Renamed,
    Routed,
    Tensors,
)
from ep_plugin.checkpoints.gguf.checkpoint import Checkpoint, StoredTensor
from ep_plugin.checkpoints.gguf.errors import CONFIG, OVERRIDES, FileError
from ep_plugin.checkpoints.gguf.header import damaged
from ep_plugin.formats import WeightFormat, ggml_types, of_ggml_type

_FIX = f"Check {CONFIG} and {OVERRIDES} if you gave them, or convert the model again."
_SMALL = 1 << 20  # weights


@dataclass(frozen=True)
class PairedRows(StoredTensor):
    """Q or K, where the converter has interleaved the two halves of each head."""

    heads: int

    def map(self) -> NDArray[np.uint8]:
        """A copy in the original order. Blocks lie within rows, so they stay whole."""
        stored = super().map()
        by_pair = stored.reshape(self.heads, -1, 2, stored.shape[-1])
        return by_pair.swapaxes(1, 2).reshape(stored.shape)


@dataclass(frozen=True)
class ExpertWeight:
    """Gate, up or down of a layer's experts: some rows of a tensor, as one may hold two."""

    tensor: StoredTensor
    rows: range

    @property
    def format(self) -> WeightFormat:
        found = of_ggml_type(self.tensor.type.name)
        assert found is not None  # or the file was refused
        return found

    def map(self) -> NDArray[np.uint8]:
        return self.tensor.map()[:, self.rows.start : self.rows.stop]


@dataclass
class GgufWeights:
    """Under the names that transformers gives them."""

    plain: dict[str, StoredTensor] = field(default_factory=dict)
    split_kv_b: dict[str, tuple[StoredTensor, StoredTensor]] = field(default_factory=dict)
    expert_ids: dict[str, tuple[StoredTensor, int]] = field(default_factory=dict)  # and their bound
    experts: dict[str, dict[str, ExpertWeight]] = field(default_factory=dict)  # gate, up, down

    def expert_formats(self) -> list[str]:
        return sorted({w.format.name for layer in self.experts.values() for w in layer.values()})

    def dequantized(self, skip: set[str], dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        """All but the experts and `skip`, one at a time. Small ones come in FP32, in which a model
        may keep them."""
        for name, tensor in self.plain.items():
            if name not in skip:
                is_small = math.prod(tensor.shape) <= _SMALL
                yield name, tensor.dequantize(torch.float32 if is_small else dtype)
        for name, (tensor, count) in self.expert_ids.items():
            ids = torch.from_numpy(np.array(tensor.map())).view(torch.int32)
            if ids.min() < 0 or ids.max() >= count:
                raise damaged(tensor.path, f"tensor {tensor.name} names experts beyond its {count}")
            yield name, ids
        for name, (keys, values) in self.split_kv_b.items():
            by_head = torch.cat([keys.dequantize(dtype).mT, values.dequantize(dtype)], dim=1)
            yield name, by_head.flatten(0, 1)


def find_weights(checkpoint: Checkpoint, config: Any) -> GgufWeights:
    """Refuses a tensor that is missing, left over, of another shape, or of an unusable format."""
    architecture, layers = architecture_of(checkpoint), config.num_hidden_layers
    if architecture.check:
        architecture.check(config, architecture.name)
    finder = _Finder(checkpoint.tensors, architecture.named_as or architecture.name)
    for index in range(layers):
        finder.add(architecture.layer(config, index), architecture.layer_prefix, index)
    finder.add(architecture.ends(config))

    # Multi-token prediction layers follow the model's own, and are not loaded.
    drafts = {name.partition("nextn.")[0] for name in checkpoint.tensors if ".nextn." in name}
    for name in finder.left:
        if re.sub(r"(?<=\d\.).*", "", name) not in drafts:
            raise FileError(f"tensor {name} has no place in the model. {_FIX}")
    return finder.weights


class _Finder:
    def __init__(self, tensors: dict[str, StoredTensor], architecture: str) -> None:
        self._tensors, self.left = tensors, dict(tensors)
        self.weights = GgufWeights()
        self._architecture = architecture

    @cached_property
    def _first_layers_names(self) -> gguf.TensorNameMap:
        known = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
        return gguf.get_tensor_name_map(known[self._architecture], 1)

    def add(self, tensors: Tensors, prefix: str = "", layer: int | None = None) -> None:
        block = "" if layer is None else f"blk.{layer}."
        for name, entry in tensors.items():
            full = prefix.format(layer) + name
            match entry:
                case Routed():
                    self._add_experts(full, block, entry)
                case Qkv():
                    self._add_qkv(full, block, entry)
                case KvB():
                    self._add_kv_b(full, block, entry)
                case ExpertIds(stored, shape, count):
                    table = self._take(block + stored, *shape, integers=True)
                    self.weights.expert_ids[full] = table, count
                case Renamed(shape, names):
                    stored = next((n for n in names if block + n in self._tensors), names[0])
                    self.weights.plain[full] = self._take(block + stored, *shape)
                case shape:
                    stored = self._stored_name(prefix.format(0) + name)
                    self.weights.plain[full] = self._take(block + stored, *shape)

    def _stored_name(self, name: str) -> str:
        module, suffix = name.rsplit(".", 1)
        return f"{self._first_layers_names[module].removeprefix('blk.0.')}.{suffix}"

    def _add_qkv(self, module: str, block: str, qkv: Qkv) -> None:
        heads = {"q": qkv.heads, "k": qkv.kv_heads, "v": qkv.kv_heads}
        for suffix, cols in [("weight", (qkv.hidden,)), ("bias", ())][: 1 + qkv.bias]:
            fused, start = f"{block}attn_qkv.{suffix}", 0
            for role, count in heads.items():
                shape = (count * qkv.head_dim, *cols)
                if fused in self._tensors:
                    whole = self._take(fused, sum(heads.values()) * qkv.head_dim, *cols)
                    tensor = replace(whole, shape=shape, offset=whole.offset + start)
                    start += whole.bytes_of(math.prod(shape))
                else:
                    tensor = self._take(f"{block}attn_{role}.{suffix}", *shape)
                if qkv.paired and role != "v":
                    tensor = PairedRows(**vars(tensor), heads=count)
                self.weights.plain[f"{module}.{role}_proj.{suffix}"] = tensor

    def _add_kv_b(self, name: str, block: str, kv_b: KvB) -> None:
        heads, rank = kv_b.heads, kv_b.rank
        whole, keys, values = (f"{block}attn_{part}_b.weight" for part in ("kv", "k", "v"))
        if whole in self._tensors:
            rows = heads * (kv_b.key_dim + kv_b.value_dim)
            self.weights.plain[name] = self._take(whole, rows, rank)
            for copy in (keys, values):  # some files have both forms
                self.left.pop(copy, None)
        else:
            self.weights.split_kv_b[name] = (
                self._take(keys, heads, rank, kv_b.key_dim),
                self._take(values, heads, kv_b.value_dim, rank),
            )

    def _add_experts(self, module: str, block: str, routed: Routed) -> None:
        count, inner, hidden = routed.count, routed.inner, routed.hidden
        if f"{block}ffn_gate_up_exps.weight" in self._tensors:
            both = self._take_experts(block, "gate_up", count, 2 * inner, hidden)
            gate, up = (replace(both, rows=range(at, at + inner)) for at in (0, inner))
        else:
            gate, up = (self._take_experts(block, r, count, inner, hidden) for r in ("gate", "up"))
        down = self._take_experts(block, "down", count, hidden, inner)
        self.weights.experts[module] = {"gate": gate, "up": up, "down": down}

    def _take_experts(
        self, block: str, role: str, count: int, rows: int, cols: int
    ) -> ExpertWeight:
        name = f"{block}ffn_{role}_exps.weight"
        tensor = self._take(name, count, rows, cols)
        if of_ggml_type(tensor.type.name) is None:
            raise FileError(
                f"tensor {name} is {tensor.type.name}, and routed experts must be one of "
                f"{', '.join(ggml_types())}. Use a Q4_K_M, Q6_K or Q8_0 file, or "
                f"quantize with llama-quantize --tensor-type ffn_{role}_exps=q8_0."
            )
        return ExpertWeight(tensor, range(rows))

    def _take(self, name: str, *shape: int, integers: bool = False) -> StoredTensor:
        tensor = self._tensors.get(name)
        self.left.pop(name, None)
        if tensor is None:
            raise FileError(f"the GGUF has no tensor {name}. {_FIX}")
        if tensor.shape != shape:
            raise FileError(
                f"tensor {name} is {list(tensor.shape)}, where the model needs {list(shape)}. "
                + _FIX
            )
        if integers and tensor.type != gguf.GGMLQuantizationType.I32:
            raise FileError(f"tensor {name} is {tensor.type.name}, and must be I32. {_FIX}")
        if not (integers or tensor.can_dequantize()):
            raise FileError(
                f"tensor {name} is {tensor.type.name}, which the gguf package cannot read. Use a "
                "file that llama.cpp has quantized, such as a Q4_K_M."
            )
        return tensor

"""The metadata and the tensors of a GGUF file, or of all its shards."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType
from numpy.typing import NDArray
from torch import Tensor

from ep_plugin.checkpoints.gguf.errors import FETCH_AGAIN, FileError
from ep_plugin.checkpoints.gguf.header import Header, damaged, read_header
from ep_plugin.checkpoints.gguf.keys import Keys, between
from ep_plugin.checkpoints.gguf.paths import shard_paths

_DEQUANTIZED_AT_ONCE = 1 << 22  # weights
# Those of that fork's types that files are published in.
_IK_TYPES = {
    133: "Q6_0", 137: "IQ2_K", 138: "IQ3_K", 139: "IQ4_K", 140: "IQ5_K", 141: "IQ6_K",
    144: "IQ4_KS", 145: "IQ2_KS", 146: "IQ4_KSS", 152: "IQ5_KS", 153: "IQ2_KT", 154: "IQ3_KT",
    155: "IQ4_KT", 156: "IQ3_KS", 157: "IQ2_KL", 158: "IQ1_KT", 219: "IQ1_S_R4", 229: "IQ1_M_R4",
    337: "IQ2_K_R4", 338: "IQ3_K_R4", 339: "IQ4_K_R4", 340: "IQ5_K_R4", 344: "IQ4_KS_R4",
}  # fmt: skip


@dataclass(frozen=True)
class StoredTensor:
    """Where a tensor lies. It holds no data, so it can be sent to workers."""

    name: str
    type: GGMLQuantizationType
    shape: tuple[int, ...]  # in weights, and in torch's order
    path: Path
    offset: int

    @property
    def format(self) -> str:
        return self.type.name.lower()

    @property
    def block(self) -> int:
        return gguf.GGML_QUANT_SIZES[self.type][0]

    def bytes_of(self, weights: int) -> int:
        return weights // self.block * gguf.GGML_QUANT_SIZES[self.type][1]

    def map(self) -> NDArray[np.uint8]:
        """[..., row_bytes]. Only what is indexed is read, and it is let go with the array."""
        shape = (*self.shape[:-1], self.bytes_of(self.shape[-1]))
        return np.memmap(self.path, np.uint8, "r", self.offset, shape)

    def can_dequantize(self) -> bool:
        try:
            gguf.dequantize(np.zeros(self.bytes_of(self.block), np.uint8), self.type)
        except NotImplementedError:
            return False
        return True

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        rows = self.map().reshape(-1, self.bytes_of(self.shape[-1]))
        return dequantize(rows, self.type, dtype).view(self.shape)


def dequantize(rows: NDArray[np.uint8], kind: GGMLQuantizationType, dtype: torch.dtype) -> Tensor:
    """[rows, row_bytes] -> [rows, cols] on the CPU."""
    shape = gguf.quant_shape_from_byte_shape(rows.shape, kind)
    out = torch.empty(shape, dtype=dtype, device="cpu")
    step = max(1, _DEQUANTIZED_AT_ONCE // shape[1])
    for start in range(0, len(rows), step):
        values = gguf.dequantize(np.array(rows[start : start + step]), kind)
        out[start : start + step] = torch.from_numpy(values)
    return out


@dataclass(frozen=True)
class Checkpoint:
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]

    @classmethod
    def open(cls, path: Path) -> "Checkpoint":
        """`path` is any of the shards, their folder, or folder:quant."""
        return cls.of_shards(shard_paths(path.absolute()), read_header)

    @classmethod
    def of_shards(cls, paths: list[Path], header_of: Callable[[Path], Header]) -> "Checkpoint":
        """Every tensor must be there in full."""
        first = _shard(paths[0], header_of(paths[0]))
        tensors: dict[str, StoredTensor] = {}
        for number, shard_path in enumerate(paths):
            shard = _shard(shard_path, header_of(shard_path)) if number else first
            split = Keys(shard.metadata, "split", f"Download or copy {shard_path} again.")
            if (count := split.get("count", between(0), 0) or 1) != len(paths):
                raise FileError(
                    f"{shard_path} is one of {count} shards, but its name does not say so. Give "
                    f"the shards their names back: NAME-00001-of-{count:05}.gguf and so on."
                )
            if (found := split.get("no", between(0), 0)) != number:
                raise FileError(f"{shard_path} holds shard {found + 1}. {FETCH_AGAIN}")
            for name in tensors.keys() & shard.tensors.keys():
                raise FileError(
                    f"tensor {name} is in both {tensors[name].path} and {shard_path}. Download all "
                    "the shards again, from one version of the model."
                )
            tensors |= shard.tensors
        return cls(first.metadata, tensors)


def _shard(path: Path, header: Header) -> Checkpoint:
    """As llama.cpp does, this wants each tensor right behind the last. So a damaged offset or type
    is found, where it would otherwise give other weights."""
    tensors, start = {}, header.data_start
    for name, shape, kind, offset in header.tensors:
        if kind not in gguf.GGML_QUANT_SIZES:
            known = f" ({_IK_TYPES[kind]} in ik_llama.cpp)" if kind in _IK_TYPES else ""
            raise FileError(
                f"tensor {name} has type {kind}{known}, which the gguf package does not know. "
                "Use a file that llama.cpp has quantized, such as a Q4_K_M."
            )
        tensor = StoredTensor(name, GGMLQuantizationType(kind), shape, path, start)
        if name in tensors:
            raise damaged(path, f"tensor {name} comes twice")
        if not shape or shape[-1] % tensor.block:
            raise damaged(path, f"tensor {name} is {list(shape)}, not whole {tensor.format} blocks")
        if header.data_start + offset != start:
            raise damaged(path, f"tensor {name} does not start where the one before it ends")
        size = tensor.bytes_of(math.prod(shape))
        if start + size > header.file_size:
            raise FileError(
                f"{path} is truncated: it has {header.file_size:,} bytes, and tensor {name} ends "
                f"at byte {start + size:,}. {FETCH_AGAIN}"
            )
        tensors[name] = tensor
        start += size + -size % header.alignment
    return Checkpoint(header.metadata, tensors)

"""The metadata and the tensors of a GGUF file, or of all its shards."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType
from numpy.typing import NDArray
from torch import Tensor

from ep_plugin.errors import LoadError

_SHARD_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
_FETCH_AGAIN = "Download or copy it again."
_DEQUANTIZED_AT_ONCE = 1 << 22  # weights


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
        """`path` may be any of the shards. Every tensor is checked to be there in full."""
        paths = _shard_paths(path.absolute())
        shards = [_read_shard(shard) for shard in paths]
        metadata = shards[0].metadata
        count = metadata.get("split.count") or 1
        if count != len(paths):
            raise LoadError(
                f"{paths[0]} is one of {count} shards, but its name does not say so. Give the "
                f"shards their names back: NAME-00001-of-{count:05}.gguf and so on."
            )
        tensors: dict[str, StoredTensor] = {}
        for number, (shard_path, shard) in enumerate(zip(paths, shards, strict=True)):
            if (found := shard.metadata.get("split.no", 0)) != number:
                raise LoadError(f"{shard_path} holds shard {found + 1}. {_FETCH_AGAIN}")
            tensors |= shard.tensors
        return cls(metadata, tensors)


class _HeaderReader(gguf.GGUFReader):
    """GGUFReader fails on a short or unknown tensor without saying which, so this stops before."""

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        self.tensor_fields = fields


def _shard_paths(path: Path) -> list[Path]:
    if not path.is_file():
        raise LoadError(f"there is no file {path}. Give the path of a GGUF file on this machine.")
    if re.search(r"\.gguf\.part\d+of\d+$", path.name):
        raise LoadError(f"{path} is one piece of a file. Join the pieces with cat, in their order.")
    match = _SHARD_NAME.fullmatch(path.name)
    if match is None:
        return [path]
    stem, count = match.groups()
    paths = [path.with_name(f"{stem}-{n + 1:05}-of-{count}.gguf") for n in range(int(count))]
    if missing := [shard.name for shard in paths if not shard.is_file()]:
        raise LoadError(
            f"{path.parent} lacks {', '.join(missing)}. Put all {len(paths)} shards in one folder."
        )
    return paths or [path]


def _read_shard(path: Path) -> Checkpoint:
    try:
        reader = _HeaderReader(path)
        metadata = {name: field.contents() for name, field in reader.fields.items()}
    except OSError as error:
        raise LoadError(f"{path} cannot be read: {error.strerror}.") from None
    except (ValueError, IndexError, KeyError) as error:
        raise LoadError(
            f"{path} is not a GGUF file, or ends within its header ({error}). {_FETCH_AGAIN}"
        ) from None
    if reader.byte_order == "S":
        raise LoadError(f"{path} is big-endian. Convert it with gguf-convert-endian.")

    tensors = {}
    for field in reader.tensor_fields:
        *_, dims, (kind,), (offset,) = field.parts
        if kind not in gguf.GGML_QUANT_SIZES:
            raise LoadError(
                f"tensor {field.name} has type {kind}, which the gguf package does not know. Use "
                "a file that llama.cpp has quantized, such as a Q4_K_M."
            )
        shape, start = tuple(dims.tolist()[::-1]), int(reader.data_offset) + int(offset)
        tensor = StoredTensor(field.name, GGMLQuantizationType(kind), shape, path, start)
        end = start + tensor.bytes_of(math.prod(shape))
        if end > len(reader.data):
            raise LoadError(
                f"{path} is truncated: it has {len(reader.data):,} bytes, and tensor "
                f"{tensor.name} ends at byte {end:,}. {_FETCH_AGAIN}"
            )
        tensors[tensor.name] = tensor
    return Checkpoint(metadata, tensors)

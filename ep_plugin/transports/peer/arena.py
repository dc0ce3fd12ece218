"""Device memory that other ranks can map, and its layout."""

import ctypes
from typing import NamedTuple

import torch
from torch import Tensor

from ep_plugin import abi
from ep_plugin.ops import extension
from ep_plugin.ops.library import on_device
from ep_plugin.transports.base import Shape


class ArenaLayout(NamedTuple):
    """Byte offsets of one rank's buffers, after the flags. Its arena ends where the results start,
    which are an allocation of their own: an old ROCm cannot map one of 2 GiB."""

    ids: int
    weights: int
    scales: int
    x: int
    results: int
    size: int


def arena_layout(rows: int, shape: Shape) -> ArenaLayout:
    slots, sent = shape.topk * 4, shape.sent
    offsets = [abi.FLAG_BYTES]
    for width in (slots, slots, sent.scale_bytes, sent.item_bytes, shape.combined_bytes):
        offsets.append(offsets[-1] + -(-rows * width // 256) * 256)
    return ArenaLayout(*offsets)


class Arena:
    """Allocated by the extension, because torch's memory is cached, and is not a whole allocation
    that could be exported. It lives until close(), or the end of the process."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._device = device
        self._imported: list[int] = []
        with on_device(device):
            self.address: int = extension.load().allocate_shared(size)
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (self.address, False),
            "version": 2,
        }
        if device.type == "cuda":
            self.bytes = torch.as_tensor(self, device=device)
        else:
            memory = (ctypes.c_uint8 * size).from_address(self.address)
            self.bytes = torch.frombuffer(memory, dtype=torch.uint8)
        if self.bytes.data_ptr() != self.address:
            raise RuntimeError("torch copied the peer buffers instead of viewing them")

    def view(self, offset: int, dtype: torch.dtype, rows: int, cols: int) -> Tensor:
        part = self.bytes[offset : offset + rows * cols * dtype.itemsize]
        return part.view(dtype).view(rows, cols)

    def export(self) -> bytes:
        with on_device(self._device):
            return bytes(extension.load().export_shared(self.address))

    def map_remote(self, handle: bytes) -> int:
        """The address, in this process, of the arena that another process exported."""
        with on_device(self._device):
            self._imported.append(extension.load().import_shared(handle))
        return self._imported[-1]

    def unmap_remote(self) -> None:
        with on_device(self._device):
            while self._imported:
                extension.load().close_imported(self._imported.pop())

    def close(self) -> None:
        """Every other rank must have unmapped this arena first."""
        with on_device(self._device):
            extension.load().free_shared(self.address)

"""GGUF's block formats: from a file's bytes to the layout of ops/packed.py, and on to FP32."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ep_plugin.ops.packed import GROUP, LAYOUTS, PANEL, PIECE, STEP, Layout, Scales, num_steps

_WEIGHTS_AT_A_TIME = 1 << 24  # bounds the memory that repacking needs beside its result

# Of blocks [n, block_bytes]: the quants in the weights' order, the scales and the header.
Fields = tuple[Tensor, Tensor, Tensor]


def _split(data: Tensor, width: int) -> Tensor:
    """Bytes [..., n] to their fields of `width` bits, lowest first: [..., 8 / width, n]."""
    shifts = torch.arange(0, 8, width, dtype=torch.uint8, device=data.device)
    return (data.unsqueeze(-2) >> shifts[:, None]) & ((1 << width) - 1)


def _quants(data: Tensor, run: int, width: int) -> Tensor:
    """Every `run` bytes hold `run` weights in their lowest field, then `run` in the next."""
    return _split(data.unflatten(1, (-1, run)), width).flatten(1)


def _q4_0(blocks: Tensor) -> Fields:
    return _quants(blocks[:, 2:], 16, 4), blocks[:, :2], blocks[:, :0]


def _q5_0(blocks: Tensor) -> Fields:
    quants = _quants(blocks[:, 6:], 16, 4) | _quants(blocks[:, 2:6], 1, 1) << 4
    return quants, blocks[:, :2], blocks[:, :0]


def _q8_0(blocks: Tensor) -> Fields:
    return blocks[:, 2:] ^ 0x80, blocks[:, :2], blocks[:, :0]


def _q4_k(blocks: Tensor) -> Fields:
    return _quants(blocks[:, 16:], 32, 4), blocks[:, :0], blocks[:, :16]


def _q5_k(blocks: Tensor) -> Fields:
    quants = _quants(blocks[:, 48:], 32, 4) | _quants(blocks[:, 16:48], 32, 1) << 4
    return quants, blocks[:, :0], blocks[:, :16]


def _q6_k(blocks: Tensor) -> Fields:
    quants = _quants(blocks[:, :128], 64, 4) | _quants(blocks[:, 128:192], 32, 2) << 4
    return quants, blocks[:, 192:208], blocks[:, 208:]


class BlockFormat(NamedTuple):
    block: int  # weights
    block_bytes: int
    read: Callable[[Tensor], Fields]


FORMATS = {
    "q4_0": BlockFormat(32, 18, _q4_0),
    "q5_0": BlockFormat(32, 22, _q5_0),
    "q8_0": BlockFormat(32, 34, _q8_0),
    "q4_k": BlockFormat(256, 144, _q4_k),
    "q5_k": BlockFormat(256, 176, _q5_k),
    "q6_k": BlockFormat(256, 210, _q6_k),
}


def pack(data: Tensor, format: str, cols: int) -> Tensor:
    """A GGUF tensor [experts, rows, row_bytes] in the kernels' layout, which loses nothing."""
    experts, rows, _ = data.shape
    packed = data.new_empty((experts, *LAYOUTS[format].shape(rows, cols)))
    count = max(1, _WEIGHTS_AT_A_TIME // (rows * cols))
    for source, target in zip(data.split(count), packed.split(count), strict=True):
        padded = F.pad(source, (0, 0, 0, -rows % PANEL)).flatten(0, 1)
        target.copy_(_pack_rows(padded, format, cols).view(target.shape))
    return packed


def _pack_rows(rows: Tensor, format: str, cols: int) -> Tensor:
    source, layout = FORMATS[format], LAYOUTS[format]
    fields = source.read(rows.reshape(-1, source.block_bytes))
    quants, scales, headers = (field.unflatten(0, (len(rows), -1)).flatten(1) for field in fields)
    codes = F.pad((quants << 8 - layout.bits) ^ 0x80, (0, -cols % STEP))
    scales = F.pad(scales, (0, layout.part_bytes(cols)[1] - scales.shape[1]))
    parts = (_to_pieces(codes, layout.bits), scales, headers)
    panels = [
        part.reshape(len(rows) // PANEL, PANEL, -1, run).transpose(1, 2).flatten(1)
        for part, run in zip(parts, _runs(layout), strict=True)
        if run
    ]
    return torch.cat(panels, 1)


def _runs(layout: Layout) -> tuple[int, int, int]:
    """For each part of a panel, the bytes that a row has before the next row's turn."""
    return PIECE, layout.step_bytes, layout.header_bytes


def _to_pieces(codes: Tensor, bits: int) -> Tensor:
    if bits == 8:
        return codes
    halves = codes.view(len(codes), -1, STEP // GROUP, 2, PIECE)
    pieces = [halves[..., 0, :] >> 4 | halves[..., 1, :] & 0xF0]
    words = codes.view(len(codes), -1, STEP // GROUP, 8, 4)
    places = torch.arange(8, dtype=torch.uint8, device=codes.device)[:, None]
    for bit in range(3, 7 - bits, -1):
        pieces.append(((words >> bit & 1) << places).sum(-2, dtype=torch.uint8))
    return torch.cat([piece.flatten(2) for piece in pieces], 2)


def _from_pieces(pieces: Tensor, bits: int) -> Tensor:
    if bits == 8:
        return pieces
    steps = pieces.reshape(-1, bits * PIECE)
    codes = _quants(steps[:, : 4 * PIECE], PIECE, 4) << 4
    for extra in range(bits - 4):
        codes |= _quants(steps[:, (4 + extra) * PIECE :][:, :PIECE], 4, 1) << 3 - extra
    return codes.view(len(pieces), -1)


def dequantize(packed: Tensor, format: str, rows: int, cols: int) -> Tensor:
    """One packed expert as FP32 [rows, cols], with the bits that ggml gives."""
    layout = LAYOUTS[format]
    parts = packed.split([PANEL * size for size in layout.part_bytes(cols)], 1)
    pieces, scales, headers = (
        part.unflatten(1, (-1, PANEL, run)).transpose(1, 2).flatten(2).flatten(0, 1)
        if run
        else part
        for part, run in zip(parts, _runs(layout), strict=True)
    )
    centred = _from_pieces(pieces, layout.bits).view(torch.int8) >> 8 - layout.bits
    weights: Tensor
    if layout.scales == Scales.HALF:
        weights = centred.view(-1, GROUP) * scales.view(torch.float16).float().view(-1, 1)
    elif layout.scales == Scales.INT8:
        d = headers.view(torch.float16).float().view(-1, 1, 1)
        weights = d * scales.view(torch.int8).view(-1, 16, 1) * centred.view(-1, 16, GROUP // 2)
    else:
        scale, minimum = _six_bit_scales(headers.view(-1, layout.header_bytes))
        weights = scale * (centred.view(-1, 8, GROUP) + (1 << layout.bits - 1)) - minimum
    return weights.view(-1, num_steps(cols) * STEP)[:rows, :cols]


def _six_bit_scales(headers: Tensor) -> tuple[Tensor, Tensor]:
    """The scale and the minimum of each of a block's groups: FP32 [n, 8, 1]."""
    factors = headers[:, :4].view(torch.float16).float()
    first = headers[:, 4:12].unflatten(1, (2, 4))
    second = _split(headers[:, 12:], 4) | first >> 6 << 4
    both = factors[:, :, None] * torch.cat([first & 63, second], 2)
    return both[:, 0, :, None], both[:, 1, :, None]

"""Which tile shapes the grouped matmuls use, by GPU, format and batch."""

from collections.abc import Sequence
from math import inf
from typing import NamedTuple, Self

import torch
from msgspec.structs import asdict

from ep_plugin.experts.gguf import FORMATS
from ep_plugin.experts.matrix import ExpertMatrix
from ep_plugin.tuning.table import load_table
from ep_plugin.tuning.tiles import Tiles


class Tiling(NamedTuple):
    pairs: int
    features: int  # of each matrix, where gate and up run together
    depth: int
    warps: int
    stages: int
    transposed: int = 0  # 1 puts the weights on the long side of the matrix instruction


class Tuned(NamedTuple):
    """A profile's tilings, for the calls with that many rows."""

    min_rows: int
    max_rows: int
    gate_up: Tiling
    down: Tiling

    @classmethod
    def of(cls, min_rows: int, max_rows: int, tiles: Tiles) -> Self:
        return cls(min_rows, max_rows, *_tilings(tiles))


def _tilings(tiles: Tiles) -> tuple[Tiling, Tiling]:
    return Tiling(**asdict(tiles.gate_up)), Tiling(**asdict(tiles.down))


# Upper limits on the mean number of pairs for each expert. A table has a row for each: the tilings
# of gate with up, and of down. The two share one sort, so their `pairs` are equal.
LIMITS = (*load_table().tile_limits, inf)

Table = tuple[tuple[Tiling, Tiling], ...]


def _tables(gpus: str) -> dict[str, Table]:
    formats = load_table().tiles[gpus]
    return {format: tuple(map(_tilings, rows)) for format, rows in formats.items()}


HOPPER = _tables("hopper")  # measured on an H200, for R1 at EP16 and for V2-Lite
PORTABLE = _tables("portable")  # not tuned: chosen to fit the 64 KiB of LDS that gfx942 has
RDNA3 = _tables("rdna3")  # it repeats matrix operands across lanes, and would spill at full depth

# For GPUs that csrc/mma.cu does not run on. Not tuned: chosen not to spill on any of AMD's.
# Triton 3.6 fails to compile 64 pairs for sm_90 unless they are transposed.
GGUF = PORTABLE["gguf"]

# For FP32, and for a mix of formats or types. It is right for all of them, and fast for none.
GENERAL = Tiling(16, 32, 128, 4, 1)


def choose_tilings(
    matrices: Sequence[ExpertMatrix], dtype: torch.dtype, pairs_per_expert: float
) -> tuple[Tiling, Tiling]:
    """The tilings of gate with up, and of down, for activations of `dtype`."""
    row = sum(pairs_per_expert > limit for limit in LIMITS[:-1])
    if all(matrix.format in FORMATS for matrix in matrices):
        return GGUF[row]
    first = matrices[0]
    if not all(m.format == first.format and _is_native(m, dtype) for m in matrices):
        return GENERAL, GENERAL
    arch = first.device_info.arch
    tables = HOPPER if arch == "sm_90" else RDNA3 if arch.startswith("gfx11") else PORTABLE
    return (PORTABLE | tables)[first.format][row]


def _is_native(matrix: ExpertMatrix, dtype: torch.dtype) -> bool:
    """Whether the product is taken in 16 bits or fewer."""
    if matrix.format == "mxfp4":
        return dtype == torch.bfloat16
    return matrix.format == "fp8_block" or matrix.data.dtype == dtype != torch.float32

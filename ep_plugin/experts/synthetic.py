"""One rank's random experts, for whatever times kernels without a checkpoint.

Each expert is a window on one pool of random rows, a panel further than the last. So the experts
all differ, and making them costs little more than a copy.
"""

import gc
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import prod
from pathlib import Path

import psutil
import torch
from torch import Generator, Tensor

from ep_plugin.experts.matrix import ExpertMatrix
from ep_plugin.experts.routes import Setting
from ep_plugin.experts.swiglu import Experts
from ep_plugin.formats import GgufFormat, WeightFormat
from ep_plugin.ops.device import describe
from ep_plugin.ops.packed import PANEL

USABLE = 0.8  # of the free memory; the rest is for scratch memory and the check

Formats = tuple[WeightFormat, WeightFormat]  # of gate with up, and of down


@dataclass(frozen=True)
class RandomExperts:
    """`stored` has gate with up, and down, as a checkpoint does, and `scales` theirs, if any.
    `extras` has for each its zero points or global scales, as ExpertMatrix names them."""

    experts: Experts
    stored: list[Tensor]
    scales: list[Tensor]
    extras: list[dict[str, Tensor]]


def random_experts(
    formats: Formats,
    hidden: int,
    inner: int,
    places: Sequence[int],
    random: Generator,
    dtype: torch.dtype = torch.bfloat16,
    for_baselines: bool = False,
    grouped_mmid: Setting = "auto",
) -> RandomExperts:
    """On the generator's device, for activations of `dtype`. `places` has each global expert's on
    this rank, or -1. GGUF bytes are stored beside the packed ones only `for_baselines`."""

    def typed(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if tensor.dtype == torch.bfloat16 else tensor

    held = sum(place >= 0 for place in places)
    matrices, stored, scales, extras, gpu = [], [], [], [], describe(random.device)
    shapes = ((2, inner, hidden), (1, hidden, inner))
    for format, (parts, rows, cols) in zip(formats, shapes, strict=True):
        pool = typed(format.random_rows(parts * rows + PANEL * held, cols, random))
        own = format.random_scales(held, parts * rows, cols, random)
        own = None if own is None else typed(own)
        scales += [] if own is None else [own]
        extras.append(format.random_extras(held, parts * rows, cols, random))
        if for_baselines or not isinstance(format, GgufFormat):
            data = _windows(pool, held, parts * rows, PANEL)
            stored.append(format.adapt_in_place(data, own, gpu))  # for the baselines too
        if isinstance(format, GgufFormat):
            panels, count = format.pack(pool[None], None, gpu)[0][0], rows // PANEL
            for part in range(parts):
                packed = _windows(panels[part * count :], held, count, 1)
                matrices.append(ExpertMatrix.from_packed(packed, format.name, rows, cols))
        else:
            own = None if own is None else format.pack_scales(own, cols, **extras[-1])
            each = [None] * parts if own is None else own.chunk(parts, 1)
            both = zip(stored[-1].chunk(parts, 1), each, strict=True)
            matrices += [ExpertMatrix(w, format, s) for w, s in both]

    expert_map = torch.tensor(places, dtype=torch.int32, device=random.device)
    gate, up, down = matrices
    experts = Experts(
        gate, up, down, expert_map if held < len(places) else None, grouped_mmid=grouped_mmid
    )
    return RandomExperts(experts, stored, scales, extras)


def expert_bytes(formats: Formats, hidden: int, inner: int) -> int:
    return 2 * _bytes(formats[0], inner, hidden) + _bytes(formats[1], hidden, inner)


def usable_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        gc.collect()
        torch.cuda.empty_cache()
        return int(USABLE * torch.cuda.mem_get_info(device)[0])
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # no container, or "max"
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return int(USABLE * free)


def _bytes(format: WeightFormat, rows: int, cols: int) -> int:
    scales = format.torch_scales_dtype
    of_scales = 0 if scales is None else scales.itemsize * prod(format.scales_shape(1, rows, cols))
    return format.torch_dtypes[0].itemsize * rows * format.width(cols) + of_scales


def _windows(pool: Tensor, count: int, length: int, step: int) -> Tensor:
    windows = pool.new_empty((count, length, pool.shape[1]))
    for index, window in enumerate(windows):
        window.copy_(pool[index * step :][:length])
    return windows

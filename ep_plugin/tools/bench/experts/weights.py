"""One rank's random experts.

Each expert is a window on one pool of random rows, a panel further than the last. So the experts
all differ, and making them costs little more than a copy.
"""

import gc
from contextlib import suppress
from dataclasses import dataclass
from math import prod
from pathlib import Path

import psutil
import torch
from msgspec.structs import replace
from torch import Generator, Tensor

from ep_plugin.errors import InputError
from ep_plugin.experts import routes
from ep_plugin.experts.matrix import ExpertMatrix
from ep_plugin.experts.swiglu import Experts
from ep_plugin.formats import GgufFormat, WeightFormat, q8_0
from ep_plugin.ops.device import describe
from ep_plugin.ops.packed import PANEL
from ep_plugin.tools.workloads.formats import FORMATS, check_format
from ep_plugin.tools.workloads.models import Model
from ep_plugin.tools.workloads.routings import place_experts, seed_of

USABLE = 0.8  # of the free memory; the rest is for scratch memory and the check


@dataclass(frozen=True)
class RandomExperts:
    """`stored` has gate with up, and down, as a checkpoint does, and `scales` theirs, if any.
    `extras` has for each its zero points or global scales, as ExpertMatrix names them."""

    experts: Experts
    stored: list[Tensor]
    scales: list[Tensor]
    extras: list[dict[str, Tensor]]


@dataclass(frozen=True)
class Share:
    """The experts that linear placement gives one rank."""

    model: Model
    format: str
    num_ranks: int
    rank: int = 0

    def __post_init__(self) -> None:
        check_format(self.format, self.model)
        self.model.check_ranks(self.num_ranks)

    @property
    def held(self) -> range:
        owners = place_experts(self.model.num_experts, self.num_ranks, "linear")
        first = owners.index(self.rank)
        return range(first, first + owners.count(self.rank))

    @property
    def formats(self) -> tuple[WeightFormat, WeightFormat]:
        """Of gate with up, and of down: that is Q8_0 where its rows are no whole blocks."""
        format = FORMATS[self.format]
        return format, q8_0.FORMAT if self.model.intermediate % format.unit[0] else format

    @property
    def expert_bytes(self) -> int:
        (first, second), hidden, inner = self.formats, self.model.hidden, self.model.intermediate
        return 2 * _bytes(first, inner, hidden) + _bytes(second, hidden, inner)

    @property
    def pair_flops(self) -> int:
        return 6 * self.model.hidden * self.model.intermediate

    def make(
        self, seed: int, device: torch.device, for_baselines: bool = False
    ) -> list[RandomExperts]:
        """Equal copies, for the calls to take in turn so that no cache holds their weights. GGUF
        bytes are stored beside the packed ones only `for_baselines`."""
        format, gpu = self.formats[0], describe(device)
        if problem := format.why_not(gpu):
            raise InputError(f"{problem}. For BF16 weights, give --format bf16.")
        size = len(self.held) * self.expert_bytes
        repacked = format.unit != (1, 1) or gpu.is_amd  # by us, or by a baseline
        needed, usable = size * (1 + (for_baselines and repacked)), usable_bytes(device)
        if needed > usable:
            raise InputError(
                f"{len(self.held)} experts of {self.model.name} need {needed / 1e9:.1f} GB in "
                f"{self.format}, and {device} has room for {usable / 1e9:.1f} GB. Take a smaller "
                f"share of them, with --ranks {self.num_ranks * -(-needed // max(1, usable))} "
                "or more."
            )
        wanted = 1 if device.type == "cpu" else 4 if size < 1 << 30 else 2
        copies = min(wanted, usable // needed)
        return [self.one(seed, device, for_baselines) for _ in range(copies)]

    def one(self, seed: int, device: torch.device, for_baselines: bool = False) -> RandomExperts:
        random = Generator(device).manual_seed(seed_of("experts", seed, self.rank))
        hidden, inner, held = self.model.hidden, self.model.intermediate, self.held
        matrices, stored, scales, extras, gpu = [], [], [], [], describe(device)
        shapes = ((2, inner, hidden), (1, hidden, inner))
        for format, (parts, rows, cols) in zip(self.formats, shapes, strict=True):
            pool = format.random_rows(parts * rows + PANEL * len(held), cols, random)
            own = format.random_scales(len(held), parts * rows, cols, random)
            scales += [] if own is None else [own]
            extras.append(format.random_extras(len(held), parts * rows, cols, random))
            if for_baselines or not isinstance(format, GgufFormat):
                data = _windows(pool, len(held), parts * rows, PANEL)
                stored.append(format.adapt_in_place(data, own, gpu))  # for the baselines too
            if isinstance(format, GgufFormat):
                panels, count = format.pack(pool[None], None, gpu)[0][0], rows // PANEL
                for part in range(parts):
                    packed = _windows(panels[part * count :], len(held), count, 1)
                    matrices.append(ExpertMatrix.from_packed(packed, format.name, rows, cols))
            else:
                own = None if own is None else format.pack_scales(own, cols, **extras[-1])
                each = [None] * parts if own is None else own.chunk(parts, 1)
                both = zip(stored[-1].chunk(parts, 1), each, strict=True)
                matrices += [ExpertMatrix(w, format, s) for w, s in both]

        places = [e - held.start if e in held else -1 for e in range(self.model.num_experts)]
        expert_map = torch.tensor(places, dtype=torch.int32, device=device)
        gate, up, down = matrices
        experts = Experts(
            gate, up, down, expert_map if self.num_ranks > 1 else None, grouped_mmid=_setting()
        )
        return RandomExperts(experts, stored, scales, extras)


def sliced(model: Model, ways: int) -> Model:
    """With the intermediate size that tensor parallelism leaves each of so many ranks."""
    if model.intermediate % ways:
        raise InputError(
            f"{ways} ranks cannot slice the intermediate size of {model.name}, which is "
            f"{model.intermediate}. Give a number that divides it."
        )
    name = model.name if ways == 1 else f"1/{ways} of {model.name}"
    return replace(model, name=name, intermediate=model.intermediate // ways)


def usable_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        gc.collect()
        torch.cuda.empty_cache()
        return int(USABLE * torch.cuda.mem_get_info(device)[0])
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # no container, or "max"
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return int(USABLE * free)


def _setting() -> routes.Setting:
    try:
        return routes.resolve_setting("auto")
    except ValueError as error:
        raise InputError(str(error)) from None


def _bytes(format: WeightFormat, rows: int, cols: int) -> int:
    scales = format.torch_scales_dtype
    of_scales = 0 if scales is None else scales.itemsize * prod(format.scales_shape(1, rows, cols))
    return format.torch_dtypes[0].itemsize * rows * format.width(cols) + of_scales


def _windows(pool: Tensor, count: int, length: int, step: int) -> Tensor:
    windows = pool.new_empty((count, length, pool.shape[1]))
    for index, window in enumerate(windows):
        window.copy_(pool[index * step :][:length])
    return windows

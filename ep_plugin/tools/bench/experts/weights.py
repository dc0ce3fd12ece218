"""One rank's random experts.

Each expert is a window on one pool of random rows, a panel further than the last. So the experts
all differ, and making them costs little more than a copy.
"""

from dataclasses import dataclass

import torch
from torch import Generator, Tensor

from ep_plugin.experts import ExpertMatrix, Experts, fnuz, gguf, routes
from ep_plugin.ops.device import describe
from ep_plugin.ops.matmul import num_blocks
from ep_plugin.ops.packed import PANEL
from ep_plugin.reference import MXFP4_BLOCK
from ep_plugin.tools.bench.experts.formats import GGUF, IN_PROFILES, check_format
from ep_plugin.tools.bench.experts.memory import usable_bytes
from ep_plugin.tools.errors import InputError
from ep_plugin.tools.workloads.models import Model
from ep_plugin.tools.workloads.routings import place_experts, seed_of

# Where a GGUF block has its FP16 factors, and values for them that make the weights about 1.
_FACTORS = {
    "q4_0": (0, [1 / 4.6]),
    "q5_0": (0, [1 / 9.2]),
    "q8_0": (0, [1 / 74]),
    "q4_k": (0, [1 / 260, 7.5 / 260]),
    "q5_k": (0, [1 / 530, 15.5 / 530]),
    "q6_k": (208, [1 / 1370]),
}


@dataclass(frozen=True)
class Weights:
    """`stored` has gate with up, and down, as a checkpoint does, and `scales` theirs, if any."""

    experts: Experts
    stored: list[Tensor]
    scales: list[Tensor]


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
    def formats(self) -> tuple[str, str]:
        """Of gate with up, and of down: that is Q8_0 where its rows are no whole blocks."""
        ragged = self.format in GGUF and self.model.intermediate % gguf.FORMATS[self.format].block
        return self.format, "q8_0" if ragged else self.format

    @property
    def expert_bytes(self) -> int:
        sizes = {"bf16": 2.0, "fp8": 1 + 4 / 128**2, "mxfp4": 1 / 2 + 1 / MXFP4_BLOCK}
        sizes |= {name: format.block_bytes / format.block for name, format in gguf.FORMATS.items()}
        first, second = (sizes[format] for format in self.formats)
        return round(self.model.hidden * self.model.intermediate * (2 * first + second))

    @property
    def pair_flops(self) -> int:
        return 6 * self.model.hidden * self.model.intermediate

    def make(self, seed: int, device: torch.device, for_peers: bool = False) -> list[Weights]:
        """Equal copies, for the calls to take in turn so that no cache holds their weights. GGUF
        bytes are stored beside the packed ones only `for_peers`."""
        if self.format == "fp8" and (problem := describe(device).why_no_fp8()):
            raise InputError(f"{problem}. For BF16 weights, give --format bf16.")
        size = len(self.held) * self.expert_bytes
        repacked = self.format in (*GGUF, "mxfp4") or describe(device).is_amd  # by us, or a peer
        needed, usable = size * (1 + (for_peers and repacked)), usable_bytes(device)
        if needed > usable:
            raise InputError(
                f"{len(self.held)} experts of {self.model.name} need {needed / 1e9:.1f} GB in "
                f"{self.format}, and {device} has room for {usable / 1e9:.1f} GB. Take a smaller "
                f"share of them, with --ranks {self.num_ranks * -(-needed // max(1, usable))} "
                "or more."
            )
        wanted = 1 if device.type == "cpu" else 4 if size < 2 << 30 else 2
        return [self._one(seed, device, for_peers) for _ in range(min(wanted, usable // needed))]

    def _one(self, seed: int, device: torch.device, for_peers: bool) -> Weights:
        random = Generator(device).manual_seed(seed_of("experts", seed, self.rank))
        hidden, inner, held = self.model.hidden, self.model.intermediate, self.held
        matrices, stored, scales = [], [], []
        shapes = ((2, inner, hidden), (1, hidden, inner))
        for format, (parts, rows, cols) in zip(self.formats, shapes, strict=True):
            pool = _pool(format, parts * rows + PANEL * len(held), cols, random)
            if format not in GGUF or for_peers:
                stored.append(_windows(pool, len(held), parts * rows, PANEL))
            if format in GGUF:
                panels, count = gguf.pack(pool[None], format, cols)[0], rows // PANEL
                for part in range(parts):
                    packed = _windows(panels[part * count :], len(held), count, 1)
                    matrices.append(ExpertMatrix.from_packed(packed, format, rows, cols))
            elif format in ("fp8", "mxfp4"):
                make = _scales if format == "fp8" else _exponents
                scales.append(make(len(held), parts * rows, cols, random))
                if fnuz.is_needed(stored[-1], describe(device)):  # for the peers too
                    stored[-1] = fnuz.convert_in_place(stored[-1], scales[-1])
                both = zip(stored[-1].chunk(parts, 1), scales[-1].chunk(parts, 1), strict=True)
                matrices += [ExpertMatrix(w, IN_PROFILES.get(format, format), s) for w, s in both]
            else:
                matrices += map(ExpertMatrix, stored[-1].chunk(parts, 1))

        places = [e - held.start if e in held else -1 for e in range(self.model.num_experts)]
        expert_map = torch.tensor(places, dtype=torch.int32, device=device)
        gate, up, down = matrices
        experts = Experts(
            gate, up, down, expert_map if self.num_ranks > 1 else None, grouped_mmid=_setting()
        )
        return Weights(experts, stored, scales)


def _setting() -> routes.Setting:
    try:
        return routes.resolve_setting("auto")
    except ValueError as error:
        raise InputError(str(error)) from None


def _pool(format: str, rows: int, cols: int, random: Generator) -> Tensor:
    device = random.device
    if format == "mxfp4":
        size = (rows, cols // 2)
        return torch.randint(256, size, generator=random, dtype=torch.uint8, device=device)
    if format not in GGUF:
        data = torch.randn((rows, cols), generator=random, device=device)
        if format == "bf16":
            return data.mul_(cols**-0.5).bfloat16()
        return data.mul_(64).clamp_(-448, 448).to(torch.float8_e4m3fn)
    block, block_bytes, _ = gguf.FORMATS[format]
    shape = (rows, cols // block, block_bytes)
    data = torch.randint(256, shape, generator=random, dtype=torch.uint8, device=device)
    offset, factors = _FACTORS[format]
    halves = (torch.tensor(factors, device=device) * cols**-0.5).half().view(torch.uint8)
    data[..., offset : offset + len(halves)] = halves
    return data.flatten(1)


def _scales(experts: int, rows: int, cols: int, random: Generator) -> Tensor:
    """Powers of two, as DeepGEMM wants them."""
    shape = (experts, num_blocks(rows), num_blocks(cols))
    factors = 1 << torch.randint(2, shape, generator=random, device=random.device)
    return factors.float() * 2.0 ** -(6 + (cols.bit_length() + 1) // 2)


def _exponents(experts: int, rows: int, cols: int, random: Generator) -> Tensor:
    """MXFP4's scales. Random codes are about 3 in size."""
    shape, least = (experts, rows, cols // MXFP4_BLOCK), 127 - 2 - cols.bit_length() // 2
    return torch.randint(
        least, least + 2, shape, generator=random, dtype=torch.uint8, device=random.device
    )


def _windows(pool: Tensor, count: int, length: int, step: int) -> Tensor:
    windows = pool.new_empty((count, length, pool.shape[1]))
    for index, window in enumerate(windows):
        window.copy_(pool[index * step :][:length])
    return windows

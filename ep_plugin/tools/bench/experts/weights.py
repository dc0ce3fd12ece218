"""One rank's share of a model's experts, with random weights."""

from dataclasses import dataclass

import torch
from msgspec.structs import replace
from torch import Generator

from ep_plugin.errors import InputError
from ep_plugin.experts import routes
from ep_plugin.experts.synthetic import RandomExperts, expert_bytes, random_experts, usable_bytes
from ep_plugin.formats import WeightFormat, q8_0
from ep_plugin.ops.device import describe
from ep_plugin.tools.workloads.formats import FORMATS, check_format
from ep_plugin.tools.workloads.models import Model
from ep_plugin.tools.workloads.routings import place_experts, seed_of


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
        return expert_bytes(self.formats, self.model.hidden, self.model.intermediate)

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
        places = [e - held.start if e in held else -1 for e in range(self.model.num_experts)]
        more = (torch.bfloat16, for_baselines, _setting())
        return random_experts(self.formats, hidden, inner, places, random, *more)


def sliced(model: Model, ways: int) -> Model:
    """With the intermediate size that tensor parallelism leaves each of so many ranks."""
    if model.intermediate % ways:
        raise InputError(
            f"{ways} ranks cannot slice the intermediate size of {model.name}, which is "
            f"{model.intermediate}. Give a number that divides it."
        )
    name = model.name if ways == 1 else f"1/{ways} of {model.name}"
    return replace(model, name=name, intermediate=model.intermediate // ways)


def _setting() -> routes.Setting:
    try:
        return routes.resolve_setting("auto")
    except ValueError as error:
        raise InputError(str(error)) from None

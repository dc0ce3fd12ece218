"""What a load needs to know about a layer's experts, whoever's kernels they have."""

from typing import NamedTuple

import torch

from ep_plugin.experts.engine import EngineExperts
from ep_plugin.experts.swiglu import Experts

AnyExperts = Experts | EngineExperts


class Traits(NamedTuple):
    """Layers that are equal in these run the same kernels."""

    device: torch.device
    num_local: int
    inner: int
    quantized: bool
    format: str  # as a profile names it
    details: tuple[object, ...]


def traits(experts: AnyExperts) -> Traits:
    if isinstance(experts, EngineExperts):
        sizes = (experts.num_local, experts.inner)
        details = (experts.name, experts.needs, experts.layout)
        return Traits(experts.device, *sizes, experts.quantized, "engine", details)
    gate, formats = experts.gate, [m.format for m in (experts.gate, experts.up, experts.down)]
    return Traits(
        gate.data.device, gate.num_experts, gate.rows, formats != ["dense"] * 3, experts.format,
        (*formats, experts.swiglu_limit is None),
    )  # fmt: skip

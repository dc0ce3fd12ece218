"""What a layer's expert kernels mean for the wire and for a profile's tiles."""

from typing import NamedTuple

from ep_plugin.errors import LoadError
from ep_plugin.experts.backends import Problem, why_no_tiles
from ep_plugin.formats import WeightFormat, find
from ep_plugin.tuning.gpus import Gpu


class ExpertSpec(NamedTuple):
    format: str  # as a profile names it
    hidden: int
    intermediate: int
    dtype: str  # of the activations
    lacking: str | None = None  # what they need, and the plugin's kernels lack

    @property
    def formats(self) -> list[WeightFormat]:
        return [find(name) for name in self.format.split("+")]

    @property
    def multiplies_fp8(self) -> bool:
        return all(format.activations == "fp8" for format in self.formats)


class Kernels(NamedTuple):
    owner: str  # "plugin" or "engine"
    reason: str
    takes_fp8: bool  # the FP8 wire's tokens, as they are
    no_tiles: str | None  # why a profile's tiles change nothing


def plugin_kernels(spec: ExpertSpec, gpu: Gpu, reason: str) -> Kernels:
    """What the plugin's back ends make of these experts."""
    problem = Problem(
        gpu, tuple(spec.format.split("+")), spec.hidden, spec.intermediate, spec.dtype
    )
    try:
        return Kernels("plugin", reason, spec.multiplies_fp8, why_no_tiles(problem))
    except ValueError as error:
        raise LoadError(str(error)) from None

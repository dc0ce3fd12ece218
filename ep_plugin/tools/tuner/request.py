"""What `ep-plugin tune` or `compare` is asked."""

from typing import Literal

import msgspec

from ep_plugin.formats import mxfp4
from ep_plugin.runtime.profiles.files import digest, load_profile
from ep_plugin.tools.ranks.setup import BenchSetup
from ep_plugin.tools.tuner.evidence import Part
from ep_plugin.tools.tuner.grid import Grid
from ep_plugin.tools.workloads.formats import default_format
from ep_plugin.tools.workloads.sharding import Sharding


class TuneRequest(msgspec.Struct, frozen=True):
    """`given` compares one candidate with no search: that of `profile`, or else of `grid`."""

    setup: BenchSetup
    tokens: tuple[int, ...] | None  # None spreads them over each family's range
    search: Literal["geometry", "qp", "grid", "given"]
    grid: Grid | None = None
    profile: str | None = None
    parts: tuple[Part, ...] = ("transport",)
    expert_format: str | None = None

    @property
    def format(self) -> str:
        """Of the experts, as --format names it."""
        model = self.setup.workload.model
        # vLLM allows V4's checkpoints FP8 activations, for which gfx950 has other kernels.
        is_v4 = default_format(model) == mxfp4.FORMAT.word and model.variant is None
        return self.expert_format or (mxfp4.WITH_FP8.word if is_v4 else default_format(model))

    def facts(self) -> dict[str, object]:
        sharding = self.setup.sharding or Sharding()
        return {
            "--tp": sharding.tp,
            "--ep": sharding.ep,
            **self.setup.facts(),
            "--tokens": self.tokens and sorted(self.tokens),
            "--search": self.search,
            "--candidate" if self.search == "given" else "--grid": self.grid,
            "--profile": self.profile and digest(load_profile(self.profile)),
            "--only": self.parts,
            "--format": self.expert_format,
        }

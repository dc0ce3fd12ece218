"""The launch settings that may be tried."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

from ep_plugin.options import Launch
from ep_plugin.tools.tuner.evidence import Choice

MAX_BLOCKS = 80
BLOCKS, WARPS, QP_COUNTS = (8, 16, 32, 64, MAX_BLOCKS), (4, 8, 16), (1, 2, 4, 8)
RDMA_SHARES = ((1, 2), (2, 3))
PHASES = ("dispatch", "combine")


@dataclass(frozen=True)
class LaunchSpace:
    has_rdma: bool  # and so a QP count too
    compute_units: int
    resident: Callable[[str, int], int]  # the blocks of a phase, with that many warps, that fit

    def launches(self, phase: str) -> list[Launch]:
        shares = RDMA_SHARES if self.has_rdma else (None,)
        every = [
            Launch(blocks, warps, share and blocks * share[0] // share[1])
            for blocks, warps, share in product(BLOCKS, WARPS, shares)
        ]
        return [launch for launch in every if not self._why_not(phase, launch, None)]

    def why_not(self, choice: Choice, reference: Choice) -> str | None:
        """A block count that is the reference's own may be over the search's limit."""
        for phase in PHASES:
            kept = getattr(reference, phase).blocks
            if problem := self._why_not(phase, getattr(choice, phase), kept):
                return f"{phase}: {problem}"
        return None

    def _why_not(self, phase: str, launch: Launch, kept: int | None) -> str | None:
        assert launch.blocks and launch.warps
        if launch.blocks != kept and launch.blocks > (most := min(MAX_BLOCKS, self.compute_units)):
            return f"a candidate has {most} blocks at most here, not {launch.blocks}"
        if launch.blocks > (most := self.resident(phase, launch.warps)):
            return f"a rank can hold {most} blocks of {launch.warps} warps, not {launch.blocks}"
        if launch.rdma_blocks is not None and launch.rdma_blocks >= launch.blocks:
            return f"rdma_blocks ({launch.rdma_blocks}) must be under blocks ({launch.blocks})"
        return None

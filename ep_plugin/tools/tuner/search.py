"""The launch settings that may be tried, and the search that picks one to put before the gates."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product
from math import log

from msgspec.structs import replace

from ep_plugin.options import Launch
from ep_plugin.tools.tuner.evidence import KernelConfig, SearchResult

Measure = Callable[[KernelConfig], SearchResult]

MAX_BLOCKS = 80
BLOCKS, WARPS, QP_COUNTS = (8, 16, 32, 64, MAX_BLOCKS), (4, 8, 16), (1, 2, 4, 8)
RDMA_SHARES = ((1, 2), (2, 3))
PHASES = ("dispatch", "combine")
TAIL, TIE = 1.1, 1.02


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

    def why_not(self, choice: KernelConfig, reference: KernelConfig) -> str | None:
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


def search_geometry(
    space: LaunchSpace, reference: KernelConfig, measure: Measure
) -> list[SearchResult]:
    """The best for each QP count. One phase varies at a time, and is judged on the pair."""
    measure = cache(measure)
    start = {p: _nearest(space.launches(p), getattr(reference, p)) for p in PHASES}
    finalists = []
    for num_qp in QP_COUNTS if space.has_rdma else (None,):
        choice = KernelConfig(start["dispatch"], start["combine"], num_qp)
        for phase in PHASES:
            sweep = [replace(choice, **{phase: launch}) for launch in space.launches(phase)]
            # The other phase may yet differ from the reference's, so only the last sweep omits it.
            sweep = [c for c in sweep if c != reference or phase != PHASES[-1]]
            best = _fastest(map(measure, sweep))
            choice = best.choice
        finalists.append(best)
    return finalists


def geometry_steps(space: LaunchSpace) -> int:
    """The second sweep meets the winner of the first again."""
    sweeps = sum(len(space.launches(phase)) for phase in PHASES) - 1
    return sweeps * (len(QP_COUNTS) if space.has_rdma else 1)


def other_qp_counts(reference: KernelConfig) -> list[KernelConfig]:
    return [replace(reference, num_qp=n) for n in QP_COUNTS if n != reference.num_qp]


def pick(tried: Sequence[SearchResult], reference: SearchResult) -> KernelConfig:
    """Of each QP count's fastest, those with a tail near the reference's; of these, the fewest QPs
    that are nearly the fastest, since each takes resources of the NIC."""
    counts = {each.choice.num_qp for each in tried}
    best = [_fastest(each for each in tried if each.choice.num_qp == n) for n in counts]
    steady = [each for each in best if (each.p95_us or 0) <= TAIL * (reference.p95_us or 0)] or best
    close = [each for each in steady if each.median_us <= TIE * _fastest(steady).median_us]
    return min(close, key=lambda each: each.choice.num_qp or 0).choice


def _fastest(tried: Iterable[SearchResult]) -> SearchResult:
    """By the median, which one stall does not move."""
    return min(tried, key=lambda each: each.median_us)


def _nearest(launches: Sequence[Launch], to: Launch) -> Launch:
    def distance(launch: Launch) -> float:
        sizes = [(getattr(launch, name), getattr(to, name)) for name in Launch.__struct_fields__]
        return sum(abs(log(ours / theirs)) for ours, theirs in sizes if ours and theirs)

    return min(launches, key=distance)

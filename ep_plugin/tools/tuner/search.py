"""Picks one candidate to put before the gates. It proves nothing itself."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from math import log

from msgspec.structs import replace

from ep_plugin.options import Launch
from ep_plugin.tools.tuner.evidence import Choice, Tried
from ep_plugin.tools.tuner.space import PHASES, QP_COUNTS, LaunchSpace

Measure = Callable[[Choice], Tried]

TAIL, TIE = 1.1, 1.02


def search_geometry(space: LaunchSpace, reference: Choice, measure: Measure) -> list[Tried]:
    """The best for each QP count. One phase varies at a time, and is judged on the pair."""
    measure = cache(measure)
    start = {p: _nearest(space.launches(p), getattr(reference, p)) for p in PHASES}
    finalists = []
    for num_qp in QP_COUNTS if space.has_rdma else (None,):
        choice = Choice(start["dispatch"], start["combine"], num_qp)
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


def other_qp_counts(reference: Choice) -> list[Choice]:
    return [replace(reference, num_qp=n) for n in QP_COUNTS if n != reference.num_qp]


def pick(tried: Sequence[Tried], reference: Tried) -> Choice:
    """Of each QP count's fastest, those with a tail near the reference's; of these, the fewest QPs
    that are nearly the fastest, since each takes resources of the NIC."""
    counts = {each.choice.num_qp for each in tried}
    best = [_fastest(each for each in tried if each.choice.num_qp == n) for n in counts]
    steady = [each for each in best if (each.p95_us or 0) <= TAIL * (reference.p95_us or 0)] or best
    close = [each for each in steady if each.median_us <= TIE * _fastest(steady).median_us]
    return min(close, key=lambda each: each.choice.num_qp or 0).choice


def _fastest(tried: Iterable[Tried]) -> Tried:
    """By the median, which one stall does not move."""
    return min(tried, key=lambda each: each.median_us)


def _nearest(launches: Sequence[Launch], to: Launch) -> Launch:
    def distance(launch: Launch) -> float:
        sizes = [(getattr(launch, name), getattr(to, name)) for name in Launch.__struct_fields__]
        return sum(abs(log(ours / theirs)) for ours, theirs in sizes if ours and theirs)

    return min(launches, key=distance)

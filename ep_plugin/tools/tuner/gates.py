"""Whether a candidate is accepted: four gates, each of which must hold in every trial.

The rules are those of AMD's study in ROCm/mori pull request 664.
"""

from collections.abc import Sequence
from statistics import median

import msgspec

TRIALS = 3
SHORTEST_US, LONGEST_US = 1e-3, 1e11  # a nanosecond, and over a day


class TrialTimes(msgspec.Struct, frozen=True):
    """What one fresh process measured at one point. The names are the CSV's columns."""

    reference_total_us: float
    candidate_total_us: float
    reference_rank_max_p95_us: float
    candidate_rank_max_p95_us: float
    paired_median_delta_us: float
    paired_reference_median_us: float
    paired_reference_worst_us: float
    paired_candidate_worst_us: float


class GateVerdict(msgspec.Struct, frozen=True):
    accepted: bool
    failed_gates: tuple[str, ...]
    gain_percent: float
    reference_us: float  # the medians over the trials
    candidate_us: float


def margin(us: float) -> float:
    return max(1.5, 0.02 * us)


def impossible_figure(trial: TrialTimes) -> tuple[str, str] | None:
    """A column whose figure no measurement can give, and why. The margin allows for rounding.

    A p95 says nothing of the mean, which one slow round can lift above it.
    """
    for column, us in msgspec.structs.asdict(trial).items():
        lowest = -LONGEST_US if column == "paired_median_delta_us" else SHORTEST_US
        if not lowest <= us <= LONGEST_US:
            return column, f"it must be from {lowest:g} to {LONGEST_US:g} us, not {us:g}"
    # Over half of the pairs are at or above each median, so one pair is at or above both. The
    # same holds below. So the candidate has a run that is this slow, and one that is this fast.
    reference_us = trial.paired_reference_median_us
    candidate_us = reference_us + trial.paired_median_delta_us
    if candidate_us <= 0:
        return "paired_median_delta_us", f"a run of {reference_us:g} us cannot gain all its time"
    for column, mean_us in (
        ("paired_reference_worst_us", reference_us),
        ("paired_candidate_worst_us", candidate_us),
    ):
        if (us := getattr(trial, column)) < mean_us - margin(mean_us):
            return column, f"the worst round, {us:g} us, cannot be below a mean of {mean_us:g} us"
    return None


def judge(trials: Sequence[TrialTimes]) -> GateVerdict:
    if len(trials) < TRIALS:
        raise ValueError(f"a verdict needs {TRIALS} trials, not {len(trials)}")
    reference = median(trial.reference_total_us for trial in trials)
    candidate = median(trial.candidate_total_us for trial in trials)
    held = [_gates_held(trial, reference) for trial in trials]
    failed = tuple(gate for gate in held[0] if not all(gates[gate] for gates in held))
    return GateVerdict(not failed, failed, 100 * (1 - candidate / reference), reference, candidate)


def _gates_held(trial: TrialTimes, reference_us: float) -> dict[str, bool]:
    paired_us = trial.paired_reference_median_us
    worse_by = trial.paired_candidate_worst_us - trial.paired_reference_worst_us
    p95_limit = 1.1 * trial.reference_rank_max_p95_us
    return {
        "paired": _excess(trial.paired_median_delta_us, -margin(paired_us)) < 0,
        "worst": _excess(worse_by, 0.1 * paired_us) <= 0,
        "mean": _excess(trial.candidate_total_us, reference_us - margin(reference_us)) < 0,
        "tail": _excess(trial.candidate_rank_max_p95_us, p95_limit) <= 0,
    }


def _excess(us: float, limit_us: float) -> float:
    """Rounded, so that a time which is on its limit in decimal is on it here too."""
    return round(us - limit_us, 9)

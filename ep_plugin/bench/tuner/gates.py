"""Whether a candidate is accepted: four gates, each of which must hold in every trial.

The rules are those of AMD's study in ROCm/mori pull request 664.
"""

from collections.abc import Sequence
from statistics import median

import msgspec

TRIALS = 3
GATES = ("paired", "worst", "mean", "tail")


class Trial(msgspec.Struct, frozen=True):
    """What one fresh process measured at one point. The names are the CSV's columns."""

    reference_total_us: float
    candidate_total_us: float
    reference_rank_max_p95_us: float
    candidate_rank_max_p95_us: float
    paired_median_delta_us: float
    paired_reference_median_us: float
    paired_reference_worst_us: float
    paired_candidate_worst_us: float


class Verdict(msgspec.Struct, frozen=True):
    accepted: bool
    failed_gates: tuple[str, ...]
    gain_percent: float
    reference_us: float  # the medians over the trials
    candidate_us: float


def margin(us: float) -> float:
    return max(1.5, 0.02 * us)


def judge(trials: Sequence[Trial]) -> Verdict:
    if len(trials) < TRIALS:
        raise ValueError(f"a verdict needs {TRIALS} trials, not {len(trials)}")
    reference = median(trial.reference_total_us for trial in trials)
    candidate = median(trial.candidate_total_us for trial in trials)
    held = [_gates_held(trial, reference) for trial in trials]
    failed = tuple(gate for gate in GATES if not all(gates[gate] for gates in held))
    return Verdict(not failed, failed, 100 * (1 - candidate / reference), reference, candidate)


def _gates_held(trial: Trial, reference_us: float) -> dict[str, bool]:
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

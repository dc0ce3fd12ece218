"""Everything that a tuning run has measured so far. Its file is also what a run resumes from."""

from collections.abc import Callable
from statistics import fmean, median
from typing import Any, Literal

import msgspec

from ep_plugin.options import Launch
from ep_plugin.tools.bench.stats import Samples, Stats
from ep_plugin.tools.tuner.gates import LONGEST_US, TRIALS, TrialTimes, impossible_figure
from ep_plugin.tuning.plans import show_bucket
from ep_plugin.tuning.profile import Choice, Provenance
from ep_plugin.tuning.settings import Bucket, Key, Tiles

FORMAT_VERSION = 1

Part = Literal["transport", "experts"]
Side = Literal["reference", "candidate"]


class KernelConfig(msgspec.Struct, frozen=True, omit_defaults=True):
    """A transport's launch settings, or the experts' tiles."""

    dispatch: Launch | None = None
    combine: Launch | None = None
    num_qp: int | None = None
    tiles: Tiles | None = None

    def __str__(self) -> str:
        return str(self.tiles or (show_bucket(self.bucket()) if self.dispatch else "no settings"))

    def bucket(self) -> Bucket:
        assert self.dispatch is not None and self.combine is not None
        return Bucket(self.dispatch, self.combine, num_qp=self.num_qp)


class SearchResult(msgspec.Struct, frozen=True):
    choice: KernelConfig
    median_us: float
    p95_us: float | None = None  # of the slowest rank


class RunPair(msgspec.Struct, frozen=True):
    first: Side
    reference: Samples
    candidate: Samples


class TrialRuns(msgspec.Struct, frozen=True):
    """The samples of one trial: its pairs, and then a run of each side alone."""

    pid: int
    pairs: list[RunPair]
    alone: RunPair

    def trial(self) -> TrialTimes:
        reference, candidate = Stats.of(self.alone.reference), Stats.of(self.alone.candidate)
        means = [(_mean(pair.reference), _mean(pair.candidate)) for pair in self.pairs]
        return TrialTimes(
            reference_total_us=reference.mean_us,
            candidate_total_us=candidate.mean_us,
            reference_rank_max_p95_us=reference.rank_max_p95_us,
            candidate_rank_max_p95_us=candidate.rank_max_p95_us,
            paired_median_delta_us=median(theirs - ours for ours, theirs in means),
            paired_reference_median_us=median(ours for ours, _ in means),
            paired_reference_worst_us=max(_worst(pair.reference) for pair in self.pairs),
            paired_candidate_worst_us=max(_worst(pair.candidate) for pair in self.pairs),
        )


class TuningPoint(msgspec.Struct, frozen=True):
    """A token count that stands for the steps from `min_tokens` up to it."""

    part: Part
    key: Key
    min_tokens: int
    tokens: int
    reference: KernelConfig  # as it was really built
    reference_source: str

    def __str__(self) -> str:
        return f"{self.part} at {self.tokens} tokens"


class OverrideRange(msgspec.Struct, frozen=True):
    family: str
    min_tokens: int
    max_tokens: int
    choice: KernelConfig


class TuningStudy(msgspec.Struct):
    point: TuningPoint
    routing_digest: str | None = None
    searched: list[SearchResult] = []
    candidate: KernelConfig | None = None
    trials: list[TrialRuns] = []
    dropped: dict[str, str] = {}  # the tiles that could not be used, with the reason
    failure: str | None = None  # of the reference, so that nothing could be measured

    @property
    def stage(self) -> int:
        """Zero while there is no candidate, and then the number of its next trial."""
        if self.failure:
            return TRIALS + 1
        return 0 if self.candidate is None else 1 + len(self.trials)

    def times(self) -> list[TrialTimes]:
        return [runs.trial() for runs in self.trials]


class Evidence(msgspec.Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    asked: dict[str, Any]  # by option
    provenance: Provenance
    expert_format: str | None = None
    overridden: list[OverrideRange] = []  # the reference, if overrides made it
    notes: list[str] = []
    studies: list[TuningStudy]
    awaits_choice: bool = False  # the tuned experts are yet to be timed against the engine's
    choice: Choice | None = None

    def of(self, part: Part) -> list[TuningStudy]:
        return [study for study in self.studies if study.point.part == part]

    def stage(self, part: Part) -> int:
        return min((study.stage for study in self.of(part)), default=TRIALS + 1)

    @property
    def finished(self) -> bool:
        return not self.awaits_choice and all(study.stage > TRIALS for study in self.studies)


def first_flaw(evidence: Evidence) -> str | None:
    """What a well-typed file can hold, and no run can have measured."""
    if not evidence.studies:
        return "it has no studies"
    for study in evidence.studies:
        if study.point.part == "experts" and evidence.expert_format is None:
            return f"{study.point} has no expert_format"
        if study.point.part == "experts" and study.point.reference.tiles is None:
            return f"{study.point} has a reference without tiles"
        if study.trials and study.candidate is None:
            return f"{study.point} has trials of no candidate"
        for choice in filter(None, (study.point.reference, study.candidate)):
            if (choice.dispatch is None) != (choice.combine is None):
                return f"{study.point} has settings for only one of dispatch and combine"
        for number, runs in enumerate(study.trials, 1):
            if flaw := _flaw_in(runs):
                return f"in trial {number} of {study.point}, {flaw}"
    return None


def first_with_same(reference: Callable[[int], object], lowest: int, tokens: int) -> int:
    """Where a point's range starts: a candidate replaces only the reference that it has beaten."""
    beaten, lower = reference(tokens), range(tokens - 1, lowest - 1, -1)
    return next((count + 1 for count in lower if reference(count) != beaten), lowest)


def _flaw_in(runs: TrialRuns) -> str | None:
    sides = [
        side for pair in (*runs.pairs, runs.alone) for side in (pair.reference, pair.candidate)
    ]
    shapes = {tuple(map(len, side)) for side in sides}
    if not runs.pairs or len(shapes) > 1 or not min(shapes.pop(), default=0):
        return "runs or rounds are missing"
    if not all(min(own) >= 0 and max(own) <= LONGEST_US for side in sides for own in side):
        return "a round has an impossible time"
    found = impossible_figure(runs.trial())
    return found and f"{found[0]} is impossible, as {found[1]}"


def _mean(samples: Samples) -> float:
    return fmean(map(fmean, samples))


def _worst(samples: Samples) -> float:
    return max(map(max, samples))

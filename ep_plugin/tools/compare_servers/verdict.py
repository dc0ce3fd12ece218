"""How far apart two servers' scores are, and whether rounding can explain that."""

import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Self

import msgspec

from ep_plugin.tools.compare_servers.scoring import ScorePair

STANDARD_ERRORS = 4  # a smaller change in perplexity may be chance


class GapLimits(msgspec.Struct, frozen=True):
    """docs/performance.md has the right and the wrong servers that these lie between."""

    max_mean_gap: float = 0.2
    max_p99_gap: float = 1.5
    min_top1_percent: float = 85.0
    max_perplexity_percent: float = 1.0


class Agreement(msgspec.Struct, frozen=True):
    """A gap is the absolute difference of the two log-probabilities of a token, in nats."""

    tokens: int
    median_gap: float
    mean_gap: float
    p99_gap: float
    worst_gap: float
    top1_percent: float

    @classmethod
    def of(cls, pairs: Sequence[ScorePair]) -> Self:
        gaps = sorted(abs(ours.logprob - theirs.logprob) for theirs, ours in pairs)
        return cls(
            tokens=len(gaps),
            median_gap=statistics.median(gaps),
            mean_gap=statistics.fmean(gaps),
            p99_gap=gaps[int(0.99 * (len(gaps) - 1))],
            worst_gap=gaps[-1],
            top1_percent=100 * statistics.fmean(theirs.best == ours.best for theirs, ours in pairs),
        )


class Perplexity(msgspec.Struct, frozen=True):
    baseline: float
    candidate: float
    change_percent: float
    standard_error_percent: float

    @classmethod
    def of(cls, pairs: Sequence[ScorePair]) -> Self:
        losses = [theirs.logprob - ours.logprob for theirs, ours in pairs]
        return cls(
            baseline=_exp(-statistics.fmean(pair.baseline.logprob for pair in pairs)),
            candidate=_exp(-statistics.fmean(pair.candidate.logprob for pair in pairs)),
            change_percent=100 * (_exp(statistics.fmean(losses)) - 1),
            standard_error_percent=100 * statistics.stdev(losses) / math.sqrt(len(losses)),
        )


class Figures(msgspec.Struct, frozen=True):
    prefill: Agreement
    decode: Agreement
    perplexity: Perplexity  # of the text, and so of prefill

    @classmethod
    def of(cls, prefill: Sequence[ScorePair], decode: Sequence[ScorePair]) -> Self:
        return cls(Agreement.of(prefill), Agreement.of(decode), Perplexity.of(prefill))

    def failures(self, limits: GapLimits) -> Iterator[str]:
        for stage, found in (("prefill", self.prefill), ("decode", self.decode)):
            for name, gap, limit in (
                ("mean", found.mean_gap, limits.max_mean_gap),
                ("p99", found.p99_gap, limits.max_p99_gap),
            ):
                if gap > limit:
                    yield f"the {name} gap in {stage} is {gap:.3g}, over {limit:g}"
            if found.top1_percent < limits.min_top1_percent:
                yield (
                    f"top-1 agreement in {stage} is {found.top1_percent:.1f}%, under "
                    f"{limits.min_top1_percent:g}%"
                )
        change, limit = self.perplexity.change_percent, limits.max_perplexity_percent
        chance = STANDARD_ERRORS * self.perplexity.standard_error_percent
        if abs(change) > max(limit, chance):
            yield f"perplexity changes by {change:+.2f}%, more than {limit:g}%"


def _exp(value: float) -> float:
    """A broken model's loss can be too large for a float."""
    return math.exp(min(value, 700))

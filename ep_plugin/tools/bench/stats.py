"""Statistics of timed rounds. Each is taken per rank and then averaged, as ranks time apart."""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Self

import msgspec

Samples = list[list[float]]  # microseconds, a list for each rank

NOISY = 1.5  # a mean this many times the min is flagged


def quantile(values: Sequence[float], q: float) -> float:
    """Linear between the two nearest values. NumPy's differs in the last bit, which would make a
    stored trials.csv look edited."""
    ordered = sorted(values)
    below, share = divmod(q * (len(ordered) - 1), 1)
    low, high = ordered[int(below)], ordered[min(int(below) + 1, len(ordered) - 1)]
    return low + share * (high - low)


class Stats(msgspec.Struct, frozen=True):
    mean_us: float
    min_us: float
    p50_us: float
    p95_us: float
    p99_us: float
    rank_max_p95_us: float  # of the slowest rank
    gb_per_s: float  # a rank's bytes over its mean
    samples_us: Samples

    @classmethod
    def of(cls, samples: Samples, bytes_per_rank: float | Sequence[float] = 0) -> Self:
        def average(statistic: Callable[[list[float]], float]) -> float:
            return fmean(map(statistic, samples))

        if not isinstance(bytes_per_rank, Sequence):
            bytes_per_rank = [bytes_per_rank] * len(samples)
        means = map(fmean, samples)
        rates = [n / us / 1e3 if us else 0.0 for n, us in zip(bytes_per_rank, means, strict=True)]
        return cls(
            mean_us=average(fmean),
            min_us=average(min),
            p50_us=average(lambda own: quantile(own, 0.5)),
            p95_us=average(lambda own: quantile(own, 0.95)),
            p99_us=average(lambda own: quantile(own, 0.99)),
            rank_max_p95_us=max(quantile(own, 0.95) for own in samples),
            gb_per_s=fmean(rates),
            samples_us=samples,
        )

    def __str__(self) -> str:
        return f"{self.mean_us:.1f} us (min {self.min_us:.1f})"

    @property
    def noisy(self) -> bool:
        return self.mean_us > NOISY * self.min_us

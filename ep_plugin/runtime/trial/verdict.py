"""What a trial times, and what counts as faster. This module does not need torch."""

from collections.abc import Sequence
from statistics import geometric_mean
from typing import NamedTuple

import msgspec

LEAST_MEAN = 1.03  # of the speed-ups. Less than that may be noise, and the engine's are proven
LEAST_ANYWHERE = 0.95  # as a server may spend all its time at one size
MAX_ROWS = 16384  # beyond which the time grows in proportion

_TOKENS = (1, 4, 16, 64, 256, 1024, 4096)  # of each engine, from decode to prefill


class Point(NamedTuple):
    rows: int
    ours_us: float
    theirs_us: float

    @property
    def speed_up(self) -> float:
        return self.theirs_us / self.ours_us


class Verdict(msgspec.Struct, frozen=True):
    ours: bool  # whether the plugin's experts run
    reason: str
    points: tuple[Point, ...] = ()
    lasting: bool = True  # or else the next start may find otherwise, and it is not cached


def row_counts(engines: int, max_rows: int) -> tuple[int, ...]:
    """The sizes to time. A rank's experts get the rows of all data-parallel engines."""
    most = min(max_rows, MAX_ROWS)
    return (*(engines * tokens for tokens in _TOKENS if engines * tokens < most), most)


def is_faster(points: Sequence[Point]) -> bool:
    gains = [point.speed_up for point in points]
    return geometric_mean(gains) >= LEAST_MEAN and min(gains) >= LEAST_ANYWHERE


def summary(points: Sequence[Point], theirs: str = "the engine's") -> str:
    mean = geometric_mean(point.speed_up for point in points)
    worst = min(points, key=lambda point: point.speed_up)
    return (
        f"the plugin's measured {mean:.2f}x the speed of {theirs}, and at worst "
        f"{worst.speed_up:.2f}x, with {worst.rows} token(s)"
    )

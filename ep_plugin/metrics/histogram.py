"""The phase histogram: its labels, its buckets and the order of its counters.

Each series has a count for each bucket (not cumulative) and then its total in nanoseconds, as
ep::Series in csrc/api.h has.
"""

from bisect import bisect_left
from typing import Any, Literal, get_args

NAME = "ep_plugin_phase_duration_seconds"
HELP = "Time of one phase of one MoE layer on one rank, waiting for peers included."

Phase = Literal["dispatch", "experts", "combine"]
PHASES: tuple[Phase, ...] = get_args(Phase)

_BATCH_LIMITS = (8, 64, 512)
BATCHES = ("1-8", "9-64", "65-512", "513+")

SERIES = [(phase, batch) for phase in PHASES for batch in BATCHES]
EDGES_NS = [4000 << i for i in range(24)]  # 4 us to 33.6 s
NUM_BUCKETS = len(EDGES_NS) + 1
SERIES_WORDS = NUM_BUCKETS + 1
NUM_COUNTERS = len(SERIES) * SERIES_WORDS


def series_index(phase: Phase, bound: int) -> int:
    return PHASES.index(phase) * len(BATCHES) + bisect_left(_BATCH_LIMITS, bound)


def observe(counters: Any, series: int, ns: int) -> None:
    """What close_span() in csrc/timer.h does, for times taken on the host."""
    first = series * SERIES_WORDS
    counters[first + bisect_left(EDGES_NS, ns)] += 1
    counters[first + NUM_BUCKETS] += ns

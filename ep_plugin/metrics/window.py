"""Quantiles over a sliding window, from buckets that only ever grow."""

from collections import deque

import numpy as np
from numpy.typing import NDArray

from ep_plugin.metrics.counters import EDGES_NS, Words

QUANTILES = (0.5, 0.95, 0.99, 0.999)
WINDOW_S = 60.0
STEP_S = 5.0  # the window's start moves by this much at a time

# A bucket's upper edge is at most 17/16 of its lower one, so its middle is within 3.2%.
_MIDDLES_S = (EDGES_NS + np.append(0, EDGES_NS[:-1])) / 2e9


class Window:
    def __init__(self, now: float, buckets: Words) -> None:
        self._starts = deque([(now, buckets.copy())])

    def quantiles(self, now: float, buckets: Words) -> NDArray[np.float64]:
        """Seconds [..., quantile] of buckets [..., bucket], or NaN where the window is empty."""
        starts = self._starts
        if now >= starts[-1][0] + STEP_S:
            starts.append((now, buckets.copy()))
        while len(starts) > 1 and starts[1][0] <= now - WINDOW_S:
            starts.popleft()
        up_to = (buckets - starts[0][1]).cumsum(axis=-1)
        count = up_to[..., -1:]
        # In whole numbers, as 0.95 x 20 is a little over or under 19 in floating point.
        ranks = -(-count * [round(q * 1000) for q in QUANTILES] // 1000)
        places = (up_to[..., None, :] >= ranks[..., None]).argmax(axis=-1)
        return np.where(count > 0, _MIDDLES_S[places], np.nan)

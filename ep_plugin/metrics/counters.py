"""One rank's counters, whose layout is abi.COUNTER_SHAPES, and their buckets.

The device keeps 16 buckets for each doubling. Quantiles come from those, and the exported
histograms add them up to one for each doubling.
"""

from bisect import bisect_left
from math import prod

import numpy as np
from numpy.typing import NDArray

from ep_plugin import abi
from ep_plugin.abi import COUNTER_SHAPES, MAX_LAYERS, WHOLE_LAYER
from ep_plugin.metrics.routes import ROUTES

Words = NDArray[np.int64]

BATCHES = ("1-8", "9-64", "65-512", "513+")  # a label for each of abi.BATCH_CLASSES

_INDEX = np.arange(abi.BUCKETS, dtype=np.int64)
_SHIFT = np.maximum((_INDEX >> abi.OCTAVE_BITS) - 1, 0)
# The upper ones, as bucket_of() in csrc/metrics/layer_timing.h has them. The last has no end.
EDGES_NS: Words = ((_INDEX + 1 - (_SHIFT << abi.OCTAVE_BITS)) << _SHIFT) * abi.BUCKET_UNIT_NS

_SIZES = [prod(shape) for shape in COUNTER_SHAPES.values()]
OFFSETS = {name: sum(_SIZES[:place]) for place, name in enumerate(COUNTER_SHAPES)}
WORDS = sum(_SIZES)  # then, for `per_expert`, a row of local experts for each layer


def batch_class(bound: int) -> int:
    return bisect_left(abi.BATCH_LIMITS, bound)


def layer_row(layer: int) -> int:
    return min(layer, MAX_LAYERS - 1)


class Counters:
    """Views of `words`, by name."""

    def __init__(self, words: Words) -> None:
        def part(name: str) -> Words:
            shape = COUNTER_SHAPES[name]
            return words[OFFSETS[name] :][: prod(shape)].reshape(shape)

        self.words = words
        self.phase_starts = part("phase_starts")
        self.ended = part("ended")
        self.ns_per_tick_q16 = part("ns_per_tick_q16")
        self.tokens = part("tokens")
        self.invalid_ids = part("invalid_ids")
        self.nonfinite = part("nonfinite")
        self.sent_bytes = part("sent_bytes")
        self.wait_ticks = part("wait_ticks")
        self.layer_ns = part("layer_totals")[:, :WHOLE_LAYER]
        self.layer_calls = part("layer_totals")[:, WHOLE_LAYER]
        self.expert_tokens = part("expert_tokens")
        self.buckets = part("buckets")  # [phase or whole layer, batch, bucket]
        self.total_ns = part("total_ns")
        self.per_expert = words[WORDS:].reshape(MAX_LAYERS, -1)

    @property
    def routes(self) -> Words:
        return self.words[OFFSETS["routes"] :][: len(ROUTES)]

    @property
    def is_inside_a_layer(self) -> bool:
        return bool(self.phase_starts[0] > self.ended)

    @property
    def wait_s(self) -> NDArray[np.float64]:
        return self.wait_ticks.astype(np.float64) * (int(self.ns_per_tick_q16) / 2**16 / 1e9)

    def since(self, earlier: "Counters") -> "Counters":
        """The clock's readings and its rate stay as they are."""
        words, first = self.words.copy(), OFFSETS["tokens"]
        words[first:] -= earlier.words[first:]
        return Counters(words)

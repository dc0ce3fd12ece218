"""The layout of one rank's counters, as ep::Counters in csrc/api.h has it, and their buckets.

The device keeps 16 buckets for each doubling. Quantiles come from those, and the exported
histograms add them up to one for each doubling.
"""

from bisect import bisect_left
from math import prod
from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray

from ep_plugin.metrics.routes import MAX_ROUTES, ROUTES

Words = NDArray[np.int64]

Phase = Literal["dispatch", "experts", "combine"]
PHASES: tuple[Phase, ...] = get_args(Phase)
WHOLE_LAYER = len(PHASES)  # ep::Timed has it after the phases

_BATCH_LIMITS = (8, 64, 512)
BATCHES = ("1-8", "9-64", "65-512", "513+")

MAX_PEERS = 16  # ep::kMaxRanks
MAX_LAYERS = 128  # ep::kMaxLayers; the last stands for all later ones too

_UNIT_NS, _PER_DOUBLING = 125, 16
_EDGES = [
    *range(1, _PER_DOUBLING + 1),
    *(step << shift for shift in range(28) for step in range(_PER_DOUBLING + 1, 33)),
]
EDGES_NS: Words = np.array(_EDGES, dtype=np.int64) * _UNIT_NS  # upper; the last has no end

_SHAPES: dict[str, tuple[int, ...]] = {
    "moments": (len(PHASES),),
    "ns_per_tick_q16": (),
    "ended": (),
    "tokens": (),
    "invalid_ids": (),
    "nonfinite": (),
    "sent_bytes": (2,),
    "wait_ticks": (MAX_PEERS,),
    "routes": (MAX_ROUTES,),
    "layers": (MAX_LAYERS, WHOLE_LAYER + 2),
    "series": (WHOLE_LAYER + 1, len(BATCHES), len(EDGES_NS) + 1),
}
_SIZES = [prod(shape) for shape in _SHAPES.values()]
OFFSETS = {name: sum(_SIZES[:place]) for place, name in enumerate(_SHAPES)}
WORDS = sum(_SIZES)  # then, for `per_expert`, a row of local experts for each layer


def batch_class(bound: int) -> int:
    return bisect_left(_BATCH_LIMITS, bound)


def layer_row(layer: int) -> int:
    return min(layer, MAX_LAYERS - 1)


class Counters:
    """Views of `words`, by name."""

    def __init__(self, words: Words) -> None:
        def part(name: str) -> Words:
            return words[OFFSETS[name] :][: prod(_SHAPES[name])].reshape(_SHAPES[name])

        self.words = words
        self.moments = part("moments")  # the clock at the start of each phase of the latest layer
        self.ended = part("ended")
        self.ns_per_tick_q16 = part("ns_per_tick_q16")
        self.tokens = part("tokens")
        self.invalid_ids = part("invalid_ids")
        self.nonfinite = part("nonfinite")
        self.sent_bytes = part("sent_bytes")
        self.wait_ticks = part("wait_ticks")
        self.routes = part("routes")[: len(ROUTES)]
        self.layer_ns = part("layers")[:, :WHOLE_LAYER]
        self.layer_calls = part("layers")[:, WHOLE_LAYER]
        self.expert_tokens = part("layers")[:, WHOLE_LAYER + 1]
        self.buckets = part("series")[..., :-1]  # [phase or whole layer, batch, bucket]
        self.total_ns = part("series")[..., -1]
        self.per_expert = words[WORDS:].reshape(MAX_LAYERS, -1)

    @property
    def is_inside_a_layer(self) -> bool:
        return bool(self.moments[0] > self.ended)

    @property
    def wait_s(self) -> NDArray[np.float64]:
        return self.wait_ticks.astype(np.float64) * (int(self.ns_per_tick_q16) / 2**16 / 1e9)

    def since(self, earlier: "Counters") -> "Counters":
        """The clock's readings and its rate stay as they are."""
        words, first = self.words.copy(), OFFSETS["tokens"]
        words[first:] -= earlier.words[first:]
        return Counters(words)

"""The generated routings of a benchmark.

Scores are integers that never tie, from a bit stream that NumPy promises to keep. So every machine
draws the same ids, which neither `randn` nor a `topk` over floats would give.
"""

import math
from collections.abc import Callable
from functools import cache
from statistics import NormalDist

import numpy as np
import torch
from torch import Tensor

from ep_plugin.tools.workloads.models import Model
from ep_plugin.tools.workloads.routings import seed_of

CORRELATION = 0.45  # of two tokens' scores in one rank's batch
_ONE = 2**16  # of a score in fixed point, and the steps of a quantile table
_CHUNK = 512  # tokens, whose scores stay in the cache
_NORMAL = NormalDist()


class Bits:
    """A stream that is unrelated for any two lists of parts."""

    def __init__(self, *parts: object) -> None:
        self._source = np.random.PCG64(seed_of(*parts))

    def take(self, *shape: int) -> Tensor:
        """int64, uniform below 2**32."""
        words = self._source.random_raw(math.prod(shape)) >> np.uint64(32)
        return torch.from_numpy(words.view(np.int64)).reshape(shape)


def uniform(model: Model, tokens: int, bits: Bits, seed: int) -> Tensor:
    return _choose(model, tokens, bits, lambda draws: draws)


def group_limited(model: Model, tokens: int, bits: Bits, seed: int) -> Tensor:
    """The scores are those of `uniform`, as a sigmoid would give them for logistic logits."""
    return _choose(model, tokens, bits, lambda draws: keep_best_groups(draws, model))


def correlated(model: Model, tokens: int, bits: Bits, seed: int) -> Tensor:
    """Normal scores, of which one part is shared by all these tokens."""
    normal = _quantiles(_NORMAL.inv_cdf)
    shared = normal[bits.take(model.num_experts) >> 16]
    shared = shared * round(_ONE * math.sqrt(CORRELATION / (1 - CORRELATION)))
    return _choose(model, tokens, bits, lambda draws: shared + _spread(draws, normal))


def skewed(model: Model, tokens: int, bits: Bits, seed: int) -> Tensor:
    """Zipf's law, drawn without replacement: the n-th most popular expert has weight 1 / n.

    Which expert that is follows from the seed alone, so all ranks load the same ones.
    """
    places = Bits("popularity", seed).take(model.num_experts).argsort(stable=True)
    logits = torch.tensor([round(-_ONE * math.log(1 + n)) * _ONE for n in places.tolist()])
    return _choose(model, tokens, bits, lambda draws: logits + _spread(draws, _quantiles(_gumbel)))


ROUTINGS = {
    "uniform": uniform,
    "group-limited": group_limited,
    "correlated": correlated,
    "skewed": skewed,
}


def keep_best_groups(scores: Tensor, model: Model) -> Tensor:
    """`scores` [tokens, experts] are not negative. Those outside a token's groups become -1."""
    grouped: Tensor = scores.unflatten(1, (model.groups, -1))
    merit = grouped.topk(min(model.group_scored_by, grouped.shape[2])).values.sum(2)
    places = merit.argsort(dim=1, descending=True, stable=True).argsort(1)
    return grouped.masked_fill(places[..., None] >= model.topk_groups, -1).flatten(1)


def _choose(model: Model, tokens: int, bits: Bits, score: Callable[[Tensor], Tensor]) -> Tensor:
    experts = model.num_experts
    ids = torch.empty((tokens, model.topk), dtype=torch.int32)
    for part in ids.split(_CHUNK):
        distinct = score(bits.take(len(part), experts)) * experts + torch.arange(experts)
        part.copy_(distinct.topk(model.topk).indices)
    return ids


def _spread(draws: Tensor, quantiles: Tensor) -> Tensor:
    """The high half of a draw picks a quantile, and the low half settles ties fairly."""
    return quantiles[draws >> 16] * _ONE + (draws & (_ONE - 1))


@cache
def _quantiles(inverse: Callable[[float], float]) -> Tensor:
    """Rounded far above the last bit, in which maths libraries differ."""
    return torch.tensor([round(_ONE * inverse((n + 0.5) / _ONE)) for n in range(_ONE)])


def _gumbel(p: float) -> float:
    return -math.log(-math.log(p))

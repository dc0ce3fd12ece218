"""The tokens of a benchmark point. They depend only on the seed, the rank and the count."""

import hashlib
from collections.abc import Iterable

import msgspec
import torch
from torch import Tensor

from ep_plugin.bench.models import Model
from ep_plugin.bench.routings import generator


class Workload(msgspec.Struct, frozen=True):
    """`batch` numbers further, independent draws of one point. All tensors are on the CPU."""

    model: Model
    routing: str = "uniform"
    seed: int = 0

    def ids(self, rank: int, tokens: int, batch: int = 0) -> Tensor:
        """int32 [tokens, topk]."""
        random = generator("ids", self.seed, rank, tokens, batch)
        scores = torch.rand((tokens, self.model.num_experts), generator=random)
        return scores.topk(self.model.topk).indices.int()

    def weights(self, rank: int, tokens: int, batch: int = 0) -> Tensor:
        """FP32 [tokens, topk], each row summing to one."""
        random = generator("weights", self.seed, rank, tokens, batch)
        return torch.rand((tokens, self.model.topk), generator=random).softmax(1)

    def identity(self) -> str:
        """Names the routing so that two hosts, or a run and its resumption, can be compared."""
        return self.routing


def digest(ids: Iterable[Tensor]) -> str:
    """Of the ids of all ranks, or of all batches."""
    hasher = hashlib.sha256()
    for part in ids:
        hasher.update(repr(list(part.shape)).encode() + part.cpu().numpy().astype("<i4").tobytes())
    return hasher.hexdigest()[:16]

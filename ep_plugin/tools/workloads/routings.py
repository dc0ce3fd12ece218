"""Where the experts are, and which of them a rank's tokens choose."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Generator, Tensor


def seed_of(*parts: object) -> int:
    """The same in every process, and unrelated for any two lists of parts."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


def generator(*parts: object) -> Generator:
    return Generator().manual_seed(seed_of(*parts))


def place_experts(num_experts: int, num_ranks: int, placement: str) -> list[int]:
    """Each expert's rank. As in vLLM, the first ranks take one more if the count is uneven."""
    round_robin = [expert % num_ranks for expert in range(num_experts)]
    return sorted(round_robin) if placement == "linear" else round_robin


@dataclass(frozen=True)
class Router:
    """Its routings give int32 ids [tokens, topk] on the CPU."""

    owners: list[int]
    hosts: Sequence[str]
    rank: int
    topk: int

    def uniform(self, tokens: int, random: Generator) -> Tensor:
        return self._choose(list(range(len(self.owners))), tokens, random)

    def own_node(self, tokens: int, random: Generator) -> Tensor:
        """On one host, where this would be uniform, each half of the ranks stands for a node."""
        size = len(self.hosts)
        halves = [str(2 * rank // size) for rank in range(size)]
        nodes = self.hosts if len(set(self.hosts)) > 1 else halves
        near = [e for e, owner in enumerate(self.owners) if nodes[owner] == nodes[self.rank]]
        return self._choose(near, tokens, random)

    def masked(self, tokens: int, random: Generator) -> Tensor:
        """A third of the slots are -1, and so are some whole tokens. Others repeat an id."""
        ids = self.uniform(tokens, random)
        kind = torch.randint(8, (tokens, 1), generator=random)
        ids = torch.where(kind == 0, ids[:, :1], ids)
        return ids.masked_fill((kind == 1) | (torch.rand(ids.shape, generator=random) < 1 / 3), -1)

    def _choose(self, experts: list[int], tokens: int, random: Generator) -> Tensor:
        """Distinct experts, as far as there are enough."""
        most = min(self.topk, len(experts))
        chosen = torch.rand((tokens, len(experts)), generator=random).topk(most).indices
        return torch.tensor(experts, dtype=torch.int32)[chosen[:, torch.arange(self.topk) % most]]

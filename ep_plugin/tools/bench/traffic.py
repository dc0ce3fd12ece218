"""The tokens of one point, on the ranks of this process, and the check that they arrive."""

import torch
from torch import Tensor

from ep_plugin.errors import RunError
from ep_plugin.runtime.connect import Connection
from ep_plugin.tools.check.exchange import Exchange
from ep_plugin.tools.check.report import EXPERTS, Case, first_cause
from ep_plugin.tools.ranks.local_ranks import LocalRanks
from ep_plugin.tools.workloads.payload import Payload
from ep_plugin.tools.workloads.workload import digest

PAYLOADS = 4  # the rounds take them in turn


class BenchTraffic:
    def __init__(self, local: LocalRanks, tokens: int) -> None:
        workload, device = local.setup.workload, local.world.device
        self.local, self.tokens = local, tokens
        own = [(workload.weights(r, tokens), workload.ids(r, tokens)) for r in local.ranks]
        self._routes = local.gather(own)
        self._payload = Payload(workload.model.hidden, workload.seed, device, workload.model.dtype)
        self._owners = torch.tensor(local.owners, device=device)
        self.digest = digest(ids for _, ids in self._routes)

        numbers = torch.arange(tokens, device=device)
        self.batches: list[list[tuple[Tensor, Tensor, Tensor]]] = []  # by rank and payload
        for rank, (weights, ids) in zip(local.ranks, own, strict=True):
            sources, routes = torch.full_like(numbers, rank), (weights.to(device), ids.to(device))
            payloads = [self._payload.rows(sources, numbers, salt) for salt in range(PAYLOADS)]
            self.batches.append([(x, *routes) for x in payloads])

    def check(self, built: list[Connection]) -> list[int]:
        """The strict check, on this point's routes. Returns the rows that each rank received."""
        local = self.local
        for layer, experts in enumerate(EXPERTS):
            case = Case(self.tokens, 0, local.setup.workload.routing, experts)
            exchanges = [
                Exchange(
                    case, rank, self._routes, self._owners, self._payload, layer, own.transport
                )
                for rank, own in zip(local.ranks, built, strict=True)
            ]
            self._exchange(exchanges, layer)
            local.world.keep_alive()
            outcomes = local.gather([(e.verify(), e.delivered) for e in exchanges])
            if first := first_cause(mismatch for mismatch, _ in outcomes):
                raise RunError(f"{first} Nothing was timed with {built[0]}.")
        return [delivered for _, delivered in outcomes]

    def reserve_output(self, index: int) -> None:
        """Leaves combine's result a cached block: an allocation may wait for a spinning kernel."""
        torch.empty_like(self.batches[index][0][0])

    def _exchange(self, exchanges: list[Exchange], layer: int) -> None:
        """Phase by phase, so that no rank's torch kernel is loaded while another rank waits."""
        local = self.local
        local.meet()
        local.each(lambda index: exchanges[index].dispatch(layer))
        local.each(lambda index: exchanges[index].work())
        local.each(self.reserve_output)
        local.each(lambda index: exchanges[index].combine())

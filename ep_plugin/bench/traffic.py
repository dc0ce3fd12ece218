"""The tokens of one point, on the ranks of this process, and the check that they arrive."""

from functools import partial

import torch
from torch import Tensor

from ep_plugin.bench.crew import Built, Crew
from ep_plugin.bench.errors import RunError
from ep_plugin.bench.exchange import Exchange
from ep_plugin.bench.payload import Payload
from ep_plugin.bench.report import EXPERTS, Case, first_cause
from ep_plugin.bench.workload import digest

PAYLOADS = 4  # the rounds take them in turn


class Traffic:
    def __init__(self, crew: Crew, tokens: int) -> None:
        workload, device = crew.setup.workload, crew.world.device
        self.crew, self.tokens = crew, tokens
        own = [(workload.weights(r, tokens), workload.ids(r, tokens)) for r in crew.ranks]
        self._routes = crew.gather(own)
        self._payload = Payload(workload.model.hidden, workload.seed, device, workload.model.dtype)
        self._owners = torch.tensor(crew.owners, device=device)
        self.digest = digest(ids for _, ids in self._routes)

        numbers = torch.arange(tokens, device=device)
        self.batches: list[list[tuple[Tensor, Tensor, Tensor]]] = []  # by rank and payload
        for rank, (weights, ids) in zip(crew.ranks, own, strict=True):
            sources, routes = torch.full_like(numbers, rank), (weights.to(device), ids.to(device))
            payloads = [self._payload.rows(sources, numbers, salt) for salt in range(PAYLOADS)]
            self.batches.append([(x, *routes) for x in payloads])

    def check(self, built: Built) -> list[int]:
        """The strict check, on this point's routes. Returns the rows that each rank received."""
        crew = self.crew
        for layer, experts in enumerate(EXPERTS):
            case = Case(self.tokens, 0, crew.setup.workload.routing, experts)
            exchange = partial(Exchange, case, routes=self._routes, owners=self._owners)
            exchanges = [
                exchange(rank, payload=self._payload, salt=layer, transport=transport)
                for rank, transport in zip(crew.ranks, built.transports, strict=True)
            ]
            self._exchange(exchanges, layer)
            crew.world.sign_of_life()
            outcomes = crew.gather([(e.verify(), e.delivered) for e in exchanges])
            if first := first_cause(mismatch for mismatch, _ in outcomes):
                raise RunError(f"{first} Nothing was timed with {built.connection}.")
        return [delivered for _, delivered in outcomes]

    def reserve_output(self, index: int) -> None:
        """Leaves combine's result a cached block: an allocation may wait for a spinning kernel."""
        torch.empty_like(self.batches[index][0][0])

    def _exchange(self, exchanges: list[Exchange], layer: int) -> None:
        """Phase by phase, so that no rank's torch kernel is loaded while another rank waits."""
        crew = self.crew
        crew.meet()
        crew.each(lambda index: exchanges[index].dispatch(layer))
        crew.each(lambda index: exchanges[index].work())
        crew.each(self.reserve_output)
        crew.each(lambda index: exchanges[index].combine())

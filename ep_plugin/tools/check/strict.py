"""The strict check of a transport."""

import time
from functools import partial
from itertools import product

import msgspec
import torch

from ep_plugin.health.heartbeat import Heartbeat
from ep_plugin.health.messages import Role
from ep_plugin.health.timeouts import Timeouts
from ep_plugin.ops.device import describe
from ep_plugin.options import LL_MAX_TOKENS, Options
from ep_plugin.tools.check.exchange import Exchange
from ep_plugin.tools.check.report import (
    EXPERTS,
    Case,
    CheckReport,
    CheckRequest,
    CheckRow,
    Mismatch,
    first_cause,
)
from ep_plugin.tools.ranks.launcher import count_gpus, default_ranks, launch
from ep_plugin.tools.ranks.supervisor import ShowProgress
from ep_plugin.tools.ranks.world import CommWorld
from ep_plugin.tools.workloads.payload import Payload, check_fit
from ep_plugin.tools.workloads.routings import Router, generator, place_experts, seed_of
from ep_plugin.transports.base import Transport
from ep_plugin.tuning.plans import plan_for

ROUTINGS = {
    "uniform": Router.uniform,
    "own-node": Router.own_node,
    "masked": Router.masked,
    "empty-ranks": Router.uniform,
}


def launch_check(
    request: CheckRequest,
    ranks: int | None,
    device: str,
    options: Options,
    show: ShowProgress,
) -> CheckReport:
    """A request with no tokens or no capacity gets those that suit this host."""
    num_gpus, model = count_gpus(device, options), request.model
    tokens = request.tokens or default_tokens(options, request.capacity, num_gpus > 0)
    capacity = request.capacity or max(tokens)
    check_fit(model.hidden, capacity)
    request = msgspec.structs.replace(request, tokens=tokens, capacity=capacity)
    ranks = ranks or default_ranks(model.num_experts, options, num_gpus)
    return launch(partial(check, request), ranks, num_gpus, options, show)


def default_tokens(options: Options, capacity: int | None, on_gpus: bool) -> tuple[int, ...]:
    """A given capacity is filled. No transport has families on a CPU."""
    counts = {1, 7, 65}
    if on_gpus:
        switch = options.ll_max_tokens or LL_MAX_TOKENS
        counts |= {switch, switch + 1, 2048}
    if capacity:
        counts = {count for count in counts if count < capacity} | {capacity}
    return tuple(sorted(counts))


def check(request: CheckRequest, world: CommWorld) -> CheckReport:
    """Connects as serving does, and checks what that gives. All ranks get the same verdict."""
    start = time.monotonic()
    model, ranks = request.model, world.ranks
    asked = msgspec.structs.asdict(request) | {"model": msgspec.structs.astuple(model)[1:]}
    ranks.agree({f"--{name}": value for name, value in asked.items()})
    owners = place_experts(model.num_experts, ranks.size, request.placement)
    timeouts, role = Timeouts.for_command(world.options), Role(may_be_killed=False)
    heartbeat = Heartbeat(ranks, timeouts, lambda: (world.started, None), role)
    connection = world.connect(world.options, model, request.capacity, owners, tuple)
    transport = connection.transport
    heartbeat.watch(transport.position)
    world.show(str(connection))
    if world.options.family != "auto" and not transport.plans:
        world.show(f"{transport.name} has no families, so --family has no effect")
    if world.options.wire not in ("auto", transport.shape.wire):
        world.show(f"{transport.name} sends nothing, so --wire has no effect")

    rows, mismatch = Checker(request, world, transport, owners).run()
    heartbeat.close()
    transport.close()
    world.share(None)
    return CheckReport(
        ok=mismatch is None,
        error=None if mismatch is None else str(mismatch),
        mismatch=mismatch,
        model=model,
        ranks=ranks.size,
        hosts=world.topology.num_hosts,
        device=describe(world.device).name,
        shared_gpus=world.shares_gpus,
        transport=transport.name,
        reason=connection.reason,
        wire=transport.shape.wire,
        connection=str(connection),
        experts_per_rank=[owners.count(rank) for rank in range(ranks.size)],
        placement=request.placement,
        capacity=request.capacity,
        seed=request.seed,
        rounds=request.rounds,
        routings=list(ROUTINGS),
        rows=rows,
        seconds=round(time.monotonic() - start, 2),
    )


class Checker:
    """Knows the transport by its contract alone. `owners` has each expert's rank."""

    def __init__(
        self, request: CheckRequest, world: CommWorld, transport: Transport, owners: list[int]
    ) -> None:
        self._request, self._world, self._transport = request, world, transport
        self._router = Router(owners, world.topology.hosts, world.ranks.rank, request.model.topk)
        self._owners = torch.tensor(owners, device=world.device)
        model = request.model
        self._payload = Payload(model.hidden, request.seed, world.device, model.dtype)

    def run(self) -> tuple[list[CheckRow], Mismatch | None]:
        """Stops at the first mismatch, with all ranks in step."""
        request, world, plans = self._request, self._world, self._transport.plans
        rows = {
            tokens: CheckRow(tokens, plan_for(plans, tokens).family if plans else None)
            for tokens in request.tokens
        }
        points = list(product(range(request.rounds), request.tokens, ROUTINGS))
        world.share(None)
        for done, (round_, tokens, routing) in enumerate(points):
            # NCCL connects and MORI compiles in the first steps, which get the longer deadline.
            world.started = done > 0 or self._transport.progress is None
            world.show(f"{tokens} tokens, {routing}", done, len(points))
            cases = [Case(tokens, round_, routing, experts) for experts in EXPERTS]
            if mismatch := self._check(cases, rows[tokens]):
                return list(rows.values()), mismatch
        return list(rows.values()), None

    def _check(self, cases: list[Case], row: CheckRow) -> Mismatch | None:
        exchanges = [self._prepare(case) for case in cases]
        # Back to back, as layers are: a fast rank must not overwrite what a slow one still reads.
        for layer, exchange in enumerate(exchanges):
            exchange.run(layer)
            self._world.keep_alive()
        own = [(e.verify(), e.sent, e.delivered, e.error) for e in exchanges]
        for outcomes in zip(*self._world.share(own), strict=True):
            mismatches, sent, delivered, errors = zip(*outcomes, strict=True)
            if mismatch := first_cause(mismatches):
                return mismatch
            row.steps += 1
            row.sent += sum(sent)
            row.delivered += sum(delivered)
            row.worst_error = max(row.worst_error, round(max(errors), 3))
        return None

    def _prepare(self, case: Case) -> Exchange:
        rank, topk = self._router.rank, self._router.topk
        key = (self._request.seed, *msgspec.structs.astuple(case))
        count = token_counts(case, self._world.ranks.size, generator("counts", *key))[rank]
        ids = ROUTINGS[case.routing](self._router, count, generator("ids", rank, *key))
        weights = torch.rand((count, topk), generator=generator("weights", rank, *key))
        routes = self._world.share((weights, ids))
        return Exchange(
            case, rank, routes, self._owners, self._payload, seed_of(*key), self._transport
        )


def token_counts(case: Case, num_ranks: int, random: torch.Generator) -> list[int]:
    """With scaled experts the counts differ. With identity experts all ranks fill the bound."""
    counts = [case.tokens] * num_ranks
    if case.experts == "scaled" and case.tokens:
        others = torch.randint(1, max(2, case.tokens), (num_ranks - 1,), generator=random)
        counts[1:] = others.tolist()
    if case.routing == "empty-ranks":
        empty = min(-(-num_ranks // 3), num_ranks - 1)  # one rank holds the bound
        counts[num_ranks - empty :] = [0] * empty
    return [counts[index] for index in torch.randperm(num_ranks, generator=random).tolist()]

"""The benchmark of dispatch and combine, as one process runs it."""

import msgspec

from ep_plugin.runtime.connect import Connection
from ep_plugin.tools.bench.rounds import Rounds
from ep_plugin.tools.bench.stats import Stats
from ep_plugin.tools.bench.traffic import BenchTraffic
from ep_plugin.tools.provenance import RunReport
from ep_plugin.tools.ranks.local_ranks import LocalRanks
from ep_plugin.tools.ranks.setup import BenchSetup
from ep_plugin.tools.ranks.world import CommWorld
from ep_plugin.tuning import Bucket, plan_for


class DispatchRow(msgspec.Struct, frozen=True, kw_only=True):
    tokens: int
    routing_digest: str
    received: int  # rows, over all ranks
    received_per_rank: list[int]
    family: str | None
    source: str | None
    settings: Bucket | None
    noisy: bool  # the pair's mean is far above its min
    dispatch: Stats
    combine: Stats
    pair: Stats
    convert: Stats | None = None


class DispatchReport(RunReport, frozen=True, kw_only=True):
    rows: list[DispatchRow]


def time_dispatch(setup: BenchSetup, counts: tuple[int, ...], world: CommWorld) -> DispatchReport:
    world.ranks.agree({"--tokens": counts})
    local, rows = LocalRanks(setup, world), []
    with local.build() as built:
        transport = built[0].transport
        world.show(str(built[0]))
        if world.options.profile and not transport.plans:
            world.show(f"note: {transport.name} has no launch settings, so --profile has no effect")
        for done, tokens in enumerate(counts):
            world.show(f"{tokens} tokens", done, len(counts))
            rows.append(_time_point(BenchTraffic(local, tokens), built))
    return DispatchReport.of(local, built[0], rows=rows)


def _time_point(traffic: BenchTraffic, built: list[Connection]) -> DispatchRow:
    rounds, transport = Rounds(traffic, built), built[0].transport
    out, back = transport.shape.token_bytes, transport.shape.combined_bytes
    rows = [
        count * ("dispatch" in transport.timed_phases) for count in rounds.received
    ]  # that moved
    row_bytes = {"dispatch": out, "convert": out, "combine": back, "pair": out + back}
    stats = {
        phase: Stats.of(samples, [count * row_bytes[phase] for count in rows])
        for phase, samples in rounds.run().items()
    }
    plan = plan_for(transport.plans, traffic.tokens) if transport.plans else None
    return DispatchRow(
        tokens=traffic.tokens,
        routing_digest=traffic.digest,
        received=sum(rounds.received),
        received_per_rank=rounds.received,
        family=plan.family if plan else None,
        source=plan.resolved.source_for(traffic.tokens) if plan else None,
        settings=plan.resolved.settings.bucket(traffic.tokens) if plan else None,
        noisy=stats["pair"].noisy,
        **stats,
    )

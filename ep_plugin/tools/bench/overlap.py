"""The benchmark of whole layers with and without overlap, as one process runs it."""

import statistics
from collections.abc import Sequence

import msgspec

from ep_plugin.abi import EXCHANGES, PHASES, WHOLE_LAYER, Phase
from ep_plugin.errors import RunError
from ep_plugin.experts.swiglu import Experts
from ep_plugin.layer import RoutedLayer
from ep_plugin.ops.timers import Timers
from ep_plugin.runtime.connect import Connection
from ep_plugin.tools.bench.experts.batches import DTYPE
from ep_plugin.tools.bench.metrics.layers import TimedLayers, make_experts
from ep_plugin.tools.bench.traffic import BenchTraffic
from ep_plugin.tools.provenance import RunReport
from ep_plugin.tools.ranks.local_ranks import LocalRanks
from ep_plugin.tools.ranks.setup import BenchSetup
from ep_plugin.tools.ranks.world import CommWorld

TOLERANCE = 0.008  # of a row's L2 norm: without overlap, each rank rounds its own sum to BF16


class LayerTimes(msgspec.Struct, frozen=True):
    """Of one layer on rank 0. The last two are the means that its metrics report."""

    us: float  # the median
    range_us: tuple[float, float]
    phases_us: dict[Phase, float]
    returned_bytes: int  # from other ranks


class OverlapRow(msgspec.Struct, frozen=True):
    tokens: int
    off: LayerTimes
    on: LayerTimes


class OverlapReport(RunReport, frozen=True, kw_only=True):
    format: str
    rows: list[OverlapRow]


class OverlappedLayers(TimedLayers):
    """Metrics are on in both, as in a server."""

    count = 4

    def __init__(
        self,
        local: LocalRanks,
        built: list[Connection],
        experts: Sequence[Sequence[Experts]],
        tokens: int,
    ) -> None:
        self.timers_without = [Timers(local.world.device) for _ in local.ranks]
        super().__init__(local, built, experts, tokens, stamped=False)

    def _layer(self, index: int, number: int, on: bool) -> RoutedLayer:
        timers = (self.timers if on else self.timers_without)[index]
        transport = self._built[index].transport
        return RoutedLayer(number, transport, timers, overlap_from=1 if on else None)


def time_overlap(
    setup: BenchSetup, counts: tuple[int, ...], format: str, world: CommWorld
) -> OverlapReport:
    world.ranks.agree({"--tokens": counts, "--format": format})
    local, rows = LocalRanks(setup, world), []
    with local.build() as built:
        world.show(str(built[0]))
        copies = 1 if setup.streams else None  # the other ranks' weights empty the cache
        experts = [make_experts(local, built, i, format)[:copies] for i in range(len(built))]
        if not all(local.gather([own[0].takes_homes(DTYPE) for own in experts])):
            raise RunError(
                "overlap needs the plugin's Hopper kernels, and these experts lack them."
            )
        for done, tokens in enumerate(counts):
            world.show(f"{tokens} tokens", done, len(counts))
            BenchTraffic(local, tokens).check(built)
            rows.append(_compare(local, OverlappedLayers(local, built, experts, tokens), tokens))
    return OverlapReport.of(local, built[0], format=format, rows=rows)


def _check(local: LocalRanks, layers: OverlappedLayers, tokens: int) -> None:
    for on in (False, True):  # in this order, as the first may use the second's output for scratch
        local.meet()
        layers.run(on)
    local.meet()
    equal = []
    for index in range(len(local.ranks)):
        off, with_overlap = (layers.outputs[index, on].float() for on in (False, True))
        equal.append(bool(((with_overlap - off).norm(dim=1) <= TOLERANCE * off.norm(dim=1)).all()))
    if not all(by_rank := local.gather(equal)):
        raise RunError(
            f"overlap changes rank {by_rank.index(False)}'s result at {tokens} tokens. Nothing "
            'was timed. Leave "overlap" out, and please report this.'
        )


def _compare(local: LocalRanks, layers: OverlappedLayers, tokens: int) -> OverlapRow:
    _check(local, layers, tokens)
    method, timers = local.setup.method, (layers.timers_without[0], layers.timers[0])
    before = [own.read() for own in timers]
    samples: tuple[list[float], ...] = ([], [])
    for number in range(method.warmup + method.rounds):
        for on in (False, True) if number % 2 else (True, False):  # so that a drift cancels
            samples[on].append(layers.time_us(on, on_before=on))
    local.meet()

    def times(on: bool) -> LayerTimes:
        timed, counted = samples[on][method.warmup :], timers[on].read().since(before[on])
        calls = int(counted.buckets[WHOLE_LAYER].sum())
        phases = {
            p: round(int(counted.total_ns[i].sum()) / calls / 1e3, 1) for i, p in enumerate(PHASES)
        }
        spread = (round(min(timed), 1), round(max(timed), 1))
        returned = int(counted.sent_bytes[EXCHANGES.index("combine")]) // calls
        return LayerTimes(round(statistics.median(timed), 1), spread, phases, returned)

    return OverlapRow(tokens, times(False), times(True))

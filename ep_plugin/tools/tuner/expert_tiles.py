"""The experts' tiles as something to tune. Ranks have like shares, so rank 0 measures alone."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import TypeVar

from ep_plugin.errors import InputError
from ep_plugin.tools.bench.stats import Samples
from ep_plugin.tools.ranks.local_ranks import LocalRanks
from ep_plugin.tools.tuner.evidence import (
    KernelConfig,
    SearchResult,
    Side,
    TrialRuns,
    TuningPoint,
    TuningStudy,
    first_with_same,
)
from ep_plugin.tools.tuner.protocol import run_trial
from ep_plugin.tools.tuner.request import TuneRequest
from ep_plugin.tools.tuner.tiles import SEARCH_STEPS, TileBench
from ep_plugin.tools.workloads.formats import default_format
from ep_plugin.tools.workloads.workload import digest
from ep_plugin.tuning import Key

T = TypeVar("T")


class ExpertTiles:
    def __init__(self, request: TuneRequest, local: LocalRanks, wire: str) -> None:
        self._request, self._local, self._wire = request, local, wire

    def why_not(self) -> str | None:
        """Such as a format that this GPU lacks. That need not keep the transport from its turn."""

        def make_weights() -> str | None:
            try:
                return self._bench.no_tiles
            except InputError as error:
                return f"no tiles are tuned: {error}"

        world, model = self._local.world, self._local.setup.workload.model
        if (kernels := world.kernels(model, world.options)).owner == "engine":
            return (
                f"no tiles are tuned, as {kernels.no_tiles}. For a server with "
                '"experts": "plugin", give --experts plugin'
            )
        if world.device.type != "cuda":
            return "experts have no tiles on a CPU"
        if model.dtype != "bfloat16":
            return f"tiles are tuned only for bfloat16, and this model has {model.dtype}"
        return self._on_rank_0(make_weights)

    def format(self) -> str:
        return self._on_rank_0(lambda: self._bench.format)

    def limits(self) -> set[int]:
        return set()

    def study(self, key: Key, min_tokens: int, tokens: int) -> TuningStudy | str:
        """Or why there is none."""

        def reference(count: int) -> KernelConfig | str:
            return self._bench.why_not(count) or KernelConfig(tiles=self._bench.reference(count))

        found, min_tokens = self._on_rank_0(
            lambda: (reference(tokens), first_with_same(reference, min_tokens, tokens))
        )
        if isinstance(found, str):
            return found
        return TuningStudy(TuningPoint("experts", key, min_tokens, tokens, found, "table"))

    def search_steps(self, point: TuningPoint) -> int:
        return SEARCH_STEPS

    def search(self, study: TuningStudy, tick: Callable[[str], None]) -> None:
        found = self._on_rank_0(lambda: self._bench.search(study.point.tokens, tick))
        study.searched = [SearchResult(KernelConfig(tiles=tiles), us) for tiles, us in found]
        study.candidate = study.searched[0].choice if found else study.point.reference

    def trial(self, study: TuningStudy, tick: Callable[[], None]) -> TrialRuns:
        tokens, setup = study.point.tokens, self._local.setup
        study.routing_digest = digest(setup.workload.ids(r, tokens) for r in range(setup.ranks))

        def open_side(side: Side) -> AbstractContextManager[Callable[[], Samples]]:
            assert study.candidate is not None
            tiles = study.candidate.tiles if side == "candidate" else None
            run = self._bench.timed_run(tokens, tiles)
            return nullcontext(lambda: [run()])

        return self._on_rank_0(lambda: run_trial(open_side, study.stage, tick))

    @cached_property
    def _bench(self) -> TileBench:
        setup, device = self._local.setup, self._local.world.device
        format = self._request.expert_format or default_format(setup.workload.model)
        return TileBench(setup, format, device, self._wire)

    def _on_rank_0(self, action: Callable[[], T]) -> T:
        self._local.world.started = False  # Triton compiles
        return self._local.world.from_rank_0(action)

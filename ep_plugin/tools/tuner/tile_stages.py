"""The search and the trials of the experts' tiles, on one GPU.

A candidate can fault the GPU, abort the compiler or never return. So the search is steered from a
process that touches no GPU, and each measurement is made in a child that can be replaced.
"""

from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import partial

from ep_plugin.errors import Inconclusive, RunError
from ep_plugin.tools.ranks.launcher import at_startup
from ep_plugin.tools.ranks.supervisor import Resident, ShowProgress, SilenceLimit, StatusUpdate
from ep_plugin.tools.tuner.choice import choose_experts
from ep_plugin.tools.tuner.descent import MAX_CANDIDATES, descend
from ep_plugin.tools.tuner.evidence import Evidence, KernelConfig, SearchResult, TuningStudy
from ep_plugin.tools.tuner.gates import TRIALS
from ep_plugin.tools.tuner.progress import Tick, due
from ep_plugin.tools.tuner.request import TuneRequest
from ep_plugin.tools.tuner.tiles import SearchStart, TileBench
from ep_plugin.tuning.settings import Tiles


def tune_tiles(
    request: TuneRequest, evidence: Evidence, save: Callable[[Evidence], None], show: ShowProgress
) -> None:
    """Finishes `evidence`. Each stage has a fresh process."""
    studies = evidence.of("experts")
    steps = [0 if request.search == "given" else MAX_CANDIDATES] * len(studies)
    while (stage := evidence.stage("experts")) <= TRIALS:
        with closing(_Stage(request, evidence, show)) as measuring:
            for study, tick in due(studies, steps, stage, lambda *at: show(StatusUpdate(*at))):
                (measuring.trial if stage else measuring.search)(study, tick)
                save(evidence)
    if evidence.awaits_choice:
        choose_experts(request, evidence, show)
        save(evidence)


class _Stage:
    def __init__(self, request: TuneRequest, evidence: Evidence, show: ShowProgress) -> None:
        options, self._studies = request.setup.options, evidence.of("experts")
        make = partial(TileBench, request.setup, request.format, self._studies[0].point.key.wire)
        self._bench, self._show = Resident("the GPU's process", make, show), show
        self._slow, self._quick = at_startup(options), SilenceLimit(options.timeout_s, "--timeout")
        self._may_give_up = evidence.awaits_choice and options.experts == "auto"

    def close(self) -> None:
        self._bench.close()

    def search(self, study: TuningStudy, tick: Tick) -> None:
        tokens, reference = study.point.tokens, study.point.reference.tiles
        assert reference is not None

        def prepare() -> SearchStart:
            """After a fault the next process needs it too, and no candidate is to blame for it."""
            return self._bench.call(self._slow, TileBench.search_start, tokens)

        try:
            start = prepare()
        except RunError as error:
            if not self._may_give_up or isinstance(error, Inconclusive):
                raise
            study.failure = str(error)
            return

        def measure(candidates: Sequence[Tiles]) -> dict[Tiles, float]:
            times = {}
            prepare()
            with suppress(RunError):  # they are then compiled one by one, which shows the culprit
                self._bench.call(self._slow, TileBench.compile, tokens, candidates)
            for tiles in candidates:
                prepare()
                try:
                    self._bench.call(self._slow, TileBench.compile, tokens, [tiles])
                    found = self._bench.call(self._quick, TileBench.relative_time, tiles)
                except RunError as error:
                    self._drop(study, tiles, error)
                else:
                    if isinstance(found, str):
                        study.dropped[str(tiles)] = found
                    else:
                        times[tiles] = start.reference_us * found
                tick(str(tiles))
            return times

        # The points of one row of the table often have the same winner.
        alike = [s for s in self._studies if s.point.reference == study.point.reference]
        winners = [s.candidate.tiles for s in alike if s.candidate and s.candidate.tiles]
        others = [*winners, *start.others]
        ranked = descend(reference, start.reference_us, others, start.space, measure)
        study.searched = [SearchResult(KernelConfig(tiles=tiles), us) for tiles, us in ranked]
        _propose(study)

    def trial(self, study: TuningStudy, tick: Tick) -> None:
        """A candidate that fails only now gives way to the next best."""
        assert study.candidate is not None and study.candidate.tiles is not None
        tokens, tiles = study.point.tokens, study.candidate.tiles
        tick("")
        try:
            found = self._bench.call(self._slow, TileBench.trial, tokens, tiles, study.stage)
        except RunError as error:
            if not study.searched:
                raise
            self._drop(study, tiles, error)
            del study.searched[0]
            _propose(study)
        else:
            runs, study.routing_digest = found
            study.trials.append(runs)

    def _drop(self, study: TuningStudy, tiles: Tiles, error: RunError) -> None:
        study.dropped[str(tiles)] = str(error)
        self._show(StatusUpdate(f"warning: the tiles {tiles} are dropped: {error}"))


def _propose(study: TuningStudy) -> None:
    study.candidate = study.searched[0].choice if study.searched else study.point.reference
    study.trials = []

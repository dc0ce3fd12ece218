"""The transport's launch settings as something to tune."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial

from msgspec.structs import replace

from ep_plugin.errors import InputError, RunError
from ep_plugin.ops.device import describe
from ep_plugin.runtime.connect import Connection
from ep_plugin.tools.bench.rounds import Rounds
from ep_plugin.tools.bench.stats import Samples, Stats
from ep_plugin.tools.bench.traffic import BenchTraffic
from ep_plugin.tools.ranks.local_ranks import LocalRanks
from ep_plugin.tools.tuner import search
from ep_plugin.tools.tuner.evidence import (
    KernelConfig,
    OverrideRange,
    SearchResult,
    Side,
    TrialRuns,
    TuningPoint,
    TuningStudy,
    first_with_same,
)
from ep_plugin.tools.tuner.grid import Grid
from ep_plugin.tools.tuner.protocol import run_trial
from ep_plugin.tools.tuner.request import TuneRequest
from ep_plugin.tools.tuner.search import LaunchSpace
from ep_plugin.transports.base import Transport
from ep_plugin.transports.registry import find_transport
from ep_plugin.tuning import Key, LaunchPlan, Settings, plan_for


class Launches:
    """`reference` is the transport that a load with the command's options built. Its plans say
    what really runs, also where MORI's table, default or variables chose."""

    def __init__(self, request: TuneRequest, local: LocalRanks, reference: Transport) -> None:
        self._request, self._local = request, local
        self._name, self._shape, self._plans = reference.name, reference.shape, reference.plans
        self._spec = find_transport(reference.name)
        self._variables = self._spec.launches.variables if self._spec.launches else ()
        options = local.world.options
        self._with_profile = replace(options, profile=request.profile, geometry=None)

    def why_not(self) -> str | None:
        """Why there is nothing to search for. What was asked for by name must be possible."""
        request, grid = self._request, self._request.grid
        if not self._spec.has_rdma and (request.search == "qp" or (grid and grid.needs_rdma)):
            raise InputError(
                f"the {self._name} transport has no QP count and no RDMA blocks, which are MORI's. "
                "Leave those out, or run on several hosts."
            )
        if self._plans or (request.search == "given" and grid == Grid()):
            return None
        return f"the {self._name} transport has no launch settings"

    def limits(self) -> set[int]:
        """The token counts after which the reference changes."""
        buckets = [bucket for plan in self._plans for bucket in plan.resolved.settings.buckets]
        return {bucket.max_tokens for bucket in buckets if bucket.max_tokens}

    def overridden(self) -> Iterator[OverrideRange]:
        """The lookup will not find a reference that overrides made, so a profile must keep it."""
        first = 1
        for plan in self._plans:
            if plan.resolved.source == "override":
                for low, high, _ in plan.resolved.settings.spans(first, plan.capacity):
                    yield OverrideRange(plan.family, low, high, _choice(self._plans, high))
            first = plan.capacity + 1

    def study(self, key: Key, min_tokens: int, tokens: int) -> TuningStudy:
        plan = plan_for(self._plans, tokens) if self._plans else None
        source = plan.resolved.source_for(tokens) if plan else "default"
        reference = partial(_choice, self._plans)
        min_tokens = first_with_same(reference, min_tokens, tokens)
        point = TuningPoint("transport", key, min_tokens, tokens, reference(tokens), source)
        study = TuningStudy(point)
        if self._request.profile:
            study.candidate = self._from_profile(point)
        elif self._request.search == "given":
            (study.candidate,) = self._listed(point) if self._plans else [KernelConfig()]
        return study

    def search_steps(self, point: TuningPoint) -> int:
        if self._request.search == "geometry":
            return 1 + search.geometry_steps(self._space(point))
        return 1 + len(self._listed(point))

    def search(self, study: TuningStudy, tick: Callable[[str], None]) -> None:
        point = study.point
        traffic, searched = BenchTraffic(self._local, point.tokens), []

        def measure(choice: KernelConfig | None) -> SearchResult:
            with self._open(traffic, point, choice) as run:
                stats = Stats.of(run())
            tried = SearchResult(choice or point.reference, stats.p50_us, stats.rank_max_p95_us)
            searched.extend([tried] if choice else [])
            tick(f"{tried.choice}: {tried.median_us:.1f} us")
            return tried

        reference = measure(None)
        if self._request.search == "geometry":
            finalists = search.search_geometry(self._space(point), point.reference, measure)
        else:
            finalists = [measure(choice) for choice in self._listed(point)]
        study.searched = searched
        study.candidate = search.pick(finalists, reference)

    def trial(self, study: TuningStudy, tick: Callable[[], None]) -> TrialRuns:
        traffic = BenchTraffic(self._local, study.point.tokens)
        study.routing_digest = traffic.digest
        sides: dict[Side, KernelConfig | None] = {"reference": None, "candidate": study.candidate}
        return run_trial(
            lambda side: self._open(traffic, study.point, sides[side]), study.stage, tick
        )

    @contextmanager
    def _open(
        self, traffic: BenchTraffic, point: TuningPoint, candidate: KernelConfig | None
    ) -> Iterator[Callable[[], Samples]]:
        """The point's family alone, as a load builds it or with the candidate's settings. A profile
        is compared as a whole load, with all its ops alive."""

        def replan(plans: tuple[LaunchPlan, ...]) -> tuple[LaunchPlan, ...]:
            if self._request.profile:
                return plans
            plan = plan_for(plans, point.tokens)
            if candidate is None:
                return (plan,)
            resolved = replace(plan.resolved, settings=Settings((candidate.bucket(),)))
            return (replace(plan, resolved=resolved),)

        options = self._with_profile if candidate and self._request.profile else None
        hidden = self._variables if candidate else ()  # they would win over the candidate
        with ExitStack() as stack:
            with _unset(*hidden):
                built = stack.enter_context(self._local.build(options, replan))
            self._confirm(built, point, candidate or point.reference)
            rounds = Rounds(traffic, built)
            yield lambda: rounds.run()["pair"]

    def _confirm(self, built: list[Connection], point: TuningPoint, wanted: KernelConfig) -> None:
        transport = built[0].transport
        got = _choice(transport.plans, point.tokens)
        if (transport.name, got) != (self._name, wanted):
            raise RunError(
                f"{self._name} with {wanted} was to be timed at {point.tokens} tokens, but "
                f"{transport.name} with {got} was built. Run again once nothing else is "
                "changing the GPUs or the installation."
            )

    def _space(self, point: TuningPoint) -> LaunchSpace:
        assert self._spec.launches is not None
        units = describe(self._local.world.device).compute_units
        resident = partial(self._spec.launches.resident_blocks, self._shape, point.key, units)
        return LaunchSpace(self._spec.has_rdma, units, resident)

    def _listed(self, point: TuningPoint) -> list[KernelConfig]:
        """The candidates of every search but that for geometry."""
        grid, reference = self._request.grid, point.reference
        if grid is None:
            return search.other_qp_counts(reference)
        space, option = self._space(point), "--grid"
        choices = grid.around(reference)
        if self._request.search == "given":
            option = "--candidate"
        elif not (choices := [choice for choice in choices if choice != reference]):
            raise InputError(
                f"--grid holds only the reference at {point.tokens} tokens, {reference}. Add to it."
            )
        for choice in choices:
            if problem := space.why_not(choice, reference):
                raise InputError(
                    f"{option} gives {choice} at {point.tokens} tokens, where the reference is "
                    f"{reference}. That cannot be tried ({problem}): change that field."
                )
        return choices

    @cached_property
    def _profiles_plans(self) -> tuple[LaunchPlan, ...]:
        with _unset(*self._variables), self._local.build(self._with_profile) as built:
            return built[0].transport.plans

    def _from_profile(self, point: TuningPoint) -> KernelConfig:
        resolved = plan_for(self._profiles_plans, point.tokens).resolved
        if resolved.source_for(point.tokens) != "profile":
            raise InputError(
                f"--profile has no candidate for {point.tokens} tokens: {resolved.reason}. "
                "See `ep-plugin profiles show` for what it has."
            )
        return _choice(self._profiles_plans, point.tokens)


def _choice(plans: tuple[LaunchPlan, ...], tokens: int) -> KernelConfig:
    if not plans:
        return KernelConfig()
    bucket = plan_for(plans, tokens).resolved.settings.bucket(tokens)
    return KernelConfig(bucket.dispatch, bucket.combine, bucket.num_qp)


@contextmanager
def _unset(*names: str) -> Iterator[None]:
    saved = {name: os.environ.pop(name) for name in names if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(saved)

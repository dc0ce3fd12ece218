"""Times the tuned experts against those that vLLM would run, and judges them as a load does."""

from contextlib import ExitStack
from functools import partial

import torch

from ep_plugin.errors import Inconclusive, InputError, RunError
from ep_plugin.runtime.trial import verdict
from ep_plugin.runtime.tuned_tiles import in_rows
from ep_plugin.tools.bench.experts.points import time_experts
from ep_plugin.tools.bench.experts.report import ExpertsRequest, ExpertsRow
from ep_plugin.tools.ranks.launcher import at_startup
from ep_plugin.tools.ranks.setup import BenchSetup
from ep_plugin.tools.ranks.supervisor import ParentPipe, ShowProgress, StatusUpdate, supervise
from ep_plugin.tools.tuner.evidence import Evidence
from ep_plugin.tools.tuner.outcome import judged
from ep_plugin.tools.tuner.request import TuneRequest
from ep_plugin.tuning.profile import Choice, Timing
from ep_plugin.tuning.settings import TileSpan

# By default vLLM captures no larger step, so above it the host's time for each launch counts.
GRAPH_TOKENS = 512


def choose_experts(request: TuneRequest, evidence: Evidence, show: ShowProgress) -> None:
    """Gives `evidence` its choice, or a note that says why it has none."""
    found = _choose(request, evidence, show)
    if isinstance(found, str):
        evidence.notes.append(f"vLLM's experts are not timed, so none are chosen: {found}")
    else:
        evidence.choice = found
    evidence.awaits_choice = False


def _choose(request: TuneRequest, evidence: Evidence, show: ShowProgress) -> Choice | str:
    setup, studies = request.setup, evidence.of("experts")
    if failure := next((study.failure for study in studies if study.failure), None):
        return Choice(experts="engine", reason=f"the plugin's fail: {failure}")
    spans = [
        in_rows(TileSpan(point.min_tokens, point.tokens, point.candidate.tiles), setup.ranks)
        for point in map(judged, studies)
        if point.accepted and point.candidate and point.candidate.tiles
    ]
    asked = ExpertsRequest(
        formats=(request.format,),
        tokens=verdict.row_counts(setup.ranks, setup.ranks * setup.capacity),
        ranks=setup.shares,
        graph=setup.method.mode == "graph",
        warmup=setup.method.warmup,
        rounds=setup.method.rounds,
        routes=False,
        tuned=tuple(spans),
        eager_above=setup.ranks * GRAPH_TOKENS,
    )

    def measure(with_engine: bool) -> list[ExpertsRow]:
        job = partial(_time, setup, asked, with_engine)
        return supervise({"the GPU's process": job}, at_startup(setup.options), show)[0]

    try:
        return _judge(measure(True))
    except InputError as error:
        return str(error)
    except RunError as error:
        problem = str(error)
    try:  # to see whose fault that was
        measure(False)
    except RunError as error:
        if setup.options.experts == "plugin" or isinstance(error, Inconclusive):
            raise
        return Choice(experts="engine", reason=f"the plugin's fail: {error}")
    return problem


def _judge(rows: list[ExpertsRow]) -> Choice | str:
    for row in rows:
        if not row.baselines:
            reasons = (f"{name}: {why}" for name, why in row.absent_baselines.items())
            return next(reasons, "it has no kernels for these weights here")
    (name,) = rows[0].baselines
    points = [verdict.Point(r.tokens, r.experts.p50_us, r.baselines[name].p50_us) for r in rows]
    return Choice(
        experts="plugin" if verdict.is_faster(points) else "engine",
        reason=verdict.summary(points, f"vLLM's {name.removesuffix(' (default)')}"),
        timings=tuple(
            Timing(rows=count, plugin_us=round(ours, 3), engine_us=round(theirs, 3))
            for count, ours, theirs in points
        ),
    )


def _time(
    setup: BenchSetup, asked: ExpertsRequest, with_engine: bool, parent: ParentPipe
) -> list[ExpertsRow]:
    device, workload, find_baselines = setup.first_device, setup.workload, None
    what = "timing against vLLM's experts" if with_engine else "checking the plugin's experts alone"
    parent.send(StatusUpdate(what))
    with ExitStack() as stack, torch.no_grad():
        if with_engine:
            from ep_plugin.engines.vllm.baselines import open_baselines

            sizes = (workload.model.topk, max(asked.tokens))
            find_baselines = stack.enter_context(open_baselines(device, *sizes, only_default=True))
        alive = partial(parent.send, at_startup(setup.options))
        return time_experts(asked, workload, device, find_baselines, lambda _: alive(), alive).rows

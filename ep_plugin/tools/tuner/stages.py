"""A tuning run: the search in one set of fresh processes, and then each trial in another."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import count, pairwise
from pathlib import Path

import msgspec

from ep_plugin.errors import InputError
from ep_plugin.options import LL_MAX_TOKENS
from ep_plugin.runtime.connect import Connection
from ep_plugin.tools.provenance import provenance_of
from ep_plugin.tools.ranks.local_ranks import LocalRanks
from ep_plugin.tools.ranks.supervisor import ShowProgress, StatusUpdate
from ep_plugin.tools.ranks.torchrun import is_first
from ep_plugin.tools.ranks.world import CommWorld
from ep_plugin.tools.tuner import protocol
from ep_plugin.tools.tuner.evidence import Evidence, Part, TuningStudy
from ep_plugin.tools.tuner.expert_tiles import ExpertTiles
from ep_plugin.tools.tuner.folder import Folder
from ep_plugin.tools.tuner.gates import TRIALS
from ep_plugin.tools.tuner.launches import Launches
from ep_plugin.tools.tuner.outcome import TuneReport, publish
from ep_plugin.tools.tuner.plot import why_no_plot
from ep_plugin.tools.tuner.request import TuneRequest

Subjects = dict[Part, Launches | ExpertTiles]


def run(
    request: TuneRequest, out: Path | None, profile_name: str | None, show: ShowProgress
) -> TuneReport | None:
    """With a name, the folder gets a profile too. Every process of torchrun gets the same evidence
    back, and so starts the same stages, but only rank 0 has the folder and a report."""
    start, folder, evidence = time.monotonic(), Folder(out) if out else None, None
    with folder.claimed() if folder and is_first() else nullcontext():
        if profile_name and is_first() and (problem := why_no_plot()):
            show(StatusUpdate(f"note: {problem} The same command then draws the plot."))
        while evidence is None or not evidence.finished:
            evidence = request.setup.launch(partial(advance, request, folder, evidence), show)
        model = request.setup.workload.model
        return publish(evidence, model, folder, profile_name, start) if is_first() else None


def advance(
    request: TuneRequest, folder: Folder | None, so_far: Evidence | None, world: CommWorld
) -> Evidence:
    """Takes every study through the earliest stage that one of them lacks."""
    world.ranks.agree(request.facts() | {"--out": folder is not None})
    local = LocalRanks(request.setup, world)
    with local.build() as built:
        connection, transport = built[0], built[0].transport
    launches = Launches(request, local, transport)
    experts = ExpertTiles(request, local, transport.shape.wire)
    subjects: Subjects = {"transport": launches, "experts": experts}
    evidence = so_far or _plan(request, local, connection, launches, experts)
    if so_far is None and folder is not None:
        evidence = world.from_rank_0(partial(folder.resume, evidence, world.show))
    if evidence.finished:
        return evidence

    searches, stage = request.search != "given", evidence.stage
    steps = [
        subjects[s.point.part].search_steps(s.point) if searches else 0 for s in evidence.studies
    ]
    work = zip(evidence.studies, steps, strict=True)
    total = sum(_weight(study) * (own + TRIALS * protocol.STEPS) for study, own in work)
    # The slowest first, so that the time left is not underrated.
    for study in sorted(evidence.studies, key=lambda study: -study.point.tokens):
        if study.stage != stage:
            continue
        subject = subjects[study.point.part]
        done = sum(map(_work_done, evidence.studies, steps))
        ticker = partial(_ticker, world, done, total, _weight(study))
        if stage == 0:
            most = subject.search_steps(study.point)
            subject.search(study, ticker(most, f"search, {study.point}"))
        else:
            tick = ticker(protocol.STEPS, f"trial {stage} of {TRIALS}, {study.point}")
            study.trials.append(subject.trial(study, partial(tick, "")))
        if folder is not None:
            world.from_rank_0(partial(folder.save, evidence))
    return evidence


def token_counts(low: int, high: int, limits: set[int]) -> list[int]:
    """Powers of four, the counts after which the reference changes, and the capacity itself."""
    return sorted(n for n in {*(4**n for n in range(1, 11)), *limits, high} if low <= n <= high)


def _plan(
    request: TuneRequest,
    local: LocalRanks,
    connection: Connection,
    launches: Launches,
    experts: ExpertTiles,
) -> Evidence:
    """Evidence with nothing measured yet, and with each reference read from what a load builds."""
    world, transport = local.world, connection.transport
    subjects: Subjects = {"transport": launches, "experts": experts}
    problems = {part: subjects[part].why_not() for part in request.parts}
    notes = [problem.rstrip(".") for problem in problems.values() if problem]
    parts = [part for part in request.parts if not problems[part]]
    studies = []
    for key, low, _ in connection.tiers:
        given = sorted(n for n in request.tokens or () if low <= n <= key.capacity)
        if request.tokens and not given and request.search != "given":
            notes.append(
                f"--tokens has no count from {low} to {key.capacity}, so the profile will miss "
                f"for family {key.family}"
            )
        for part in parts:
            spread = token_counts(low, key.capacity, subjects[part].limits())
            for above, tokens in pairwise([low - 1, *(given if request.tokens else spread)]):
                study = subjects[part].study(key, above + 1, tokens)
                if isinstance(study, TuningStudy):
                    studies.append(study)
                else:
                    notes.append(f"no tiles are tuned at {tokens} tokens: {study}")
    if not studies:
        raise InputError(
            f"there is nothing to measure: {'; '.join(notes)}. Launch settings are those of peer "
            "and mori, on GPUs. `ep-plugin bench` times any transport."
        )
    if request.profile:
        notes.append("the profile's launch settings are compared, and not its tiles")
    for line in (f"reference: {connection}", *(f"note: {note}" for note in notes)):
        world.show(line)

    options = msgspec.structs.asdict(world.options)
    options["ll_max_tokens"] = world.options.ll_max_tokens or LL_MAX_TOKENS
    named = ("transport", "wire", "family", "ll_max_tokens", "geometry")
    asked = request.facts() | {f"--{name.replace('_', '-')}": options[name] for name in named}
    return Evidence(
        asked=msgspec.json.decode(msgspec.json.encode(asked)),  # as it will be read back
        provenance=world.from_rank_0(partial(provenance_of, local, transport.name)),
        expert_format=experts.format() if "experts" in parts else None,
        overridden=list(launches.overridden()),
        notes=notes,
        studies=studies,
    )


def _weight(study: TuningStudy) -> int:
    """A step's rough cost: building it, and then rounds that grow with the tokens."""
    return 1 + study.point.tokens // 2048


def _work_done(study: TuningStudy, search_steps: int) -> int:
    return _weight(study) * (search_steps * (study.stage > 0) + len(study.trials) * protocol.STEPS)


def _ticker(
    world: CommWorld, done: int, total: int, weight: int, most: int, text: str
) -> Callable[[str], None]:
    ticks = count()

    def tick(detail: str) -> None:
        world.keep_alive()
        work = done + weight * min(next(ticks), most - 1)
        world.show(f"{text}, {detail}" if detail else text, work, total)

    return tick

"""A tuning run: the search in one set of fresh processes, and then each trial in another. The
transport is first, and then the tiles."""

import time
from contextlib import nullcontext
from functools import partial
from itertools import pairwise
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
from ep_plugin.tools.tuner.evidence import Evidence, Part, TuningStudy
from ep_plugin.tools.tuner.expert_tiles import ExpertTiles
from ep_plugin.tools.tuner.folder import Folder
from ep_plugin.tools.tuner.gates import TRIALS
from ep_plugin.tools.tuner.launches import Launches
from ep_plugin.tools.tuner.outcome import TuneReport, publish
from ep_plugin.tools.tuner.plot import why_no_plot
from ep_plugin.tools.tuner.progress import due
from ep_plugin.tools.tuner.request import TuneRequest
from ep_plugin.tools.tuner.tile_stages import tune_tiles


def run(
    request: TuneRequest, out: Path | None, profile_name: str | None, show: ShowProgress
) -> TuneReport | None:
    """With a name, the folder gets a profile too. Every process of torchrun gets the same evidence
    back, and so starts the same stages, but only rank 0 has the folder and a report."""
    start, folder, evidence = time.monotonic(), Folder(out) if out else None, None
    with folder.claimed() if folder and is_first() else nullcontext():
        if profile_name and is_first() and (problem := why_no_plot()):
            show(StatusUpdate(f"note: {problem} The same command then draws the plot."))
        while evidence is None or evidence.stage("transport") <= TRIALS:
            evidence = request.setup.launch(partial(advance, request, folder, evidence), show)
        if not is_first():
            return None
        tune_tiles(request, evidence, folder.save if folder else lambda _: None, show)
        return publish(evidence, request.setup, folder, profile_name, start)


def advance(
    request: TuneRequest, folder: Folder | None, so_far: Evidence | None, world: CommWorld
) -> Evidence:
    """Takes every study of the transport through the earliest stage that one of them lacks."""
    world.ranks.agree(request.facts() | {"--out": folder is not None})
    local = LocalRanks(request.setup, world)
    with local.build() as built:
        connection, transport = built[0], built[0].transport
    launches = Launches(request, local, transport)
    evidence = so_far or _plan(request, local, connection, launches)
    if so_far is None and folder is not None:
        evidence = world.from_rank_0(partial(folder.resume, evidence, world.show))
    if (stage := evidence.stage("transport")) > TRIALS:
        return evidence

    def show(text: str, done: int, total: int) -> None:
        world.keep_alive()
        world.show(text, done, total)

    studies, searches = evidence.of("transport"), request.search != "given"
    steps = [launches.search_steps(study.point) if searches else 0 for study in studies]
    for study, tick in due(studies, steps, stage, show):
        if stage == 0:
            launches.search(study, tick)
        else:
            study.trials.append(launches.trial(study, partial(tick, "")))
        if folder is not None:
            world.from_rank_0(partial(folder.save, evidence))
    return evidence


def token_counts(low: int, high: int, limits: set[int]) -> list[int]:
    """Powers of four, the counts after which the reference changes, and the capacity itself."""
    return sorted(n for n in {*(4**n for n in range(1, 11)), *limits, high} if low <= n <= high)


def _plan(
    request: TuneRequest, local: LocalRanks, connection: Connection, launches: Launches
) -> Evidence:
    """Evidence with nothing measured yet, and with each reference read from what a load builds."""
    world, transport = local.world, connection.transport
    experts = ExpertTiles(request, local, transport.shape.wire)
    subjects: dict[Part, Launches | ExpertTiles] = {"transport": launches, "experts": experts}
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
        hint = "`ep-plugin bench experts` times any experts."
        if "transport" in request.parts:
            hint = (
                "Launch settings are those of peer and mori, on GPUs. `ep-plugin bench` times any "
                "transport."
            )
        raise InputError(f"there is nothing to measure: {'; '.join(notes)}. {hint}")
    if request.profile and "experts" not in parts:
        notes.append("the profile's launch settings are compared, and not its tiles")
    chooses = request.search != "given" and any(s.point.part == "experts" for s in studies)
    if chooses and (problem := experts.why_no_choice()):
        chooses = False
        notes.append(problem)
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
        awaits_choice=chooses,
    )

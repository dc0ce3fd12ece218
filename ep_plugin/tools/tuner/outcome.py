"""What finished evidence comes to: a verdict for each point, a profile, and the report."""

import time
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from ep_plugin.tools.ranks.setup import BenchSetup
from ep_plugin.tools.tuner.evidence import Evidence, KernelConfig, OverrideRange, Part, TuningStudy
from ep_plugin.tools.tuner.folder import PROFILE, SAMPLES, Folder
from ep_plugin.tools.tuner.gates import TrialTimes, judge
from ep_plugin.tools.workloads.models import Model
from ep_plugin.tuning.profile import (
    FORMAT_VERSION,
    REACH,
    Choice,
    Entry,
    ExpertEntry,
    LaunchRange,
    Profile,
    Provenance,
    TileRange,
)


class PointResult(msgspec.Struct, frozen=True, kw_only=True):
    part: Part
    family: str
    min_tokens: int
    tokens: int
    routing_digest: str | None
    reference: KernelConfig
    reference_source: str
    candidate: KernelConfig | None
    accepted: bool
    failed_gates: tuple[str, ...]
    gain_percent: float
    reference_us: float
    candidate_us: float
    trials: list[TrialTimes]


class TuneReport(msgspec.Struct, frozen=True, kw_only=True):
    ok: bool = True
    proposed: int
    accepted: int
    points: list[PointResult]
    choice: Choice | None
    profile: str | None
    files: list[str]
    notes: list[str]
    provenance: Provenance
    seconds: float


def publish(
    evidence: Evidence, setup: BenchSetup, folder: Folder | None, name: str | None, start: float
) -> TuneReport:
    """Writes the folder's results. `start` is the monotonic time at which the run began."""
    model, tp = setup.workload.model, setup.sharding.tp if setup.sharding else 1
    profile = profile_of(evidence, name, model, tp) if name else None
    files, kept = folder.publish(evidence, label_of(model), profile) if folder else ([], [])
    points = [judged(study) for study in evidence.studies if not study.failure]
    accepted = sum(point.accepted for point in points)
    differs = "is not what this run would write, and is kept. Move it away to get a new one"
    notes = [*evidence.notes, *(f"{file} {differs}" for file in kept)]
    if dropped := sum(len(study.dropped) for study in evidence.studies):
        notes.append(f"{dropped} candidate(s) could not be used, and {SAMPLES} says why")
    if profile and setup.sharding and (more := model.num_experts % setup.shares):
        notes.append(f"the first {more} rank(s) hold one expert more, and only they will match")
    if profile and any(entry.key.ranks_per_gpu > 1 for entry in profile.entries):
        notes.append("the ranks shared a GPU, so this profile matches only ranks that do the same")
    if profile and evidence.overridden:
        notes.append("serve without the geometry option and MORI's variables: they beat a profile")
    if profile and accepted and profile.entries[0].key.transport == "mori":
        notes.append("each range gets an op: `ep-plugin compare --profile` times them all alive")
    return TuneReport(
        proposed=len(points),
        accepted=accepted,
        points=points,
        choice=evidence.choice,
        profile=str(folder.path / PROFILE) if folder and profile else None,
        files=list(map(str, files)),
        notes=notes,
        provenance=evidence.provenance,
        seconds=round(time.monotonic() - start, 1),
    )


def judged(study: TuningStudy) -> PointResult:
    """A verdict does not reach steps that are far smaller than those that were timed."""
    point, times = study.point, study.times()
    least = point.tokens // REACH + 1 if point.tokens > REACH else 1
    return PointResult(
        part=point.part,
        family=point.key.family,
        min_tokens=max(point.min_tokens, least),
        tokens=point.tokens,
        routing_digest=study.routing_digest,
        reference=point.reference,
        reference_source=point.reference_source,
        candidate=study.candidate,
        trials=times,
        **msgspec.structs.asdict(judge(times)),
    )


def profile_of(evidence: Evidence, name: str, model: Model, tp: int = 1) -> Profile:
    entries = []
    for key in dict.fromkeys(study.point.key for study in evidence.studies):
        studies = [study for study in evidence.studies if study.point.key == key]
        points = [judged(study) for study in studies if not study.failure]
        launches = [_launch_range(point) for point in points if point.part == "transport"]
        for stretch in evidence.overridden:
            if stretch.family == key.family:
                launches = _keep(stretch, launches)
        experts = []
        if any(study.point.part == "experts" for study in studies):
            assert evidence.expert_format is not None
            tiles = ExpertEntry(
                num_experts=model.num_experts,
                intermediate=model.intermediate,
                format=evidence.expert_format,
                ranges=tuple(_tile_range(point) for point in points if point.part == "experts"),
                choice=evidence.choice,
            )
            experts.append(tiles)
        found = Entry(model=label_of(model), key=key, tp=tp)
        entries.append(replace(found, launches=tuple(launches), experts=tuple(experts)))
    return Profile(
        format_version=FORMAT_VERSION,
        name=name,
        provenance=evidence.provenance,
        entries=tuple(entries),
    )


def label_of(model: Model) -> str:
    """A preset, or the last part of a folder's path."""
    return Path(model.name).resolve().name if "/" in model.name or model.name == "." else model.name


def _verdict(point: PointResult) -> dict[str, Any]:
    return {
        "min_tokens": point.min_tokens,
        "max_tokens": point.tokens,
        "accepted": point.accepted,
        "measured_tokens": point.tokens,
        "reference_us": round(point.reference_us, 3),
        "candidate_us": round(point.candidate_us, 3),
    }


def _tile_range(point: PointResult) -> TileRange:
    tiles = point.candidate.tiles if point.accepted and point.candidate else None
    return TileRange(**_verdict(point), tiles=tiles)


def _launch_range(point: PointResult) -> LaunchRange:
    bare = LaunchRange(**_verdict(point))
    return _with(bare, point.candidate) if point.accepted and point.candidate else bare


def _with(bare: LaunchRange, choice: KernelConfig) -> LaunchRange:
    return replace(bare, num_qp=choice.num_qp, dispatch=choice.dispatch, combine=choice.combine)


def _keep(reference: OverrideRange, ranges: list[LaunchRange]) -> list[LaunchRange]:
    """Writes an overridden reference into its rejected ranges, and into the gaps between them."""
    low, high = reference.min_tokens, reference.max_tokens
    inside = [each for each in ranges if low <= each.max_tokens <= high]
    starts = [low, *(each.max_tokens + 1 for each in inside)]
    ends = [*(each.min_tokens - 1 for each in inside), high]
    gaps = [
        LaunchRange(min_tokens=start, max_tokens=end, accepted=False)
        for start, end in zip(starts, ends, strict=True)
        if start <= end
    ]
    kept = [each if each.accepted else _with(each, reference.choice) for each in inside + gaps]
    others = [each for each in ranges if each not in inside]
    return sorted(others + kept, key=lambda each: each.min_tokens)

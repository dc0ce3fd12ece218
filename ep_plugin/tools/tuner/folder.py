"""The folder of a tuning run. Each file in it is whole or absent, and no edit is overwritten."""

import codecs
import fcntl
import os
import reprlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from ep_plugin.errors import InputError, LoadError
from ep_plugin.runtime.profiles.files import encode_profile, load_profile
from ep_plugin.text import printable
from ep_plugin.tools.files import write_atomically
from ep_plugin.tools.tuner.evidence import FORMAT_VERSION, Evidence, Part, TuningStudy, first_flaw
from ep_plugin.tools.tuner.gates import TrialTimes
from ep_plugin.tools.tuner.plot import plot_profile, why_no_plot
from ep_plugin.tools.tuner.trials import PointKey, encode_trials
from ep_plugin.tuning.gpus import is_nameless
from ep_plugin.tuning.profile import Profile, Provenance

SAMPLES, PROVENANCE, PROFILE, PLOT = "samples.json", "provenance.json", "profile.json", "plot.png"
TABLES: dict[Part, str] = {"transport": "trials.csv", "experts": "expert_trials.csv"}
MAX_BYTES = 1 << 30  # of samples.json: 16 ranks and 20 points, at the most --rounds

_ELSEWHERE = "Give another --out, or delete that folder to start again."


class _Version(msgspec.Struct):
    format_version: int


@dataclass(frozen=True)
class Folder:
    path: Path

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Makes it, and keeps other runs out."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self.path, os.O_RDONLY)
        except OSError as error:
            raise InputError(
                f"--out {self.path} cannot be a folder ({error.strerror}). Give another."
            ) from None
        try:
            with suppress(OSError):  # some network file systems have no locks
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    fix = "Wait for it, or give another --out."
                    raise InputError(f"another run is writing to {self.path}. {fix}") from None
            yield
        finally:
            os.close(descriptor)

    def resume(self, planned: Evidence, show: Callable[[str], None]) -> Evidence:
        """What an earlier run of the same command left here, or else `planned`."""
        saved = self._load() if (self.path / SAMPLES).exists() else None
        if saved is None or not saved.finished:  # so no result here is its own
            for name in (PROFILE, PROVENANCE, PLOT, *TABLES.values()):
                if (self.path / name).exists():
                    raise InputError(
                        f"{self.path / name} would be overwritten. Move it away, or give another "
                        "--out."
                    )
        if saved is None or not any(study.stage for study in saved.studies):
            self.save(planned)  # nothing has been measured
            return planned
        then, now = (_build(evidence.provenance) for evidence in (saved, planned))
        if then != now:
            saved, planned = _with_like_tiles(saved, planned)
        if difference := next(_differences(saved, planned), None):
            raise InputError(f"{self.path} holds a run with {printable(difference)}. {_ELSEWHERE}")
        if then != now and not saved.finished:
            saved.notes.append(f"this run was begun by ep-plugin {then}, and resumed by {now}")
            saved.asked, saved.provenance = planned.asked, planned.provenance
            for study, same in zip(saved.studies, planned.studies, strict=True):
                study.point = same.point
        state = "is complete, and nothing is measured again" if saved.finished else "is resumed"
        show(f"the run in {self.path} {state}")
        return saved

    def save(self, evidence: Evidence) -> None:
        write_atomically(self.path / SAMPLES, msgspec.json.encode(evidence))

    def publish(
        self, evidence: Evidence, model: str, profile: Profile | None
    ) -> tuple[list[Path], list[Path]]:
        """Writes the results that are missing, the profile after its evidence, and replaces none.
        Returns the run's files, and those that an edit or another version has made different."""
        provenance = {n: getattr(evidence, n) for n in ("format_version", "provenance", "asked")}
        files = {PROVENANCE: msgspec.json.format(msgspec.json.encode(provenance)) + b"\n"}
        for part, name in TABLES.items():
            if trials := _trials(evidence, part, model):
                files[name] = encode_trials(trials)
        changed = [self.path / name for name in files if _differs(self.path / name, files[name])]
        if profile is not None:
            files[PROFILE] = encode_profile(profile)
            if (path := self.path / PROFILE).exists() and not _holds(path, profile):
                changed.append(path)
        for name, data in files.items():
            if not (self.path / name).exists():
                write_atomically(self.path / name, data)
        plot = self.path / PLOT
        has_times = any(study.trials for study in evidence.studies)
        if profile is not None and has_times and not plot.exists() and not why_no_plot():
            plot_profile(profile, plot)
        return [self.path / name for name in (SAMPLES, *files, *[PLOT] * plot.exists())], changed

    def _load(self) -> Evidence:
        path = self.path / SAMPLES
        try:
            return _read_evidence(path)
        except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
            cause = printable(str(error)[:300])
            raise InputError(f"{path} cannot be resumed ({cause}). {_ELSEWHERE}") from None


def _read_evidence(path: Path) -> Evidence:
    if not path.is_file():  # a pipe would be waited for
        raise ValueError("it is not a regular file")
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"it is too large, at over {MAX_BYTES >> 30} GB")
    data = path.read_bytes().removeprefix(codecs.BOM_UTF8)
    version = msgspec.json.decode(data, type=_Version).format_version
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format_version {version}, and this ep-plugin reads up to "
            f"{FORMAT_VERSION}. Upgrade it, or give another --out."
        )
    evidence = msgspec.json.decode(data, type=Evidence)
    if flaw := first_flaw(evidence):
        raise ValueError(flaw)
    if not evidence.finished:  # so it will be saved again
        for name in _added_keys(msgspec.json.decode(data), msgspec.to_builtins(evidence)):
            raise InputError(
                f"{path} has the key {reprlib.repr(name)}, which resuming would lose. Move that "
                "to a file of its own, and run the command again."
            )
    return evidence


def _added_keys(stored: object, kept: Any) -> Iterator[str]:
    if isinstance(stored, dict):
        for name, value in stored.items():
            if name in kept:
                yield from _added_keys(value, kept[name])
            elif value is not None:
                yield name
    elif isinstance(stored, list) and stored and isinstance(stored[0], dict):
        for item, other in zip(stored, kept, strict=True):
            yield from _added_keys(item, other)


def _differs(path: Path, data: bytes) -> bool:
    try:
        return path.exists() and (path.stat().st_size != len(data) or path.read_bytes() != data)
    except OSError:
        return True


def _holds(path: Path, profile: Profile) -> bool:
    """However it is laid out."""
    try:
        return load_profile(path) == profile
    except LoadError:
        return False


def _build(provenance: Provenance) -> str:
    return f"{provenance.ep_plugin} ({(provenance.commit or 'no commit')[:12]})"


def _with_like_tiles(saved: Evidence, planned: Evidence) -> tuple[Evidence, Evidence]:
    """For a run of another version, which may have had other tiles, or tuned none under these
    options. Trials of tiles that have been replaced cannot be continued."""
    if not saved.expert_format:
        return saved, replace(planned, studies=planned.of("transport"), expert_format=None)
    then, now = (
        [(study.point.tokens, study.point.reference) for study in evidence.of("experts")]
        for evidence in (saved, planned)
    )
    if then == now or not planned.expert_format:
        return saved, planned
    if saved.finished:
        return saved, replace(planned, studies=_in_order_of(saved, planned))
    return replace(
        saved,
        studies=_in_order_of(planned, saved),
        notes=[*saved.notes, "the built-in tiles have changed, so the tiles are tuned again"],
        awaits_choice=planned.awaits_choice,
    ), planned


def _in_order_of(whole: Evidence, other: Evidence) -> list[TuningStudy]:
    """The studies of `whole`, with those of the transport taken from `other`."""
    theirs = iter(other.of("transport"))
    studies = [s if s.point.part == "experts" else next(theirs, None) for s in whole.studies]
    return [*filter(None, studies), *theirs]


def _differences(saved: Evidence, planned: Evidence) -> Iterator[str]:
    """Trials are judged together, so they must be of the same thing on the same system. Our own
    version may differ, as each trial times both sides with the same one. Another version may have
    recorded less, and may call the same GPU by another name."""
    other_version = _build(saved.provenance) != _build(planned.provenance)
    for name, value in planned.asked.items():
        if not _agrees(then := saved.asked.get(name, value), value):
            yield f"{name} {then}, not {value}"
    for name, now in msgspec.structs.asdict(planned.provenance).items():
        then = getattr(saved.provenance, name)
        unknown = other_version and (then is None or (name == "gpu" and is_nameless(then)))
        if name not in ("date", "ep_plugin", "commit") and then != now and not unknown:
            yield f"{name} {then}, not {now}"
    if saved.expert_format and not planned.expert_format:
        yield "tiles, which this command does not tune without --experts plugin"
    points = [[study.point for study in evidence.studies] for evidence in (saved, planned)]
    if other_version:
        points = [[replace(p, key=replace(p.key, gpu="")) for p in each] for each in points]
    for then, now in zip(*points, strict=False):
        if then.reference != now.reference:
            yield f"the reference {then.reference} for {then}, not {now.reference}"
    if points[0] != points[1]:
        yield "other hosts, GPUs or points"


def _agrees(then: object, now: object) -> bool:
    """A field that only one of two versions records is no difference."""
    if isinstance(then, dict) and isinstance(now, dict):
        return all(_agrees(then[name], now[name]) for name in then.keys() & now.keys())
    return then == now


def _trials(evidence: Evidence, part: Part, model: str) -> dict[PointKey, list[TrialTimes]]:
    return {
        PointKey(model, point.key.wire, point.key.family, point.tokens): study.times()
        for study in evidence.studies
        if (point := study.point).part == part and not study.failure
    }

"""The folder of a tuning run. Each file in it is whole or absent."""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from ep_plugin.bench.atomic import write_atomically
from ep_plugin.bench.errors import InputError
from ep_plugin.bench.supervisor import Progress
from ep_plugin.bench.tuner.evidence import FORMAT_VERSION, Evidence, Part
from ep_plugin.bench.tuner.gates import Trial
from ep_plugin.bench.tuner.plot import plot_profile, why_no_plot
from ep_plugin.bench.tuner.trials import Point, encode_trials
from ep_plugin.tuning.files import encode_profile
from ep_plugin.tuning.profile import Profile

SAMPLES, PROVENANCE, PROFILE, PLOT = "samples.json", "provenance.json", "profile.json", "plot.png"
TABLES: dict[Part, str] = {"transport": "trials.csv", "experts": "expert_trials.csv"}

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
                self._lock(descriptor)
            yield
        finally:
            os.close(descriptor)

    def resume(self, planned: Evidence, show: Callable[[Progress], None]) -> Evidence:
        """What an earlier run of the same command left here, or else `planned`."""
        if not (self.path / SAMPLES).exists():
            for name in (PROFILE, PROVENANCE, PLOT, *TABLES.values()):
                if (self.path / name).exists():
                    raise InputError(f"{self.path / name} would be overwritten. {_ELSEWHERE}")
            self.save(planned)
            return planned
        saved = self._load()
        if difference := next(_differences(saved, planned), None):
            if not any(study.stage for study in saved.studies):
                self.save(planned)  # it had measured nothing
                return planned
            raise InputError(f"{self.path} holds a run with {difference}. {_ELSEWHERE}")
        state = "is complete, and nothing is measured again" if saved.finished else "is resumed"
        show(Progress(f"the run in {self.path} {state}"))
        return saved

    def save(self, evidence: Evidence) -> None:
        write_atomically(self.path / SAMPLES, msgspec.json.encode(evidence))

    def publish(self, evidence: Evidence, model: str, profile: Profile | None) -> list[Path]:
        """The profile comes after its evidence."""
        provenance = {n: getattr(evidence, n) for n in ("format_version", "provenance", "asked")}
        files = {PROVENANCE: msgspec.json.format(msgspec.json.encode(provenance)) + b"\n"}
        for part, name in TABLES.items():
            if trials := _trials(evidence, part, model):
                files[name] = encode_trials(trials)
        if profile is not None:
            files[PROFILE] = encode_profile(profile)
            if (path := self.path / PROFILE).exists() and path.read_bytes() != files[PROFILE]:
                raise InputError(
                    f"{path} is not what this run would write, and is kept. Move it away to have "
                    "it written again."
                )
        for name, data in files.items():
            write_atomically(self.path / name, data)
        plotted = profile is not None and not why_no_plot()
        if profile is not None and plotted:
            plot_profile(profile, self.path / PLOT)
        return [self.path / name for name in (SAMPLES, *files, *[PLOT] * plotted)]

    def _lock(self, descriptor: int) -> None:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"another run is writing to {self.path}. Wait for it, or give another --out."
            ) from None

    def _load(self) -> Evidence:
        path = self.path / SAMPLES
        try:
            data = path.read_bytes()
            version = msgspec.json.decode(data, type=_Version).format_version
            if version > FORMAT_VERSION:
                raise InputError(
                    f"{path} has format_version {version}, and this ep-plugin reads up to "
                    f"{FORMAT_VERSION}. Upgrade it, or give another --out."
                )
            return msgspec.json.decode(data, type=Evidence)
        except (OSError, UnicodeDecodeError, msgspec.DecodeError) as error:
            raise InputError(f"{path} cannot be resumed ({error}). {_ELSEWHERE}") from None


def _differences(saved: Evidence, planned: Evidence) -> Iterator[str]:
    """Trials are judged together, so they must be of the same thing on the same system."""
    for name, value in planned.asked.items():
        if saved.asked.get(name) != value:
            yield f"{name} {saved.asked.get(name)}, not {value}"
    for name, now in msgspec.structs.asdict(planned.provenance).items():
        if name != "date" and (then := getattr(saved.provenance, name)) != now:
            yield f"{name} {then}, not {now}"
    points = [[study.point for study in evidence.studies] for evidence in (saved, planned)]
    for then, now in zip(*points, strict=False):
        if then.reference != now.reference:
            yield f"the reference {then.reference} for {then}, not {now.reference}"
    if points[0] != points[1]:
        yield "other hosts, GPUs or points"


def _trials(evidence: Evidence, part: Part, model: str) -> dict[Point, list[Trial]]:
    return {
        Point(model, point.key.wire, point.key.family, point.tokens): [r.trial() for r in s.trials]
        for s in evidence.studies
        if (point := s.point).part == part
    }

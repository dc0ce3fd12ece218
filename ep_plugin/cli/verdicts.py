"""Runs what `tune` or `compare` was asked, keeps the files, and prints the verdicts."""

import shlex
import time
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from ep_plugin.cli.output import print_document, print_table, showing_progress
from ep_plugin.options import Options
from ep_plugin.text import printable
from ep_plugin.tools.ranks.supervisor import Progress
from ep_plugin.tools.ranks.torchrun import is_first
from ep_plugin.tools.tuner.outcome import Judged, judged, label_of, profile_of

if TYPE_CHECKING:
    from ep_plugin.tools.tuner.request import Request


def measure_and_report(
    request: "Request",
    out: Path | None,
    profile_name: str | None,
    num_gpus: int,
    options: Options,
    as_json: bool,
) -> None:
    """With a name, the folder gets a profile too. Under torchrun only rank 0 has the folder."""
    from ep_plugin.tools.tuner import stages
    from ep_plugin.tools.tuner.folder import PROFILE, Folder
    from ep_plugin.tools.tuner.plot import why_no_plot

    start, model = time.monotonic(), request.setup.workload.model
    folder = Folder(out) if out else None
    with folder.claimed() if folder and is_first() else nullcontext():
        with showing_progress(time_left=True) as show:
            if profile_name and is_first() and (problem := why_no_plot()):
                show(Progress(f"note: {problem} The same command then draws the plot."))
            evidence = stages.run(request, folder, num_gpus, options, show)
        if not is_first():
            return
        profile = profile_of(evidence, profile_name, model) if profile_name else None
        files, kept = folder.publish(evidence, label_of(model), profile) if folder else ([], [])

    points, seconds = [judged(study) for study in evidence.studies], time.monotonic() - start
    accepted, notes = sum(point.accepted for point in points), list(evidence.notes)
    differs = "is not what this run would write, and is kept. Move it away to get a new one"
    notes += [f"{file} {differs}" for file in kept]
    if profile and any(entry.key.ranks_per_gpu > 1 for entry in profile.entries):
        notes.append("the ranks shared a GPU, so this profile matches only ranks that do the same")
    if profile and evidence.overridden:
        notes.append("serve without the geometry option and MORI's variables: they beat a profile")
    if profile and accepted and profile.entries[0].key.transport == "mori":
        notes.append("each range gets an op: `ep-plugin compare --profile` times them all alive")
    path = out / PROFILE if out and profile else None
    if as_json:
        print_document(
            {
                "ok": True,
                "proposed": len(points),
                "accepted": accepted,
                "points": points,
                "profile": path and str(path),
                "files": [str(file) for file in files],
                "notes": notes,
                "provenance": evidence.provenance,
                "seconds": round(seconds, 1),
            }
        )
        return
    _print_table(points)
    where = evidence.provenance.gpu
    lines = [f"{accepted} of {len(points)} accepted on {where}, in {seconds:.0f} s"]
    lines += [f"note: {note}" for note in notes]
    if files:
        lines.append(f"{out} has {', '.join(file.name for file in files)}")
    if path:
        # Not to be taken for an option, or for a home folder.
        argument = path.absolute() if str(path).startswith(("-", "~")) else path
        lines.append(f"vLLM's flags for it: ep-plugin profiles export {shlex.quote(str(argument))}")
    print(*map(printable, lines), sep="\n")


def _print_table(points: list[Judged]) -> None:
    titles = ("part", "tokens", "reference", "us", "candidate", "us", "gain", "verdict")
    rows = [
        (
            point.part,
            f"{point.tokens} ({point.family})",
            f"{point.reference} ({point.reference_source})",
            f"{point.reference_us:.1f}",
            str(point.candidate),
            f"{point.candidate_us:.1f}",
            f"{point.gain_percent:.1f}%",
            "accepted" if point.accepted else f"rejected: {', '.join(point.failed_gates)}",
        )
        for point in sorted(points, key=lambda point: point.part, reverse=True)
    ]
    print_table(titles, rows, right=("tokens", "us", "gain"))

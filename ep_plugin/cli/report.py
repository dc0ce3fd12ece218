"""`ep-plugin report`: its options, and where it leaves the report."""

import sys
from datetime import datetime
from pathlib import Path
from typing import Annotated

from typer import Option

from ep_plugin.cli import flags
from ep_plugin.cli.output import print_report, showing_progress
from ep_plugin.errors import InputError
from ep_plugin.text import printable
from ep_plugin.tools.doctor.findings import Facts
from ep_plugin.tools.ranks.supervisor import StatusUpdate
from ep_plugin.tools.ranks.torchrun import is_first
from ep_plugin.tools.report.run import ReportRun
from ep_plugin.tools.report.steps import steps_for


def report(
    out: Annotated[
        Path | None,
        Option(dir_okay=False, help="The file to write.", show_default="ep-plugin-report-TIME.txt"),
    ] = None,
    time_limit: Annotated[
        int, Option(min=10, max=86_400, help="In seconds. What does not fit is left out.")
    ] = 900,
    only: Annotated[
        str | None,
        Option(help="A list of software, kernels, transports, timings, or steps such as fp8."),
    ] = None,
    jobs: Annotated[
        int | None,
        Option(min=1, max=256, help="Checks at a time.", show_default="by cores and memory"),
    ] = None,
    as_json: flags.Json = False,
) -> None:
    """Check and time everything on this machine, and write a report with nothing private in it."""
    words = [] if only is None else [word.strip().lower() for word in only.split(",")]
    every = steps_for(Facts())
    known = dict.fromkeys([*(step.part for step in every), *(step.name for step in every)])
    if unknown := [word for word in words if word not in known]:
        raise InputError(f"--only {unknown[0]!r} is unknown. Use {', '.join(known)}.")
    path = out or Path(f"ep-plugin-report-{datetime.now():%Y%m%d-%H%M%S}.txt")
    if path.exists() and not path.is_file():
        raise InputError(f"--out {path} is no regular file. Name one, or use --json for stdout.")

    run = ReportRun(path if is_first() else None, time_limit, words)
    run.save()  # a path that cannot be written is refused now
    try:
        with showing_progress() as show:
            show(StatusUpdate("examining the machine", 0, len(every)))
            run.run(jobs, show if is_first() else lambda _: None)
    finally:
        made = run.save()
        if is_first():
            print(f"The report is in {printable(str(path))}.", file=sys.stderr)
    if made.summary.startswith("incomplete") and is_first():
        print("For what was left out, raise --time-limit, or run again.", file=sys.stderr)
    error = (
        None if made.ok else "some checks did not pass. Please attach the report to a bug report."
    )
    print_report(made, as_json, lambda _: print(made.summary), error)

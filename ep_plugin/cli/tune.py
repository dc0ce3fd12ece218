"""`ep-plugin tune` and `compare`: their options, and their report."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

from ep_plugin.cli import flags
from ep_plugin.cli.arguments import parse_tokens
from ep_plugin.cli.output import print_report, print_table, showing_progress
from ep_plugin.cli.profiles_show import print_choice
from ep_plugin.cli.shared_flags import TuningFlags, with_shared_flags
from ep_plugin.errors import InputError
from ep_plugin.runtime.profiles.validation import MAX_NAME, is_name
from ep_plugin.text import printable
from ep_plugin.tools.tuner.grid import parse_grid
from ep_plugin.tools.workloads.formats import in_format, read_format
from ep_plugin.tools.workloads.models import find_model

if TYPE_CHECKING:
    from ep_plugin.tools.tuner.evidence import Part
    from ep_plugin.tools.tuner.outcome import TuneReport
    from ep_plugin.tools.tuner.request import TuneRequest

SERVING_CAPACITY = 8192


@with_shared_flags
def tune(
    shared: TuningFlags,
    out: Annotated[
        Path, Option(help="The folder for the profile and its evidence. A run resumes from it.")
    ] = Path("tuned"),
    name: Annotated[
        str | None, Option(help="Of the profile, in logs and metrics.", show_default="the folder's")
    ] = None,
    capacity: Annotated[
        int | None,
        Option(
            min=1,
            help="The server's --max-num-batched-tokens, divided by its TP size if it has DP.",
            show_default=f"the most --tokens, or {SERVING_CAPACITY}",
        ),
    ] = None,
    tokens: Annotated[
        str | None,
        Option(
            help="Live token counts. Each stands for those down to a quarter of it, at most.",
            show_default="powers of 4, and each family's capacity",
        ),
    ] = None,
    search: Annotated[
        Literal["geometry", "qp"] | None,
        Option(help="Geometry jointly with the QP count, or that alone.", show_default="geometry"),
    ] = None,
    grid: Annotated[
        str | None, Option(help='Try just these: {"dispatch": {"blocks": [16, 32], "warps": 8}}.')
    ] = None,
    only: Annotated[
        Literal["transport", "experts"] | None,
        Option(help="Tune one part.", show_default="both; the transport with --grid or --search"),
    ] = None,
    format: Annotated[
        str | None,
        Option(help="Of the experts' weights, as in `bench experts`.", show_default="the model's"),
    ] = None,
    experts: flags.Experts = "auto",
    geometry: flags.ReferenceGeometry = None,
) -> None:
    """Search for faster settings, and write those that pass the gates to a profile."""
    counts = parse_tokens(tokens) if tokens is not None else None
    candidates = parse_grid(grid, "--grid") if grid is not None else None
    if candidates and search:
        raise InputError("--grid and --search both choose the candidates. Give one of them.")
    if only == "experts" and (candidates or search):
        raise InputError("--grid and --search are for the transport. Leave out --only experts.")
    if candidates or search:
        only = "transport"
    if shared.tp and only == "transport":
        raise InputError(
            "under --tp no token is dispatched, so only tiles are tuned. Leave out --grid, "
            "--search and --only."
        )
    if shared.tp:
        only = "experts"
    name = out.resolve().name if name is None else name
    if not is_name(name):
        raise InputError(f"{name!r} cannot name a profile. Give --name 1 to {MAX_NAME} characters.")
    shape = find_model(shared.model, shared.dtype)
    if format is not None:  # which also decides what `--wire auto` is
        format = read_format(format, shape)
        shape = in_format(shape, format)
    capacity = capacity or max(counts or [SERVING_CAPACITY])
    setup = shared.set_up(shared.options(geometry, experts=experts), shape, counts or (), capacity)
    from ep_plugin.tools.tuner.request import TuneRequest

    request = TuneRequest(
        setup,
        counts,
        "grid" if candidates else search or "geometry",
        candidates,
        parts=(only,) if only else ("transport", "experts"),
        expert_format=format,
    )
    _run(request, out, name, shared.as_json)


@with_shared_flags
def compare(
    shared: TuningFlags,
    candidate: Annotated[
        str | None,
        Option(help='What differs from the reference: {"combine": {"warps": 8}}. {} is itself.'),
    ] = None,
    profile: Annotated[
        str | None, Option(help="Take the candidate from this profile: a name, or a path.")
    ] = None,
    tokens: Annotated[str, Option(help="Tokens per rank, a verdict for each count.")] = "64",
    capacity: flags.Capacity = None,
    out: Annotated[
        Path | None, Option(help="A folder for the evidence. A run resumes from it.")
    ] = None,
    experts: flags.Experts = "auto",
    geometry: flags.ReferenceGeometry = None,
) -> None:
    """Put one candidate through the gates, against what a load would run."""
    if (candidate is None) == (profile is None):
        raise InputError(
            "give either --candidate or --profile. --candidate '{}' compares the reference with "
            "itself, which shows the noise."
        )
    if shared.tp and profile is None:
        raise InputError("--candidate is for the transport. With --tp, give --profile.")
    counts = parse_tokens(tokens)
    grid = parse_grid(candidate, "--candidate") if candidate is not None else None
    if grid and grid.size > 1:
        raise InputError("--candidate has a list. Give single values, or use `tune --grid`.")
    options = shared.options(geometry, experts=experts)
    model = find_model(shared.model, shared.dtype)
    setup = shared.set_up(options, model, counts, capacity or max(counts))
    from ep_plugin.tools.tuner.request import TuneRequest

    parts: tuple[Part] = ("experts" if shared.tp else "transport",)
    _run(TuneRequest(setup, counts, "given", grid, profile, parts), out, None, shared.as_json)


def _run(request: "TuneRequest", out: Path | None, profile_name: str | None, as_json: bool) -> None:
    from ep_plugin.tools.tuner import stages

    with showing_progress(time_left=True) as show:
        report = stages.run(request, out, profile_name, show)
    if report:
        print_report(report, as_json, _print_report)


def _print_report(report: "TuneReport") -> None:
    titles = ("part", "tokens", "reference", "us", "candidate", "us", "gain", "verdict")
    rows = [
        (
            point.part,
            f"{point.tokens} ({point.family})",
            f"{point.reference} ({point.reference_source})",
            f"{point.reference_us:.1f}",
            point.candidate,
            f"{point.candidate_us:.1f}",
            f"{point.gain_percent:.1f}%",
            "accepted" if point.accepted else f"rejected: {', '.join(point.failed_gates)}",
        )
        for point in sorted(report.points, key=lambda point: point.part, reverse=True)
    ]
    if rows:
        print_table(titles, rows, right=("tokens", "us", "gain"))
    if report.choice:
        print_choice(report.choice)
    where, seconds = report.provenance.gpu, report.seconds
    lines = [f"{report.accepted} of {report.proposed} accepted on {where}, in {seconds:.0f} s"]
    lines += [f"note: {note}" for note in report.notes]
    if files := list(map(Path, report.files)):
        lines.append(f"{files[0].parent} has {', '.join(file.name for file in files)}")
    if path := report.profile:
        # Not to be taken for an option, or for a home folder.
        argument = str(Path(path).absolute()) if path.startswith(("-", "~")) else path
        lines.append(f"vLLM's flags for it: ep-plugin profiles export {shlex.quote(argument)}")
    print(*map(printable, lines), sep="\n")

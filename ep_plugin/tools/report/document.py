"""The report as it is shared. All that it says has passed through privacy.py, or is a number."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from textwrap import indent

import msgspec
from msgspec.structs import replace

from ep_plugin.text import printable
from ep_plugin.tools.doctor.findings import Extension, Facts, GpuInfo, size
from ep_plugin.tools.report.privacy import HIDDEN, VARIABLES, public, public_version
from ep_plugin.tools.report.work import FAULTS, Result, Timing

_OURS = ("ep-plugin", "peer", "mori")


class Report(msgspec.Struct, frozen=True):
    ok: bool  # nothing failed, though something may be left out
    summary: str
    date: str
    seconds: int
    time_limit_s: float
    versions: dict[str, str]
    gpus: list[GpuInfo]
    extension: Extension | None
    variables: dict[str, str]
    results: list[Result]


def make_report(facts: Facts, results: list[Result], seconds: float, limit_s: float) -> Report:
    counts = Counter(result.status for result in results)
    ok = not any(counts[status] for status in FAULTS)
    verdict = "FAILED" if not ok else "incomplete" if counts["left out"] else "ok"
    return Report(
        ok=ok,
        summary=f"{verdict}: {', '.join(f'{n} {status}' for status, n in counts.most_common())}",
        date=datetime.now(UTC).date().isoformat(),
        seconds=round(seconds),
        time_limit_s=limit_s,
        versions={name: public_version(version) for name, version in facts.versions.items()},
        gpus=facts.gpus,
        extension=facts.extension,
        variables={name: public(os.environ[name]) for name in VARIABLES if name in os.environ},
        results=[replace(r, text=public(r.text), output=public(r.output)) for r in results],
    )


def as_text(report: Report) -> str:
    results = report.results
    sections = {
        f"ep-plugin report of {report.date}": [
            report.summary,
            f"It took {report.seconds} of at most {report.time_limit_s:g} s.",
            f"{HIDDEN} stands for words that might be private.",
        ],
        "Machine": list(_machine(report)),
        "Faults": [describe(result) for result in results if result.status in FAULTS],
        "Times, in microseconds: the mean (the least), and a baseline's over the plugin's": [
            *_times(results)
        ],
        "Left out": list(_grouped(results, "left out")),
        "Skipped": list(_grouped(results, "skipped")),
        "Passed": [describe(result) for result in results if result.status == "passed"],
    }
    parts = [
        f"{title}\n{indent(_lines(lines), '  ')}\n" for title, lines in sections.items() if lines
    ]
    return "\n".join(parts)


def describe(result: Result) -> str:
    gpu = "" if result.gpu is None else f", GPU {result.gpu}"
    head = f"{result.status:8}{_name(result)} ({result.seconds:g} s{gpu})"
    first, *more = result.text.splitlines() or [""]
    more += [f"printed: {line}" for line in result.output.splitlines()]
    return "\n".join([f"{head}: {first}" if first else head, *(f"{'':8}{line}" for line in more)])


def _lines(lines: Sequence[str]) -> str:
    return "\n".join(printable(line) for text in lines for line in text.split("\n"))


def _name(result: Result) -> str:
    return f"{result.step}, {result.case}" if result.case else result.step


def _machine(report: Report) -> Iterator[str]:
    for gpu in report.gpus:
        kind = f"{gpu.name}, {gpu.arch}, {gpu.compute_units} compute units"
        yield f"GPU {gpu.index}: {kind}, {size(gpu.memory_bytes)}"
    if built := report.extension:
        yield f"extension: {built.backend} for {' '.join(built.architectures)}"
    yield from (f"{name}: {version}" for name, version in report.versions.items())
    yield from (f"{name}={value}" for name, value in report.variables.items())


def _times(results: list[Result]) -> Iterator[str]:
    """The transports of a wire stand side by side, as do the kernels of a layer."""
    tables: defaultdict[str, defaultdict[int, list[Timing]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for result in results:
        for timing in result.timings:
            tables[result.case.removeprefix("time ")][timing.tokens].append(timing)
    for title, rows in tables.items():
        yield f"{title}, dispatch and combine" if title.endswith("wire") else title
        for tokens, timings in rows.items():
            ours = next((timing for timing in timings if timing.kernel in _OURS), None)
            yield f"{tokens:>6} tokens: {', '.join(_time(timing, ours) for timing in timings)}"


def _time(timing: Timing, ours: Timing | None) -> str:
    ratio = f" {timing.mean_us / ours.mean_us:.2f}x" if ours and ours is not timing else ""
    return f"{timing.kernel} {timing.mean_us:.1f} ({timing.min_us:.1f}){ratio}"


def _grouped(results: list[Result], status: str) -> Iterator[str]:
    names: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for result in results:
        if result.status == status:
            cut = f"it was stopped after {result.seconds:g} s" if result.seconds else "not begun"
            names[result.text or cut][_name(result)] = None
    return (f"{reason}: {'; '.join(own)}" for reason, own in names.items())

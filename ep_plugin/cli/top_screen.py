"""Draws a view. What a server sent is only ever text: no markup, and no control characters."""

from collections.abc import Iterator

from rich.console import Group
from rich.table import Table
from rich.text import Text

from ep_plugin.abi import PHASES
from ep_plugin.text import printable
from ep_plugin.tools.top.view import Latency, View

_ALARM = "bold red"


def draw(view: View) -> Group:
    """The verdicts come first, because a short terminal cuts off the end."""
    lines = [Text(printable(line), style) for line, style in _lines(view)]
    return Group(*lines, Text(), _table(view)) if view.ranks else Group(*lines)


def _lines(view: View) -> Iterator[tuple[str, str]]:
    if view.ranks:
        facts = [f"{view.model}: {len(view.ranks)} rank(s)"]
        facts += [f"transport {view.transport}"] if view.transport else []
        facts += [f"wire {view.wire}"] if view.wire else []
        facts += [f"load imbalance {view.imbalance:.2f}x"] if view.imbalance else []
        yield ", ".join(facts), "bold"
        yield from _verdicts(view)
    if view.error:
        yield view.error, _ALARM


def _verdicts(view: View) -> Iterator[tuple[str, str]]:
    states = {row.state for row in view.ranks}
    if view.held_up_by:
        for one in view.held_up_by:
            held = f"it has held the group up for {one.seconds:.0f} s, in {one.place}"
            yield f"Rank {one.rank} is late: {held}.", _ALARM
    elif view.late_rank is not None:
        late = f"Rank {view.late_rank} is late: the others wait for it {view.late_share:.0%}"
        how = " (inferred: its dispatch and combine are shortest)"
        yield f"{late} of the time{how if view.late_basis == 'inferred' else ''}.", _ALARM
    elif states == {"idle"}:
        yield "The server is idle.", ""
    elif states == {"measuring"}:
        yield "Measuring.", ""
    elif states == {"active"} and view.late_basis:
        inferred = " (inferred from dispatch and combine)" if view.late_basis == "inferred" else ""
        yield f"No rank is late{inferred}.", ""

    rows = view.ranks
    for what, ranks in (
        ("Silent, so stopped, dead or busy", [row.rank for row in rows if row.state == "silent"]),
        ("Stalled inside a step", [row.rank for row in rows if row.state == "stalled"]),
        ("Gave up waiting for a peer", [row.rank for row in rows if row.timeouts]),
        ("Had non-finite outputs", [row.rank for row in rows if row.nonfinite_outputs]),
        ("Had invalid expert ids", [row.rank for row in rows if row.invalid_ids]),
    ):
        if ranks:
            yield f"{what}: {_ranks(ranks)}.", _ALARM
    if view.missing_ranks:
        missing = f"Not seen: {_ranks(view.missing_ranks)} of {view.group_size}."
        yield missing if view.error else f"{missing} Give the URL of each host.", "yellow"


def _table(view: View) -> Table:
    table = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0))
    phases = [phase for phase in PHASES if any(phase in row.phases for row in view.ranks)]
    titles = ["rank", *(f"{phase}\np50/p99" for phase in phases)]
    for title in (*titles, "layer\ncalls/s", "tokens\n/s", "load", "wait", "stall"):
        table.add_column(title, justify="right", overflow="fold")
    table.add_column("state", overflow="fold")
    about = "~" if view.late_basis == "inferred" else ""
    for row in view.ranks:
        holds_up = any(one.rank == row.rank for one in view.held_up_by)
        late = holds_up or row.rank == view.late_rank
        table.add_row(
            str(row.rank),
            *(_latency(row.phases.get(phase)) for phase in phases),
            _rate(row.calls_per_s),
            _rate(row.tokens_per_s),
            "-" if row.load_share is None else f"{row.load_share:.0%}",
            "-" if row.wait_share is None else f"{about}{row.wait_share:.0%}",
            f"{row.stall_s:.0f}s" if row.stall_s >= 1 else "-",
            "late" if holds_up or (late and row.state == "active") else row.state,
            style=_ALARM if late or row.state in ("silent", "stalled") else None,
        )
    if view.batch:
        table.caption = Text(printable(f"p50/p99: last minute, steps of {view.batch} tokens"))
        table.caption_justify = "left"
    return table


def _rate(value: float | None) -> str:
    return "-" if value is None else f"{value:.{1 if 0 < value < 10 else 0}f}"


def _latency(latency: Latency | None) -> str:
    if latency is None or latency.p50_s is None or latency.p99_s is None:
        return "-"
    return f"{_duration(latency.p50_s)}/{_duration(latency.p99_s)}"


def _duration(seconds: float) -> str:
    unit, scale = ("us", 1e6) if seconds < 999.5e-6 else ("ms", 1e3) if seconds < 1 else ("s", 1)
    return f"{seconds * scale:.{1 if seconds * scale < 9.95 else 0}f}{unit}"


def _ranks(ranks: list[int]) -> str:
    return f"{'rank' if len(ranks) == 1 else 'ranks'} {', '.join(map(str, ranks))}"

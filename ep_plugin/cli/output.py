"""Results go to stdout, and all else to stderr. Under torchrun, rank 0 alone prints results."""

import json
import sys
import time
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import TypeVar

import msgspec
import rich.progress
import typer
from rich.console import Console
from rich.table import Table

from ep_plugin.text import printable
from ep_plugin.tools.ranks.supervisor import ShowProgress
from ep_plugin.tools.ranks.torchrun import is_first

T = TypeVar("T")

LINE_EVERY_S = 10.0

_answered = False


def print_report(
    report: T, as_json: bool, print_text: Callable[[T], None], error: str | None = None
) -> None:
    """With an error, the command then fails."""
    if as_json:
        print_document(report)
    elif is_first():
        print_text(report)
    sys.stdout.flush()
    if error:
        if is_first("LOCAL_RANK"):
            print_error(error)
        raise typer.Exit(1)


def print_document(document: object) -> None:
    """Only the first counts: a signal may yet fail a command that has answered."""
    global _answered
    if is_first() and not _answered:
        _answered = True
        # NaN becomes null. Unlike msgspec, json escapes every character that a terminal acts on.
        plain = json.loads(json.dumps(msgspec.to_builtins(document)), parse_constant=lambda _: None)
        print(json.dumps(plain, indent=2), flush=True)


def print_table(
    titles: Sequence[str], rows: Iterable[Sequence[object]], right: Container[str]
) -> None:
    """`right` has the titles of the columns that are aligned to the right."""
    table = Table(box=None, pad_edge=False)
    for title in titles:
        table.add_column(title, justify="right" if title in right else "left", no_wrap=True)
    for row in rows:
        table.add_row(*(printable(str(cell)) for cell in row))
    # Wide, so that no cell is cut short or wrapped.
    Console(highlight=False, markup=False, emoji=False, width=1000).print(table)


def print_error(message: str) -> None:
    # In one write, so that the lines of torchrun's ranks do not mix.
    sys.stderr.write(f"ep-plugin: {_printable_lines(message)}\n")
    sys.stderr.flush()


@contextmanager
def showing_progress(time_left: bool = False) -> Iterator[ShowProgress]:
    """A bar on a terminal. Elsewhere a line for each quarter of the work, and now and then."""
    console = Console(stderr=True, soft_wrap=True, markup=False, highlight=False, emoji=False)
    # With no thread and no redirection of its own, as ranks are forked while it is open.
    bar = rich.progress.Progress(
        rich.progress.BarColumn(),
        rich.progress.TaskProgressColumn(),
        rich.progress.TextColumn("{task.description}", markup=False),
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task = bar.add_task("starting the ranks", total=None)

    firsts: dict[int, tuple[float, int]] = {}  # by total. A resumed run does not start at zero
    printed = (0.0, -1)  # when, and in which quarter

    def show(progress: tuple[str, int, int | None]) -> None:
        nonlocal printed
        (text, done, total), now = progress, time.monotonic()
        text = _printable_lines(text)
        if total is None:
            console.print(text)
            return
        first = firsts.setdefault(total, (now, done))
        if time_left and done > first[1]:
            seconds = (now - first[0]) / (done - first[1]) * (total - done)
            text = f"about {timedelta(seconds=round(seconds))} left: {text}"
        if console.is_terminal:
            bar.update(task, description=text, completed=done, total=total, refresh=True)
        elif 4 * done // total != printed[1] or now > printed[0] + LINE_EVERY_S:
            printed = now, 4 * done // total
            console.print(f"[{done + 1}/{total}] {text}")

    with bar if console.is_terminal else nullcontext():
        yield show


def _printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))

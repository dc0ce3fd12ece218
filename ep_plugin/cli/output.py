"""Results go to stdout, and all else to stderr. Under torchrun, rank 0 alone prints results."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

import msgspec
import rich.progress
from rich.console import Console

from ep_plugin.bench.supervisor import Progress
from ep_plugin.bench.torchrun import is_first

LINE_EVERY_S = 10.0

_answered = False


def print_document(document: object) -> None:
    """Only the first counts: a signal may yet fail a command that has answered."""
    global _answered
    if is_first() and not _answered:
        _answered = True
        sys.stdout.flush()
        sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(document)) + b"\n")
        sys.stdout.flush()


def print_error(message: str) -> None:
    # In one write, so that the lines of torchrun's ranks do not mix.
    sys.stderr.write(f"ep-plugin: {message}\n")
    sys.stderr.flush()


@contextmanager
def showing_progress(time_left: bool = False) -> Iterator[Callable[[Progress], None]]:
    """A bar on a terminal. Elsewhere a line for each quarter of the work, and now and then."""
    console = Console(stderr=True, soft_wrap=True, markup=False, highlight=False)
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

    first: tuple[float, int] | None = None  # a resumed run does not start at zero
    printed = (0.0, -1)  # when, and in which quarter

    def show(progress: Progress) -> None:
        nonlocal first, printed
        (text, done, total), now = progress, time.monotonic()
        if total is None:
            console.print(text)
            return
        first = first or (now, done)
        if time_left and done > first[1]:
            seconds = (now - first[0]) / (done - first[1]) * (total - done)
            text = f"about {timedelta(seconds=round(seconds))} left: {text}"
        if console.is_terminal:
            bar.update(task, description=text, completed=done, total=total, refresh=True)
        elif 4 * done // total != printed[1] or now > printed[0] + LINE_EVERY_S:
            printed = now, 4 * done // total
            console.print(f"[{done + 1}/{total}] {text}")

    if console.is_terminal:
        with bar:
            yield show
    else:
        yield show

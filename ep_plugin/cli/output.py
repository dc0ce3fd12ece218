"""Results go to stdout, and all else to stderr. Under torchrun, rank 0 alone prints results."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import msgspec
import rich.progress
from rich.console import Console

from ep_plugin.bench.supervisor import Progress
from ep_plugin.bench.torchrun import is_first

_answered = False


def print_document(document: object) -> None:
    """Only the first counts: a signal may yet fail a command that has answered."""
    global _answered
    if is_first() and not _answered:
        _answered = True
        print(msgspec.json.format(msgspec.json.encode(document)).decode(), flush=True)


def print_error(message: str) -> None:
    # In one write, so that the lines of torchrun's ranks do not mix.
    sys.stderr.write(f"ep-plugin: {message}\n")
    sys.stderr.flush()


@contextmanager
def showing_progress() -> Iterator[Callable[[Progress], None]]:
    """A bar on a terminal, and elsewhere a line for each quarter of the work."""
    console = Console(stderr=True, soft_wrap=True, markup=False, highlight=False)
    # With no thread and no redirection of its own, as ranks are forked while it is open.
    bar = rich.progress.Progress(
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task = bar.add_task("starting the ranks", total=None)

    def show(progress: Progress) -> None:
        text, done, total = progress
        if total is None:
            console.print(text)
        elif console.is_terminal:
            bar.update(task, description=text, completed=done, total=total, refresh=True)
        elif 4 * done // total != 4 * (done - 1) // total:
            console.print(f"[{done + 1}/{total}] {text}")

    if console.is_terminal:
        with bar:
            yield show
    else:
        yield show

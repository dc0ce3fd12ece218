"""`ep-plugin top`: its options."""

import sys
from typing import Annotated, Literal

from rich.console import Console
from rich.live import Live
from typer import Argument, Option

from ep_plugin.cli import flags
from ep_plugin.cli.arguments import check_seconds
from ep_plugin.cli.output import print_report
from ep_plugin.tools.http import metrics_url

MAX_SECONDS = 3600
PIPE_WIDTH = 200


def top(
    urls: Annotated[
        list[str],
        Argument(
            metavar="URL...", help="The server, such as localhost:8000, or each of its hosts."
        ),
    ],
    interval: Annotated[float, Option(help="Seconds between scrapes, which rates are over.")] = 2.0,
    batch: Annotated[
        Literal["auto", "1-8", "9-64", "65-512", "513+"],
        Option(help="The steps that p50 and p99 are of, by tokens. auto takes the most frequent."),
    ] = "auto",
    timeout: Annotated[float, Option(help="Longest wait for a reply, in seconds.")] = 5.0,
    once: Annotated[
        bool, Option("--once", help="Print one table, as also happens without a terminal.")
    ] = False,
    as_json: flags.Json = False,
) -> None:
    """Watch a server's ranks: their latency and load, and the one that the others wait for."""
    from ep_plugin.cli.top_screen import draw
    from ep_plugin.tools.top.watch import Watch

    check_seconds("--interval", interval, MAX_SECONDS)
    check_seconds("--timeout", timeout, MAX_SECONDS)
    targets = list(dict.fromkeys(map(metrics_url, urls)))
    watch = Watch(targets, interval, timeout, None if batch == "auto" else batch)
    console = Console(highlight=False, width=None if sys.stdout.isatty() else PIPE_WIDTH)
    if sys.stdout.isatty() and console.is_interactive and not (once or as_json):
        screens = map(draw, watch.live())
        with Live(next(screens), console=console, auto_refresh=False) as live:
            for screen in screens:  # until a signal
                live.update(screen, refresh=True)
    view = watch.once()
    print_report(view, as_json, lambda view: console.print(draw(view)), view.error)

"""The commands, and the one way in which they all end."""

import signal
import sys
import time
from collections.abc import Callable
from itertools import takewhile
from typing import Annotated, NoReturn

import typer

from ep_plugin.cli.audit import audit
from ep_plugin.cli.bench_experts import experts
from ep_plugin.cli.bench_ranks import dispatch, metrics, overlap
from ep_plugin.cli.check import check
from ep_plugin.cli.compare_servers import compare_servers
from ep_plugin.cli.doctor import doctor
from ep_plugin.cli.output import print_document, print_error
from ep_plugin.cli.profiles_export import export
from ep_plugin.cli.profiles_resolve import resolve
from ep_plugin.cli.profiles_show import list_profiles, show
from ep_plugin.cli.report import report
from ep_plugin.cli.top import top
from ep_plugin.cli.tune import compare, tune
from ep_plugin.errors import InputError, LoadError, RunError
from ep_plugin.tools.child import stop_signals
from ep_plugin.tools.ranks.torchrun import is_first, under_torchrun
from ep_plugin.version import installed_version

LINGER_S = 3.0

# Some versions of typer use click and others their own copy, and none exports this class.
_UsageError: type[Exception] = typer.BadParameter.__mro__[1]

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
app.command()(doctor)
app.command()(check)
app.command()(report)
app.command()(tune)
app.command()(compare)
app.command()(compare_servers)
app.command()(top)
bench = typer.Typer(help="Time dispatch and combine, the experts, the metrics, or overlap.")
bench.command()(dispatch)
bench.command()(experts)
bench.command()(metrics)
bench.command()(overlap)
app.add_typer(bench, name="bench")
profiles = typer.Typer(help="Inspect profiles, preview a load, and re-judge evidence.")
profiles.command("list")(list_profiles)
profiles.command()(show)
profiles.command()(resolve)
profiles.command()(export)
profiles.command()(audit)
app.add_typer(profiles, name="profiles")


class _Signalled(BaseException):
    """Not KeyboardInterrupt, which typer would swallow."""


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"ep-plugin {installed_version()}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Tools for ep-plugin, the vLLM back end for DeepSeek's MoE layer."""


def main() -> NoReturn:
    _on_signals(_interrupt)
    try:
        status = app(sys.argv[1:] or ["--help"], prog_name="ep-plugin", standalone_mode=False) or 0
    except _UsageError as error:
        message = error.format_message()  # type: ignore[attr-defined]
        status = _fail(f"{message} (see --help)", 2)
    except (InputError, LoadError) as error:  # a rank's LoadError arrives as a RunError
        status = _fail(error.args[0], 2)
    except RunError as error:
        status = _fail(str(error), 1, on_every_rank=True)
    except Exception as error:  # such as a torch that does not import
        status = _fail(f"{type(error).__name__}: {error}", 1, on_every_rank=True)
    except _Signalled as error:
        number = signal.Signals(error.args[0])
        by_torchrun = number == signal.SIGTERM and under_torchrun()
        why = ", which torchrun sends when another rank fails" if by_torchrun else ""
        sys.exit(_fail(f"stopped by {number.name}{why}.", 128 + number))
    _on_signals(signal.SIG_DFL)
    if status and not is_first():
        time.sleep(LINGER_S)  # torchrun ends all ranks when one fails, and rank 0 has yet to print
    sys.exit(status)


def _interrupt(number: int, _: object) -> NoReturn:
    _on_signals(signal.SIG_IGN)  # a second Ctrl-C must not cut the clean-up short
    raise _Signalled(number)


def _on_signals(handler: Callable[[int, object], None] | signal.Handlers) -> None:
    for number in stop_signals():
        signal.signal(number, handler)


def _fail(message: str, status: int, on_every_rank: bool = False) -> int:
    if "--json" in takewhile("--".__ne__, sys.argv):  # what follows is another program's
        print_document({"ok": False, "error": message})
    if on_every_rank or is_first("LOCAL_RANK"):
        print_error(message)
    return status

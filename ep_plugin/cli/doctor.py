"""`ep-plugin doctor`: its options, and its report."""

from typing import Annotated

import msgspec
from rich.console import Console
from rich.table import Table
from rich.text import Text
from typer import Argument, Option

from ep_plugin.cli import flags
from ep_plugin.cli.output import print_report
from ep_plugin.errors import InputError
from ep_plugin.text import printable
from ep_plugin.tools.doctor.command import read_command
from ep_plugin.tools.doctor.findings import DoctorRequest, Finding
from ep_plugin.tools.workloads.models import find_model
from ep_plugin.tuning.gpus import Gpu, known_card

MAX_TIMEOUT_S = 3600
_MODEL, _CAPACITY = "v2-lite", 8192
_STYLES = {"ok": "green", "warning": "yellow", "failed": "bold red", "skipped": "dim"}
_STATUS_WIDTH, _CHECK_WIDTH = 9, 13


def doctor(
    words: Annotated[
        list[str] | None,
        Argument(metavar="[-- vllm serve ...]", help="The server's command, which is not run."),
    ] = None,
    gpu: Annotated[
        str | None,
        Option(help="With a command: answer for a host with these GPUs, such as MI300X."),
    ] = None,
    model: flags.Model = _MODEL,
    ranks: Annotated[
        int | None,
        Option(min=1, help="Of all hosts together.", show_default="one per GPU, and 2 at least"),
    ] = None,
    hosts: Annotated[int, Option(min=1, help="How many like this one will serve together.")] = 1,
    capacity: Annotated[
        int, Option(min=1, max=2**31, help="vLLM's --max-num-batched-tokens over the TP size.")
    ] = _CAPACITY,
    wire: flags.Wire = "auto",
    experts: flags.Experts = "auto",
    dtype: flags.AnyDtype = "auto",
    allow_untested: flags.AllowUntested = False,
    timeout: Annotated[float, Option(help="Longest wait for one check, in seconds.")] = 120.0,
    as_json: flags.Json = False,
) -> None:
    """Say what is installed and usable here, and how to fix what is not.

    Given a server's command, say which parts will be the plugin's, and what would stop it."""
    from ep_plugin.tools.doctor.checks import checks_for
    from ep_plugin.tools.doctor.runner import CheckRunner

    command, other_gpu = read_command(words) if words else None, None
    described = (model, ranks, capacity, wire, experts, dtype)
    if command and described != (_MODEL, None, _CAPACITY, "auto", "auto", "auto"):
        raise InputError(
            "a command says what --model, --ranks, --capacity, --wire, --experts and --dtype "
            "would. Leave those out, and put `--` before the command."
        )
    if gpu is not None:
        if command is None:
            raise InputError("--gpu is for a server's command. Add one after `--`.")
        other_gpu = _known_gpu(gpu)
        command.variables["VLLM_TARGET_DEVICE"] = "cpu"  # which every build of vLLM can be
    layer = find_model(model, dtype)
    if command is None:
        layer.check_ranks(ranks or hosts)
    if ranks and ranks < hosts:
        raise InputError(f"--ranks {ranks} leaves some of --hosts {hosts} empty. Count all ranks.")
    if not 0 < timeout <= MAX_TIMEOUT_S:
        raise InputError(f"--timeout {timeout:g} is out of range. Give up to {MAX_TIMEOUT_S}.")

    request = DoctorRequest(
        layer, ranks, hosts, capacity, wire, allow_untested, experts, command, other_gpu
    )
    runner = CheckRunner(request, timeout)
    console = Console(stderr=as_json, highlight=False)  # beside a document, the lines are progress
    findings = []
    for finding in runner.run(checks_for(request)):
        findings.append(finding)
        _print_finding(console, finding)

    failed = dict.fromkeys(finding.check for finding in findings if finding.status == "failed")
    error = f"fix {', '.join(failed)} before serving with the plugin." if failed else None
    facts = msgspec.structs.asdict(runner.facts)
    document = {"ok": not failed, "error": error, **facts, "findings": findings}
    print_report(document, as_json, lambda _: _print_summary(findings), error)


def _known_gpu(name: str) -> Gpu:
    card = known_card(name)
    if card is None or card.arch == "cpu":
        raise InputError(
            f"--gpu {name!r} is no known card. Name a like one, such as MI300X or H200."
        )
    return Gpu(card.name, card.arch, card.compute_units)


def _print_summary(findings: list[Finding]) -> None:
    if any(finding.status == "failed" for finding in findings):
        return
    if warned := dict.fromkeys(f.check for f in findings if f.status == "warning"):
        print(f"warning: before serving, see {', '.join(warned)} above")
    else:
        print("ok: found nothing that would stop serving")


def _print_finding(console: Console, finding: Finding) -> None:
    rows: list[tuple[str, ...]] = [(finding.status, finding.check, printable(finding.text))]
    if finding.fix and finding.status != "skipped":
        rows.append(("", "", f"fix: {printable(finding.fix)}"))
    if not console.is_terminal:  # unwrapped, for grep
        for status, check, text in rows:
            print(f"{status:{_STATUS_WIDTH}}{check:{_CHECK_WIDTH}}{text}", file=console.file)
        console.file.flush()
        return
    table = Table.grid()
    table.add_column(width=_STATUS_WIDTH, style=_STYLES[finding.status])
    table.add_column(width=_CHECK_WIDTH)
    table.add_column(overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    console.print(table)

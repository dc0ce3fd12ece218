"""`ep-plugin bench experts`: its options, their defaults, and its report."""

from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from itertools import count
from typing import TYPE_CHECKING, Annotated

from typer import Option

from ep_plugin.cli import flags
from ep_plugin.cli.arguments import check_timed_counts, need_torch, parse_options, parse_tokens
from ep_plugin.cli.output import print_report, showing_progress
from ep_plugin.errors import InputError
from ep_plugin.formats import is_gguf
from ep_plugin.tools.bench.experts.report import ExpertsReport, ExpertsRequest, ExpertsRow
from ep_plugin.tools.bench.stats import NOISY
from ep_plugin.tools.ranks.supervisor import ParentPipe, SilenceLimit, StatusUpdate, supervise
from ep_plugin.tools.ranks.torchrun import under_torchrun
from ep_plugin.tools.workloads.blocks import find_block
from ep_plugin.tools.workloads.formats import FORMATS, default_format, read_format
from ep_plugin.tools.workloads.models import find_model

if TYPE_CHECKING:
    from ep_plugin.tools.workloads.workload import Workload


def experts(
    model: flags.Model = "v2-lite",
    tokens: Annotated[
        str | None,
        Option(help="Tokens of all ranks, a point each.", show_default="4,64,512; on a CPU 4"),
    ] = None,
    format: Annotated[
        str | None,
        Option(help=f"A list out of {', '.join(FORMATS)}.", show_default="the model's own"),
    ] = None,
    ranks: Annotated[
        int, Option(min=1, help="Hold the first of this many ranks' experts. Starts no process.")
    ] = 1,
    tp: Annotated[
        int, Option(min=1, help="Hold one of this many slices of each expert's intermediate size.")
    ] = 1,
    block: Annotated[
        bool, Option("--block", help="Also run the router and the shared expert. BF16 or FP8.")
    ] = False,
    baselines: Annotated[
        bool, Option("--peers", help="Also time vLLM's kernels, and the floor. Needs a GPU.")
    ] = False,
    routes: Annotated[
        bool, Option("--routes", help="For GGUF, also time the grouped and per_pair routes.")
    ] = False,
    device: flags.Device = "auto",
    routing: flags.Routing = "uniform",
    seed: flags.Seed = 0,
    mode: flags.Mode = "auto",
    warmup: Annotated[
        int | None, Option(min=1, max=200, help="Untimed rounds.", show_default="2; on a CPU 1")
    ] = None,
    rounds: Annotated[
        int | None, Option(min=1, max=10_000, help="Timed rounds.", show_default="9; on a CPU 3")
    ] = None,
    timeout: Annotated[
        float, Option(help="Longest wait for a compile or a round, in seconds.")
    ] = flags.STARTUP_TIMEOUT_S,
    as_json: flags.Json = False,
) -> None:
    """Check and then time one rank's experts, on random weights."""
    shape, options = find_model(model), parse_options(None, timeout_s=timeout)
    counts = None if tokens is None else parse_tokens(tokens)
    words = (default_format(shape) if format is None else format).split(",")
    formats = tuple(dict.fromkeys(read_format(word, shape) for word in words))
    check_timed_counts(counts or ())
    if routes and not is_gguf("+".join(formats)):
        raise InputError("--routes compares the routes of GGUF weights. Give --format q4_k, say.")
    if block and not set(formats) <= {"bf16", "fp8"}:
        raise InputError("--block takes BF16 and FP8 weights. Give --format bf16,fp8.")
    around = find_block(shape) if block else None
    if under_torchrun():
        raise InputError("bench experts times one device. Start it without torchrun.")

    need_torch()
    from ep_plugin.tools.ranks.launcher import count_gpus
    from ep_plugin.tools.workloads.workload import Workload

    workload, on_gpu = Workload(shape, routing, seed), count_gpus(device, options) > 0
    gpu_only = {"--peers": baselines, "--routes": routes, "--mode graph": mode == "graph"}
    for option, given in gpu_only.items():
        if given and not on_gpu:
            raise InputError(f"{option} needs a GPU. On the CPU, leave it out.")
    if baselines and find_spec("vllm") is None:
        raise InputError("--peers times vLLM's kernels. Install vLLM, or leave it out.")
    request = ExpertsRequest(
        formats=formats,
        tokens=counts or ((4, 64, 512) if on_gpu else (4,)),
        ranks=ranks,
        graph=on_gpu and mode != "eager",
        warmup=warmup or (2 if on_gpu else 1),
        rounds=rounds or (9 if on_gpu else 3),
        routes=routes,
        tp=tp,
        block=around,
    )
    silence_limit = SilenceLimit(timeout, "--timeout")
    job = partial(_in_child, request, workload, on_gpu, baselines, silence_limit)
    with showing_progress() as show:
        if note := workload.note():
            show(StatusUpdate(note))
        (report,) = supervise({"the benchmark": job}, silence_limit, show)
    print_report(report, as_json, _print_report)


def _in_child(
    request: ExpertsRequest,
    workload: "Workload",
    on_gpu: bool,
    baselines: bool,
    silence_limit: SilenceLimit,
    parent: ParentPipe,
) -> ExpertsReport:
    import torch

    from ep_plugin.tools.bench.experts.points import time_experts

    device = torch.device("cuda:0" if on_gpu else "cpu")
    done, total = count(), len(request.formats) * len(request.tokens)
    with ExitStack() as stack, torch.no_grad():
        find_baselines, make_block = None, None
        if baselines:
            from ep_plugin.engines.vllm.baselines import open_baselines

            opened = open_baselines(device, workload.model.topk, max(request.tokens))
            find_baselines = stack.enter_context(opened)
            if request.block:
                from ep_plugin.engines.vllm.baseline_block import VllmBlock

                make_block = VllmBlock
        return time_experts(
            request,
            workload,
            device,
            find_baselines,
            starting=lambda text: parent.send(StatusUpdate(text, next(done), total)),
            alive=lambda: parent.send(silence_limit),
            make_block=make_block,
        )


def _print_report(report: ExpertsReport) -> None:
    held = [f"{report.local_experts} of {report.model.num_experts} experts"]
    held += [f"1/{report.tp} of each"] * (report.tp > 1) + ["the whole block"] * bool(report.block)
    print(
        f"{report.model.name}, {', '.join(held)} "
        f"({report.device}), {report.mode}, {report.routing} routing; the mean of "
        f"{len(report.rows[0].experts.samples_us[0])} rounds"
    )
    for row in report.rows:
        print(_line(row))
    for format, kernels in dict.fromkeys((row.format, row.peer_block) for row in report.rows):
        if kernels:
            print(f"In {format}, vLLM's block has {kernels}.")
    absent = [item for row in report.rows for item in row.absent_baselines.items()]
    for name, why in dict.fromkeys(absent):
        print(f"{name} is absent: {why}.")


def _line(row: ExpertsRow) -> str:
    parts = [str(row.experts), row.route, f"error {row.error:.4f}", f"received {row.received:g}"]
    parts += [f"{name} {stats}" for name, stats in (row.routes | row.baselines).items()]
    parts += [f"floor {row.floor.us:.1f} us"] if row.floor else []
    parts += [f"NOISY: a mean is over {NOISY:g} x its min"] * row.noisy
    return f"{row.tokens:>6} tokens, {row.format}: {', '.join(parts)}"

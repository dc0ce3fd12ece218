"""`check` and `bench dispatch`, on all GPUs of this host or on torchrun's ranks."""

from collections.abc import Sequence
from functools import partial

from ep_plugin.engines.vllm.wording import VLLM
from ep_plugin.errors import InputError
from ep_plugin.options import Options, WireOption
from ep_plugin.tools.bench.dispatch import time_dispatch
from ep_plugin.tools.check.report import CheckRequest
from ep_plugin.tools.check.strict import launch_check
from ep_plugin.tools.ranks.setup import TimingMethod, set_up
from ep_plugin.tools.ranks.supervisor import SilenceLimit, StatusUpdate, supervise
from ep_plugin.tools.ranks.torchrun import torchrun_rank, under_torchrun
from ep_plugin.tools.report import mori_one_host
from ep_plugin.tools.report.work import Answer, Cases, Context, Timing
from ep_plugin.tools.workloads.models import PRESETS
from ep_plugin.tools.workloads.workload import Workload
from ep_plugin.transports.mori.spec import MORI, why_no_mori

_TIMEOUT_S = 60.0  # the other workers take turns on the GPUs


def checks(context: Context, transport: str, wires: Sequence[WireOption]) -> Cases:
    return {f"{wire} wire": partial(_check, context, transport, wire) for wire in wires}


def timings(context: Context, transport: str, wires: Sequence[WireOption]) -> Cases:
    return {f"time {wire} wire": partial(_time, context, transport, wire) for wire in wires}


def _check(context: Context, transport: str, wire: WireOption) -> Answer:
    if transport == mori_one_host.MoriOnOneHost.name:  # only a benchmark, which checks first
        mori_one_host.register()
        _bench(context, transport, wire, TimingMethod("auto", 1, 1))
        return Answer()
    if transport == MORI.name:
        # In a child, as MORI's native code may start the driver.
        job = {"MORI's import": lambda _: why_no_mori(True, VLLM)}
        if problem := supervise(job, SilenceLimit(_TIMEOUT_S, "--time-limit"), _show)[0]:
            raise InputError(problem)
    request = CheckRequest(_workload(context).model, (), 0)
    report = launch_check(request, _ranks(), _device(context), _options(transport, wire), _show)
    if report.error:
        return Answer(report.error, "failed")
    shared = ", which share GPUs" * report.shared_gpus
    sent = sum(row.sent for row in report.rows)
    return Answer(f"{sent} tokens of {report.ranks} ranks on {report.hosts} host(s){shared}")


def _time(context: Context, transport: str, wire: WireOption) -> Answer:
    if (transport, f"{wire} wire") not in context.passed:
        raise InputError("its check did not pass")
    mori_one_host.register()
    rounds = (20, 30) if _on_gpus(context) else (1, 3)
    return _bench(context, transport, wire, TimingMethod("auto", *rounds))


def _bench(context: Context, transport: str, wire: WireOption, method: TimingMethod) -> Answer:
    # The capacity is that of the check, for which MORI has compiled its kernels.
    counts = (4, 64, 512, 2048) if _on_gpus(context) else (4, 65)
    options, workload = _options(transport, wire), _workload(context)
    setup = set_up(options, workload, _ranks(), max(counts), _device(context), method)
    report = setup.launch(partial(time_dispatch, setup, counts), _show)
    times = [
        Timing(row.tokens, transport, round(row.pair.mean_us, 1), round(row.pair.min_us, 1))
        for row in report.rows
    ]
    shared = ", which share GPUs" * report.shared_gpus
    return Answer(f"{workload.model.name} on {report.ranks} ranks{shared}", timings=times)


def _options(transport: str, wire: WireOption) -> Options:
    """The report says which MORI it was, so any is worth trying."""
    return Options(transport=transport, wire=wire, timeout_s=_TIMEOUT_S, allow_untested=True)


def _workload(context: Context) -> Workload:
    return Workload(PRESETS["r1" if _on_gpus(context) else "v2-lite"])


def _device(context: Context) -> str:
    return "cuda" if _on_gpus(context) else "cpu"


def _on_gpus(context: Context) -> bool:
    return context.gpu is not None


def _ranks() -> int | None:
    return torchrun_rank().size if under_torchrun() else None


def _show(update: StatusUpdate) -> None:
    """To the worker's log, whose end says how far a lost case came."""
    print(update.text, flush=True)

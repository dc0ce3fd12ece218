"""`bench experts` at the sizes of real models. A rehearsal checks and compiles beside other work,
and only the kernels that passed theirs are then timed."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import torch

from ep_plugin.errors import InputError
from ep_plugin.tools.bench.experts.points import OURS, time_experts
from ep_plugin.tools.bench.experts.report import ExpertsRequest, ExpertsRow
from ep_plugin.tools.report.kernels import device_of
from ep_plugin.tools.report.work import Answer, Cases, Context, Timing
from ep_plugin.tools.workloads.models import PRESETS, Model
from ep_plugin.tools.workloads.workload import Workload


class Point(NamedTuple):
    model: Model
    format: str
    tp: int = 1
    ranks: int = 1
    tokens: tuple[int, ...] = (4, 64, 512, 4096)

    def __str__(self) -> str:
        share = f"TP {self.tp}" if self.tp > 1 else f"EP {self.ranks}"
        return f"{self.model.name} in {self.format}, {share}"


ON_A_GPU = tuple(
    Point(PRESETS[model], format, tp, ranks)
    for model, format in (("r1", "fp8"), ("r1", "bf16"), ("v4-flash", "mxfp4_fp8"))
    for tp, ranks in ((8, 1), (1, 8))
)
ON_A_CPU = (Point(PRESETS["v2-lite"], "bf16", ranks=16, tokens=(4,)),)
BASELINES = {"vllm-triton": "TritonExperts", "aiter": "AiterExperts"}  # by their steps


def rehearsals(context: Context, step: str, format: str | None = None) -> Cases:
    """Of ours, or of that step's baseline as well."""
    points = [point for point in _points(context) if format in (None, point.format)]
    baseline = BASELINES.get(step)
    return {str(point): partial(_rehearse, context, point, baseline) for point in points}


def timings(context: Context) -> Cases:
    return {f"time {point}": partial(_time, context, point) for point in _points(context)}


def _points(context: Context) -> Sequence[Point]:
    return ON_A_CPU if context.gpu is None else ON_A_GPU


def _rehearse(context: Context, point: Point, baseline: str | None) -> Answer:
    rows = _bench(context, point, [baseline] if baseline else [], rounds=1)
    if baseline is None:
        return Answer(f"error {max(row.error for row in rows):.4f}")
    if not any(baseline in row.baselines for row in rows):
        raise InputError(_absent(rows) or f"{baseline} does not take these weights")
    return Answer(_absent(rows))


def _time(context: Context, point: Point) -> Answer:
    if ("experts", str(point)) not in context.passed:
        raise InputError("its check did not pass")
    ready = [name for step, name in BASELINES.items() if (step, str(point)) in context.passed]
    rows = _bench(context, point, ready, rounds=7)
    times = [
        Timing(row.tokens, name, round(stats.mean_us, 1), round(stats.min_us, 1))
        for row in rows
        for name, stats in ({OURS: row.experts} | row.baselines).items()
    ]
    return Answer(_absent(rows), timings=times)


def _bench(context: Context, point: Point, baselines: list[str], rounds: int) -> list[ExpertsRow]:
    device = device_of(context)
    request = ExpertsRequest(
        (point.format,), point.tokens, point.ranks, graph=device.type == "cuda",
        warmup=min(2, rounds - 1), rounds=rounds, routes=False, tp=point.tp, floor=False,
    )  # fmt: skip
    with ExitStack() as stack, torch.no_grad():
        stack.callback(torch.cuda.empty_cache)  # for the other workers
        find = None
        if baselines:
            from ep_plugin.engines.vllm.baselines import open_baselines

            opened = open_baselines(device, point.model.topk, max(point.tokens), only=baselines)
            find = stack.enter_context(opened)
        workload = Workload(point.model)
        return time_experts(request, workload, device, find, lambda _: None, lambda: None).rows


def _absent(rows: list[ExpertsRow]) -> str:
    reasons = (f"{name}: {why}" for row in rows for name, why in row.absent_baselines.items())
    return "\n".join(dict.fromkeys(reasons))

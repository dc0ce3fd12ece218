"""Which kernels a server chose, and where the time of a one-token step goes."""

import json
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from integration.demo.server import Server, ServerError

STEPS = 32
NAME_WIDTH = 110


def chosen(log: str) -> dict[str, list[str]]:
    """The kernels of the experts and of the FP8 linear layers, as our loader logs them."""
    return {
        part: sorted(set(re.findall(rf"Kernel of {part}: (\w+)", log)))
        for part in ("experts", "fp8_linear")
    }


def profiler_flag(traces: Path) -> list[str]:
    """It costs nothing until it is started."""
    settings = dict(
        profiler="torch",
        torch_profiler_dir=str(traces),
        torch_profiler_with_stack=False,
        torch_profiler_use_gzip=False,
        torch_profiler_dump_cuda_time_total=False,
        ignore_frontend=True,
    )
    return ["--profiler-config", json.dumps(settings)]


def record(server: Server, traces: Path, on_gpu: bool) -> list[dict[str, Any]]:
    """The GPU's kernels in order, or else torch's CPU operators. The prompt is one token, so that
    every step has one."""
    server.post("/start_profile")
    server.complete([7], STEPS, temperature=1, seed=0)
    server.post("/stop_profile")
    kinds = ("kernel", "gpu_memcpy", "gpu_memset") if on_gpu else ("cpu_op",)
    events = [
        event
        for path in traces.glob("*.pt.trace.json")
        for event in json.loads(path.read_text(errors="replace"), strict=False)["traceEvents"]
        if event.get("cat") in kinds
    ]
    if not events:
        raise ServerError(f"The profiler recorded no kernel. See {server.log}.")
    return sorted(events, key=lambda event: event["ts"])


def summarize(events: list[dict[str, Any]], layers: int) -> str:
    """Totals by kernel, and then two layers in order, because kernels that overlap count twice."""
    durations = defaultdict(list)
    busy, end = 0.0, events[0]["ts"]
    for event in events:
        durations[event["name"]].append(event["dur"])
        last, end = end, max(end, event["ts"] + event["dur"])
        busy += end - max(last, event["ts"])
    lines = [
        f"A step of {STEPS}: {len(events) / STEPS:.0f} launches, busy for {busy / STEPS:.0f} us "
        f"of {(end - events[0]['ts']) / STEPS:.0f} us under the profiler",
        "",
        f"{'us/step':>9}{'calls/step':>12}{'us/call':>9}  kernel",
    ]
    for name, times in sorted(durations.items(), key=lambda item: -sum(item[1])):
        total, calls = sum(times), len(times)
        figures = f"{total / STEPS:9.1f}{calls / STEPS:12.1f}{total / calls:9.1f}"
        lines.append(f"{figures}  {name[:NAME_WIDTH]}")

    per_step = len(events) // STEPS
    middle = events[len(events) // 2 + per_step // 2 :][: 2 * per_step // layers]
    lines += ["", f"{'start us':>9}{'us':>12}{'stream':>9}  about two layers of one step"]
    for event in middle:
        figures = f"{event['ts'] - middle[0]['ts']:9.1f}{event['dur']:12.1f}{event['tid']:>9}"
        lines.append(f"{figures}  {event['name'][:NAME_WIDTH]}")
    return "\n".join(lines)

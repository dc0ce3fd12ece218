"""What the report does on a machine, the most valuable first."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import psutil

from ep_plugin.tools.doctor.findings import Facts, GpuInfo
from ep_plugin.tools.ranks.torchrun import torchrun_rank, under_torchrun
from ep_plugin.tools.report.software import ENGINE, MACHINE
from ep_plugin.tools.report.work import Step
from ep_plugin.tools.workloads.formats import FORMATS
from ep_plugin.tools.workloads.models import PRESETS
from ep_plugin.transports.mori.limits import ARCHITECTURES
from ep_plugin.tuning.environment import mori_version

FIRST = Step(
    "software", "doctor", "software:doctor", ("machine", MACHINE), lane="ranks", forks=True
)

_USUAL_FORMATS = ("fp8", "bf16", "mxfp4_fp8")  # the last is V4's, as vLLM serves it
_MOST_JOBS, _HOST_BYTES, _GPU_BYTES = 16, 2 << 30, 4 << 30  # the bytes are a worker's


def usable_gpus(facts: Facts) -> list[GpuInfo]:
    """Those of the largest kind, as a desktop's other GPU is that of its CPU. One on which doctor's
    kernel failed counts too: the other kernels may be right."""
    if facts.extension is None or not facts.gpus:
        return []
    largest = max(facts.gpus, key=lambda gpu: gpu.compute_units)
    return [gpu for gpu in facts.gpus if (gpu.name, gpu.arch) == (largest.name, largest.arch)]


def default_jobs(facts: Facts) -> int:
    limits = [_MOST_JOBS, len(os.sched_getaffinity(0))]
    limits.append(psutil.virtual_memory().available // _HOST_BYTES)
    if gpus := usable_gpus(facts):
        limits.append(sum(gpu.memory_bytes for gpu in gpus) // _GPU_BYTES)
    return max(1, min(limits))


def steps_for(facts: Facts) -> list[Step]:
    """Those after FIRST. Every machine has the same names, and skips what it cannot run."""
    gpus = usable_gpus(facts)
    no_gpu = None if gpus else "it needs a GPU and the extension"
    no_vllm = None if find_spec("vllm") else "vLLM is not installed"
    no_aiter = None if find_spec("aiter") else "AITER is not installed"
    kernel = partial(Step, "kernels", why_not=no_gpu)
    ranks = partial(Step, lane="ranks", forks=True)
    rehearsal = partial(Step, "timings", cases="experts:rehearsals")

    def layer(name: str, *arguments: object) -> Step:
        return kernel(name, "layers:cases", arguments or (name,))

    transports = list(_transports(facts, no_gpu))
    steps = [
        ranks("software", "versions", "software:versions"),
        *(kernel(name, f"kernels:{name}") for name in ("pairs", "wires", "timers", "router")),
        *map(layer, _USUAL_FORMATS),
        kernel("screen", "kernels:screens"),
        *transports,
        # AITER compiles for minutes, so each format has a GPU to itself where there are enough.
        *(
            rehearsal(
                "aiter", arguments=("aiter", format), why_not=no_gpu or no_vllm or no_aiter,
                lane=f"aiter {index % max(1, len(gpus))}", compiles=True,
            )
            for index, format in enumerate(_USUAL_FORMATS)
        ),
        *(
            rehearsal(
                "vllm-triton", arguments=("vllm-triton", format), why_not=no_gpu or no_vllm,
                lane="experts", compiles=True,
            )
            for format in _USUAL_FORMATS[:2]
        ),
        rehearsal("experts", arguments=("experts",)),
        Step("software", "doctor", "software:doctor", ("vLLM", ENGINE), no_vllm, "vLLM", True),
        Step("timings", "experts", "experts:timings", lane="experts", alone=True),
        *(
            replace(step, part="timings", cases="transports:timings", compiles=False, alone=True)
            for step in transports
            # Processes that take turns on one GPU wait milliseconds for each other.
            if step.name != "collective" or len(facts.gpus) != 1 or under_torchrun()
        ),
        *(layer(word) for word in FORMATS if word not in _USUAL_FORMATS),
        layer("fp16", "bf16", "float16"),
        layer("fp32", "bf16", "float32"),
        layer("q4_k+bf16"),
        *(layer(f"{word}-shared", word, "bfloat16", True) for word in _USUAL_FORMATS[:2]),
        *(layer(f"{word}-ragged", word, "bfloat16", False, (352,)) for word in ("bf16", "mxfp4")),
    ]  # fmt: skip
    if under_torchrun():
        why_not = "under torchrun, only the transports run"
        return [s if s.lane == "ranks" else replace(s, why_not=why_not) for s in steps]
    return steps


def chosen(steps: Sequence[Step], words: Sequence[str]) -> list[Step]:
    """Those that a word names, with the checks that their timings need."""
    names = {step.name for step in steps if step.part in words and step.alone} | set(words)
    if names & {"aiter", "vllm-triton"}:
        names.add("experts")
    return [step for step in steps if step.name in names | {"versions"} or step.part in words]


def _transports(facts: Facts, no_gpu: str | None) -> Iterator[Step]:
    here = int(os.environ.get("LOCAL_WORLD_SIZE", 0))
    several = under_torchrun() and here < torchrun_rank().size
    one_host = "it is for one host" if several else None
    no_mori = _why_no_mori(facts)
    two_hosts = None if several else "it needs torchrun on two hosts"
    for name, wires, why_not in (
        ("peer", ("bf16", "fp8", "fp4"), no_gpu or one_host or facts.no_peer),
        ("collective", ("bf16",), no_gpu if facts.gpus else None),
        ("mori-one-host", ("bf16",), no_mori or one_host or _why_no_shares(facts)),
        ("mori", ("bf16", "fp8"), no_mori or two_hosts),
    ):
        yield Step(
            "transports", name, "transports:checks", (name, wires), why_not,
            lane="ranks", forks=True, compiles=name.startswith("mori"),
        )  # fmt: skip


def _why_no_mori(facts: Facts) -> str | None:
    if not mori_version():
        return "MORI is not installed"
    if not any(gpu.arch in ARCHITECTURES for gpu in usable_gpus(facts)):
        return f"MORI needs {' or '.join(ARCHITECTURES)}"
    return None


def _why_no_shares(facts: Facts) -> str | None:
    if len(facts.gpus) == 1 or PRESETS["r1"].num_experts % max(1, len(facts.gpus)):
        return "it needs 2, 4 or 8 GPUs"
    return None

"""What a check is given, and what it gives."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import msgspec

from ep_plugin.options import WireOption
from ep_plugin.tools.doctor.command import Command
from ep_plugin.tools.workloads.models import Model
from ep_plugin.tuning.gpus import Gpu


class DoctorRequest(msgspec.Struct, frozen=True):
    model: Model
    ranks: int | None
    hosts: int
    capacity: int
    wire: WireOption
    allow_untested: bool
    experts: Literal["auto", "plugin", "engine"] = "auto"
    command: Command | None = None  # which then says all of the above but the hosts
    other_gpu: Gpu | None = None  # to answer for, in place of this machine's

    def num_ranks(self, facts: "Facts") -> int:
        one_per_gpu = max(2, self.hosts * max(1, len(facts.gpus)))
        return self.ranks or min(one_per_gpu, self.model.num_experts)


class GpuInfo(msgspec.Struct):
    index: int
    name: str  # as a profile has it
    arch: str
    compute_units: int
    memory_bytes: int
    runs_kernels: bool | None = None  # None if that was not found out


class Extension(msgspec.Struct):
    backend: str
    architectures: list[str]


class PlanSummary(msgspec.Struct):
    transport: str
    wire: str
    experts: str
    path: str  # "plugin", or "engine" if only the metrics are the plugin's


class LayerSummary(PlanSummary):
    """Of those layers of a command's model that are alike."""

    indices: list[int]
    transport_owner: str | None  # None if nothing is dispatched
    transport_reason: str
    experts_reason: str


class Buffers(msgspec.Struct):
    model: str
    ranks: int
    capacity: int
    wire: str
    bytes: int  # on each rank
    exact: bool  # or else peer's figure stands in for another transport's


class Facts(msgspec.Struct):
    """What the checks have learned, for those after them and for the JSON document."""

    versions: dict[str, str] = {}
    gpus: list[GpuInfo] = []
    extension: Extension | None = None
    buffers: Buffers | None = None
    plan: PlanSummary | None = None
    layers: list[LayerSummary] = []
    flag: bool | None = None  # whether the command turns the plugin on
    device: str | None = None  # that the answer about a command is for
    no_peer: str | None = None
    no_mori: str | None = None


class Finding(msgspec.Struct, frozen=True):
    check: str
    status: Literal["ok", "warning", "failed", "skipped"]  # only "failed" would stop serving
    text: str
    fix: str | None = msgspec.field(default=None, name="mend")  # its key in --json


Findings = Iterator[Finding]


@dataclass(frozen=True)
class Check:
    name: str
    run: Callable[["Check", DoctorRequest, Facts], Findings]
    fix: str  # of a finding that has no other, and for when the check raises, crashes or hangs
    needs: tuple[str, ...] = ()  # the checks that must not have failed

    def ok(self, text: str) -> Finding:
        return Finding(self.name, "ok", text)

    def warning(self, text: str, fix: str | None = None) -> Finding:
        return Finding(self.name, "warning", text, fix or self.fix)

    def failed(self, text: str, fix: str | None = None) -> Finding:
        return Finding(self.name, "failed", text, fix or self.fix)

    def refused(self, message: str) -> Finding:
        """For the message of a LoadError, whose last sentence is the fix."""
        cause, _, fix = message.rpartition(". ")
        return self.failed(cause, fix) if cause else self.failed(message)


def size(num_bytes: float) -> str:
    unit, shift = ("GiB", 30) if num_bytes >= 1 << 30 else ("MiB", 20)
    return f"{num_bytes / (1 << shift):.2f} {unit}"

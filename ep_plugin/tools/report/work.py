"""What the report's work is made of. A step is a list of cases, each of which can fail alone."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import msgspec

from ep_plugin.tools.doctor.findings import Facts

Part = Literal["software", "kernels", "transports", "timings"]
Status = Literal["passed", "failed", "crashed", "hung", "skipped", "left out"]
FAULTS: tuple[Status, ...] = ("failed", "crashed", "hung")


class Timing(msgspec.Struct, frozen=True):
    tokens: int
    kernel: str
    mean_us: float
    min_us: float


class Answer(msgspec.Struct, frozen=True):
    """Of a case that came to its end. One that cannot run on this machine raises InputError."""

    text: str = ""
    status: Status = "passed"
    timings: list[Timing] = []
    facts: Facts | None = None
    output: str = ""  # the last that a library printed


class Result(msgspec.Struct, frozen=True):
    part: Part
    step: str
    case: str  # empty for a step whose cases were never listed
    status: Status
    text: str = ""
    output: str = ""
    timings: list[Timing] = []
    gpu: int | None = None
    seconds: float = 0.0


class Context(NamedTuple):
    gpu: int | None  # None is the CPU
    passed: frozenset[tuple[str, str]]  # the steps and cases so far


Cases = dict[str, Callable[[], Answer]]


@dataclass(frozen=True)
class Step:
    part: Part
    name: str
    # "module:function" in this package, from a Context and `arguments` to Cases. Only a worker
    # imports it.
    cases: str
    arguments: tuple[object, ...] = ()
    why_not: str | None = None  # it is then skipped
    # The steps of a lane run in turn, in a process of their own. Any other worker takes the rest.
    lane: str | None = None
    forks: bool = False  # so its worker never starts the driver. It needs a lane
    compiles: bool = False  # for minutes, so it cannot be told from one that hangs
    alone: bool = False  # it starts after all before it have ended, and nothing runs beside it

"""What a worker, its monitor and the other ranks' monitors say to each other."""

from typing import NamedTuple

import msgspec

from ep_plugin.health.faults import Fault
from ep_plugin.health.timeouts import Timeouts


class Role(msgspec.Struct, frozen=True):
    """What kind of process a worker is."""

    engine_pid: int | None = None  # of a process that feeds it, if that is another one
    may_be_killed: bool = True  # if it is stopped, or does not exit on a fault
    ends_with_group: bool = False  # in a server no rank is of use once another has left


class Setup(msgspec.Struct, frozen=True):
    """A monitor's one argument. The connections are file descriptors, by rank."""

    rank: int
    timeouts: Timeouts
    worker_pid: int
    role: Role
    kills_on_fault: bool  # a worker that has not exited by itself
    channel: int
    incoming: dict[int, int]
    outgoing: dict[int, int]


class Call(msgspec.Struct, frozen=True):
    """What the engine is doing."""

    place: str
    line: str = ""  # of source, for the log
    progress: int = 0  # changes whenever the call gets on, or is followed by another
    must_end: bool = True  # or else it may take any time, as reading a checkpoint does
    waits: bool = False  # for other ranks, as far as the engine can tell


class Report(msgspec.Struct, frozen=True):
    """From a worker to its monitor."""

    serving: bool = False
    call: Call | None = None
    count: int = 0  # the transports' phases that it has entered, plus those that it has left
    phase: str | None = None  # the one that it is in, with the layer
    goodbye: bool = False
    stage: int = 0  # counts can be compared only among the ranks that have the same layers

    @property
    def busy(self) -> bool:
        return self.phase is not None or (self.call is not None and self.call.must_end)

    @property
    def waits(self) -> bool:
        return self.phase is not None or (self.call is not None and self.call.waits)


class Beat(msgspec.Struct, frozen=True):
    """From a monitor to the other ranks' monitors."""

    report: Report = Report()  # its worker's latest
    stalled_s: float = 0.0
    answers: bool = True  # whether that report is fresh
    stopped: bool = False
    fault: Fault | None = None


class LateRank(NamedTuple):
    rank: int
    seconds: float
    place: str


class Notice(msgspec.Struct, frozen=True):
    """From a monitor to its worker."""

    late: tuple[LateRank, ...] = ()
    lines: tuple[tuple[int, str], ...] = ()  # to log, each with its level
    fault: Fault | None = None
    may_leave: bool = False

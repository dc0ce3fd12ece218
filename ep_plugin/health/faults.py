"""What the monitors and the kernels find when a group cannot go on. A policy acts on it."""

from typing import Literal

import msgspec

FaultKind = Literal[
    "died",  # a rank's process, or the process that feeds it
    "stopped",  # by a signal, for the silence timeout
    "silent",  # no heartbeat for that long, or no answer to a kernel that has a deadline
    "left",  # a rank has shut down, and is still needed
    "stalled",  # all ranks live, and have made no progress for too long
    "out_of_step",  # two ranks are in different steps
]


class Fault(msgspec.Struct, frozen=True):
    kind: FaultKind
    ranks: tuple[int, ...]  # that are at fault
    cause: str  # a sentence for the log
    traps: bool = False  # a kernel has found it, and fails its step once the policy has returned

    @property
    def timed_out(self) -> bool:
        return self.kind not in ("died", "out_of_step")

"""The host's side of the peer kernels' waits: it sets their deadline, and reads their faults."""

import ctypes
import threading

import torch

from ep_plugin.abi import EXCHANGES, FAMILIES, FAULT_TIMEOUT, MAILBOX_FIELDS, Family
from ep_plugin.health.faults import Fault
from ep_plugin.health.policy import ExitPolicy
from ep_plugin.ops import extension
from ep_plugin.ops.library import on_device
from ep_plugin.ops.stamps import clock_hz
from ep_plugin.transports.base import Deadline, Step
from ep_plugin.transports.peer.spec import MAX_CAPACITY

POLL_S = 0.05
GRACE_S = 30.0  # a faulted kernel waits this long for its report before it traps regardless

# The low half of a flag: 11 bits of layer, one of family (zero for `ll`) and 20 of bound.
_LAYER_SHIFT, _BOUND_BITS = 21, 20
_MOST_TICKS = 2**63 - 1


def tag_of(step: Step, family: Family) -> int:
    return (step.layer << _LAYER_SHIFT | FAMILIES.index(family) << _BOUND_BITS | step.bound) % 2**32


def _family_of(flag: int) -> Family:
    return FAMILIES[flag >> _BOUND_BITS & 1]


def _step_of(flag: int) -> Step:
    return Step(layer=flag % 2**32 >> _LAYER_SHIFT, bound=flag & MAX_CAPACITY)


def _place(phase: int, flag: int) -> str:
    return f"{EXCHANGES[phase]} of layer {_step_of(flag).layer}"


class _Mailbox(ctypes.Structure):
    """ep::Mailbox."""

    _fields_ = tuple((name, ctypes.c_uint64) for name in MAILBOX_FIELDS)


class Watchdog:
    """Its thread touches only host memory, so it works during a capture, a hang or after a trap."""

    def __init__(self, rank: int, device: torch.device, deadline: Deadline) -> None:
        self.long_wait: str | None = None  # its phase and layer
        self._rank = rank
        self._deadline = deadline
        self._clock_hz = clock_hz(device)
        with on_device(device):
            self.address: int = extension.load().allocate_pinned(ctypes.sizeof(_Mailbox))
        self._mailbox = _Mailbox.from_address(self.address)
        self._mailbox.grace_ticks = int(GRACE_S * self._clock_hz)
        self._set_deadline()
        self._policy = deadline.policy or ExitPolicy()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="ep-plugin-watchdog", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        self._policy.close()
        extension.load().free_pinned(self.address)

    def _watch(self) -> None:
        while not self._closing.wait(POLL_S):
            if self._mailbox.fault:
                self._policy.handle(self._rank, self._fault())
                self._mailbox.reported = 1
                return
            self._set_deadline()
            phase, tag = divmod(self._mailbox.long_wait, 2**32)
            self.long_wait = _place(phase - 1, tag) if phase else None

    def _set_deadline(self) -> None:
        self._mailbox.timeout_ticks = int(min(self._deadline.seconds * self._clock_hz, _MOST_TICKS))

    def _fault(self) -> Fault:
        box, other = self._mailbox, self._mailbox.other_rank
        own, theirs = _step_of(box.own_flag), _step_of(box.other_flag)
        where = f"in {_place(box.phase, box.own_flag)}"
        if box.fault == FAULT_TIMEOUT:
            cause = (
                f"rank {self._rank} gave up waiting for rank {other} {where} "
                f"({self._deadline}). See rank {other}'s log for why it stopped or fell behind."
            )
            return Fault("silent", (other,), cause, traps=True)
        cause = (
            f"rank {self._rank} and rank {other} disagree {where}: this rank has bound "
            f"{own.bound} ({_family_of(box.own_flag)}), and that one is in layer {theirs.layer} "
            f"with bound {theirs.bound} ({_family_of(box.other_flag)})."
        )
        return Fault("out_of_step", (other,), cause, traps=True)

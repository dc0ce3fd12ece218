"""The contract that every transport keeps."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from ep_plugin.abi import PHASES, Phase
from ep_plugin.health.policy import Policy
from ep_plugin.metrics.on_host import Traffic
from ep_plugin.ops.pairs import Homes
from ep_plugin.ops.timers import UNTIMED, Span
from ep_plugin.ops.wire import Row, row_of
from ep_plugin.options import plain_wire
from ep_plugin.ranks import Ranks
from ep_plugin.reference import FP4
from ep_plugin.transports.facts import Site
from ep_plugin.transports.progress import PhaseTracker
from ep_plugin.tuning import LaunchPlan
from ep_plugin.wording import NEUTRAL


@dataclass(frozen=True)
class Shape:
    """What a transport is sized for, once, and shares between all layers."""

    hidden: int
    topk: int
    num_experts: int
    capacity: int  # tokens of one rank in one step
    dtype: torch.dtype
    encoding: torch.dtype | None = None  # that tokens are dispatched in, if not `dtype`

    @property
    def wire(self) -> str:
        if self.encoding is None:
            return plain_wire(str(self.dtype).removeprefix("torch."))
        return "fp4" if self.encoding == FP4 else "fp8"

    @property
    def sent(self) -> Row:
        return row_of(self.hidden, self.encoding or self.dtype)

    @property
    def token_bytes(self) -> int:
        """Of one dispatched token with its scales. Its ids and weights take 8 for each slot."""
        row = self.sent
        return row.item_bytes + row.scale_bytes

    @property
    def combined_bytes(self) -> int:
        return self.hidden * self.dtype.itemsize

    def traffic(self, rows: int) -> Traffic:
        """Of that many rows between this rank and others, whatever their routing."""
        return Traffic(rows * (self.token_bytes + 8 * self.topk), rows * self.combined_bytes)


class Step(NamedTuple):
    layer: int
    bound: int  # the largest token count of any rank; the same on all of them
    overlaps: bool = False  # asks for Delivery.homes, on all ranks or on none


@dataclass(frozen=True)
class Deadline:
    """A transport's own longest wait for another rank: generous at the start, and then short."""

    timeout_s: float
    startup_timeout_s: float
    is_serving: Callable[[], bool]
    policy: Policy | None = None  # for a fault that a kernel finds; by default the process exits

    @property
    def option(self) -> str:
        return "timeout_s" if self.is_serving() else "startup_timeout_s"

    @property
    def seconds(self) -> float:
        return self.timeout_s if self.is_serving() else self.startup_timeout_s

    def __str__(self) -> str:
        return f"{self.option} = {self.seconds:g} s"


# For a transport under a heartbeat, which tells a late rank from a lost one and ends the process.
NO_DEADLINE = Deadline(inf, inf, lambda: True)


class ConnectArgs(NamedTuple):
    shape: Shape
    ranks: Ranks
    site: Site
    owners: Sequence[int]  # the rank of each expert
    plans: tuple[LaunchPlan, ...]
    deadline: Deadline
    device: torch.device


@dataclass(frozen=True)
class Delivery:
    """At most ranks x bound rows for this rank's experts, in any order, valid until the combine.

    Ids are global. A slot that is not for this rank has id -1 or one that its expert map masks,
    and a row with only such slots may hold anything.
    """

    x: Tensor
    topk_weights: Tensor
    topk_ids: Tensor
    results: Tensor  # [rows, hidden]; the experts write their weighted sums to all its rows
    step: Step
    num_tokens: int  # that this rank sent
    scales: Tensor | None = None  # if x is quantized; Shape.sent describes both
    handle: object = None  # the transport's own
    homes: Homes | None = None  # if given, unweighted results go there, and none to `results`


class Transport(ABC):
    """All ranks call dispatch and then combine, for the same steps in the same order."""

    name: ClassVar[str]
    timed_phases: ClassVar[tuple[Phase, ...]] = PHASES
    plans: tuple[LaunchPlan, ...] = ()  # where it has launch settings
    progress: PhaseTracker | None = None  # where its waits have no deadline of their own
    device: torch.device | None = None  # where it takes the addresses of tensors on trust
    buffer_bytes = 0  # of the device memory that it keeps between steps
    blames_peers = False  # whether it counts each wait against the rank that came last
    wording = NEUTRAL  # connect() gives it the engine's

    def __init__(self, shape: Shape) -> None:
        self.shape = shape

    @abstractmethod
    def dispatch(
        self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, step: Step, span: Span = UNTIMED
    ) -> Delivery:
        """Delivers each row of x [T, hidden] once to each rank that holds one of its ids."""

    @abstractmethod
    def combine(self, delivery: Delivery, span: Span = UNTIMED) -> Tensor:
        """[T, hidden]: for each token, the FP32 sum of its results, in rank or slot order."""

    def buffers(self) -> tuple[Tensor, Tensor, Tensor | None] | None:
        """What a delivery's x, weights and scales are the first rows of, if they are views."""
        return None

    def position(self) -> tuple[int, str | None]:
        """For any thread. The phases that this rank has entered plus those that it has left, if it
        counts them; and the phase and layer that it is in, at least after long in there."""
        return (0, None) if self.progress is None else self.progress.position()

    def close(self) -> None:  # noqa: B027
        """Frees the buffers. All ranks call it, with no step under way."""

    def check(self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, step: Step) -> None:
        shape = self.shape
        if step.bound > shape.capacity:
            raise ValueError(
                f"ep-plugin: a step of {step.bound} tokens is over the capacity of "
                f"{shape.capacity}; {self.wording.raise_capacity}"
            )
        if len(x) > step.bound:
            raise ValueError(f"ep-plugin: {len(x)} tokens are over the step's bound {step.bound}")
        for name, tensor, dtype, width in (
            ("x", x, shape.dtype, shape.hidden),
            ("topk_weights", topk_weights, torch.float32, shape.topk),
            ("topk_ids", topk_ids, torch.int32, shape.topk),
        ):
            if tensor.dtype != dtype or tensor.shape != (len(x), width):
                raise ValueError(
                    f"ep-plugin: {name} must be {dtype} [{len(x)}, {width}], "
                    f"not {tensor.dtype} {list(tensor.shape)}"
                )
            if self.device not in (None, tensor.device):
                raise ValueError(f"ep-plugin: {name} must be on {self.device}, not {tensor.device}")

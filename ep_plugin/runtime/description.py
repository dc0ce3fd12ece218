"""What an engine's adapter tells the runtime: once about the engine, and then about each layer."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ep_plugin.health.activity import Activity
from ep_plugin.health.messages import Call, Role
from ep_plugin.health.policy import ExitPolicy, Policy
from ep_plugin.health.timeouts import Timeouts
from ep_plugin.ranks import Ranks
from ep_plugin.transports.base import Shape
from ep_plugin.transports.borrowed import Gather
from ep_plugin.wording import NEUTRAL, Wording


class Stage(NamedTuple):
    """The ranks of a pipeline that have this rank's layers."""

    ranks: Ranks
    members: Sequence[int]  # their numbers among all ranks
    number: int = 0  # of the stage


class Borrowed(NamedTuple):
    """The engine's collectives: all ranks' rows to each, and the sums of its own rows back."""

    gather: Gather
    scatter: Callable[[Tensor], Tensor]
    reason: str


@dataclass(frozen=True)
class EngineSpec:
    ranks: Ranks  # all that a step needs, also where no token travels between them
    timeouts: Timeouts
    model_name: str  # this and the index label the metrics
    index: int = 0  # among a server's data-parallel engines
    wording: Wording = NEUTRAL
    activity: Activity = field(default_factory=Activity)
    is_ready: Callable[[], bool] = lambda: True  # until then the timeout of start-up applies
    feeder_call: Callable[[], Call | None] = lambda: None  # of the process that feeds this rank
    role: Role = field(default_factory=Role)
    policy: Policy = field(default_factory=ExitPolicy)
    facts: Mapping[str, object] = field(default_factory=dict)  # that must be equal on all ranks
    batch_invariant: bool = False  # a token's bits may not depend on its batch or its rank
    replays_graphs: bool = False
    stage: Stage | None = None  # under pipeline parallelism
    outlives_ranks: bool = False  # the engine goes on when ranks leave, so no heartbeat runs
    device: torch.device | None = None  # this rank's, if the adapter may ask for a trial

    @property
    def own_stage(self) -> Stage:
        return self.stage or Stage(self.ranks, range(self.ranks.size))


@dataclass(frozen=True)
class LayerSpec:
    index: int
    shape: Shape
    dispatches: bool  # or else every rank has all the tokens already
    weights: str = ""  # their format, for the log
    reason: str = ""  # why the experts' kernels are the engine's, or how a trial found ours
    borrowed: Borrowed | None = None  # in place of a dispatch; the capacity is then of all ranks
    probation: Callable[[], AbstractContextManager[None]] | None = None  # if a trial chose them


@dataclass(frozen=True)
class KeptLayer:
    """One that stays on the engine's own path, with only the metrics around it."""

    index: int
    shape: Shape
    device: torch.device
    inner: int  # this rank's part of the intermediate size
    places: list[int]  # of each expert on this rank, or -1
    kernels: str  # for the log
    reason: str
    transport: str | None = None  # the engine's name for it, if tokens are dispatched
    phases_apart: bool = False  # whether the adapter sees a dispatch end and a combine begin
    shows_load: bool = False  # whether the ids that it sees are those that this rank computes
    lanes: int = 1  # calls that can overlap

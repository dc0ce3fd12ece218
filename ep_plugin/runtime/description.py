"""What an engine's adapter tells the runtime: once about the engine, and then about each layer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ep_plugin.health.activity import Activity
from ep_plugin.health.messages import Call, Role
from ep_plugin.health.policy import ExitPolicy, Policy
from ep_plugin.health.timeouts import Timeouts
from ep_plugin.ranks import Ranks
from ep_plugin.transports.base import Shape
from ep_plugin.wording import NEUTRAL, Wording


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


@dataclass(frozen=True)
class LayerSpec:
    index: int
    shape: Shape
    dispatches: bool  # or else every rank has all the tokens already
    weights: str = ""  # their format, for the log
    reason: str = ""  # why the experts' kernels are the engine's, if they are

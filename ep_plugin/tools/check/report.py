"""What `ep-plugin check` is asked, and what it answers."""

from collections.abc import Iterable
from typing import Literal

import msgspec

from ep_plugin.tools.workloads.models import Model

EXPERTS: tuple[Literal["scaled", "identity"], ...] = ("scaled", "identity")


class CheckRequest(msgspec.Struct, frozen=True):
    model: Model
    tokens: tuple[int, ...]
    capacity: int
    rounds: int = 1
    seed: int = 0
    placement: str = "linear"


class Case(msgspec.Struct, frozen=True):
    """One dispatch and combine."""

    tokens: int  # the step's bound
    round: int
    routing: str
    experts: Literal["scaled", "identity"]


class Mismatch(msgspec.Struct, frozen=True):
    """The first element that differs. `source` and `token` are None where no token is to blame."""

    case: Case
    phase: Literal["dispatch", "combine"]
    receiver: int
    source: int | None
    token: int | None
    field: str
    index: int | None
    got: str
    expected: str

    def __str__(self) -> str:
        case = self.case
        whose = "" if self.source is None else f" of token {self.token} from rank {self.source}"
        element = self.field if self.index is None else f"{self.field}[{self.index}]"
        return (
            f"{self.phase} is wrong on rank {self.receiver}: {element}{whose} is {self.got}, "
            f"expected {self.expected} (routing {case.routing}, {case.experts} experts, "
            f"{case.tokens} tokens, round {case.round})."
        )


def first_cause(mismatches: Iterable[Mismatch | None]) -> Mismatch | None:
    """A wrong dispatch also spoils the combine."""
    found = filter(None, mismatches)
    return min(found, key=lambda mismatch: mismatch.phase != "dispatch", default=None)


class CheckRow(msgspec.Struct):
    """What passed at one token count, over all ranks."""

    tokens: int
    family: str | None
    steps: int = 0
    sent: int = 0
    delivered: int = 0
    worst_error: float = 0.0  # with identity experts, as a share of the bound


class CheckReport(msgspec.Struct, kw_only=True):
    ok: bool
    error: str | None
    mismatch: Mismatch | None
    model: Model
    ranks: int
    hosts: int
    device: str
    shared_gpus: bool
    transport: str
    reason: str
    wire: str
    connection: str
    experts_per_rank: list[int]
    placement: str
    capacity: int
    seed: int
    rounds: int
    routings: list[str]
    rows: list[CheckRow]
    seconds: float

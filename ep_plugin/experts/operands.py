"""What a back end is given: a layer's weights, and some rows."""

from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple

from torch import Tensor

from ep_plugin import reference
from ep_plugin.experts.matrix import ExpertMatrix
from ep_plugin.experts.routes import Setting
from ep_plugin.metrics.on_host import Traffic
from ep_plugin.metrics.routes import ROUTES
from ep_plugin.ops.pairs import Homes, sum_pairs
from ep_plugin.ops.timers import UNTIMED, Span
from ep_plugin.tuning.settings import TileSpan

SCRATCH_BYTES = 1536 << 20  # a larger call is worked through in chunks


@dataclass(frozen=True)
class SwigluWeights:
    gate: ExpertMatrix
    up: ExpertMatrix
    down: ExpertMatrix
    expert_map: Tensor | None = None  # int32 [global experts]: the local place, or -1
    swiglu_limit: float | None = None
    grouped_mmid: Setting = "auto"
    tuned: tuple[TileSpan, ...] = ()  # a profile's tiles, by the rows of a call
    # One expert of any intermediate size. Its result is added, with a weight of one, for each token
    # that has an expert on any rank. The other tokens are padding, and give zeros.
    shared: "SwigluWeights | None" = None
    homes: Homes | None = None  # see AnyExperts.with_homes()

    def __post_init__(self) -> None:
        experts, inner, hidden = self.gate.shape
        device = self.gate.data.device
        for name, matrix, shape in (
            ("up", self.up, [experts, inner, hidden]),
            ("down", self.down, [experts, hidden, inner]),
        ):
            if matrix.shape != shape or matrix.data.device != device:
                raise ValueError(f"{name} must be {shape} on {device} to fit gate, not {matrix}")
        if self.expert_map is not None and len(self.expert_map) == 0:
            raise ValueError("expert_map is empty; give an entry for each expert id, or None")
        if self.shared is not None and self.shared.gate.shape[::2] != [1, hidden]:
            raise ValueError(f"shared must be one expert of size {hidden}, not {self.shared.gate}")
        if self.shared is not None and self.homes is not None:
            raise ValueError("a shared expert has no slot in the homes; run it apart")
        limit: object = self.swiglu_limit
        if limit is not None:
            if isinstance(limit, bool) or not (isinstance(limit, Real) and float(limit) > 0):
                raise ValueError(
                    f"swiglu_limit must be a number above zero, or None, not {limit!r}"
                )
            object.__setattr__(self, "swiglu_limit", float(limit))

    @property
    def num_global(self) -> int:
        return self.gate.num_experts if self.expert_map is None else len(self.expert_map)

    @property
    def matrices(self) -> tuple[ExpertMatrix, ...]:
        """Gate, up and down, and then those of any shared expert."""
        return self.gate, self.up, self.down, *(self.shared.matrices if self.shared else ())

    @property
    def format(self) -> str:
        """As a profile names it: such as "dense" or, where they differ, "q4_k+q8_0"."""
        return "+".join(dict.fromkeys(m.format for m in (self.gate, self.up, self.down)))

    def expected(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        """In plain torch."""
        routing = (weights, ids, self.expert_map)
        out = reference.fused_moe(x, self.gate, self.up, self.down, *routing, self.swiglu_limit)
        if self.shared is None:
            return out
        return out + self.shared.expected(x, *self.shared_routing(ids))

    def shared_routing(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """The weights and ids with which the shared expert runs as a layer of its own."""
        is_token = ((ids >= 0) & (ids < self.num_global)).any(1, keepdim=True)
        return is_token.float(), is_token.int() - 1


class Chunk(NamedTuple):
    """Some rows of a call, as Experts.run() describes them."""

    x: Tensor
    scales: Tensor | None  # only if x is in the FP8 that gate and up both multiply
    weights: Tensor
    ids: Tensor
    out: Tensor
    opening: Span = UNTIMED  # for the first kernel to open
    closing: Span = UNTIMED  # for the last kernel to count in
    route: int = -1  # in the call's last chunk, the place in ROUTES that the last kernel counts
    homes: Homes | None = None  # from this chunk's first token on
    scratch_bytes: int = SCRATCH_BYTES  # that the back end may take

    def count_load(self, experts: SwigluWeights) -> None:
        """Instead of sum_slots(), where the results have gone to their homes."""
        routing = (self.ids, experts.expert_map, experts.gate.num_experts)
        self.closing.count(routing, True, None, Traffic())
        if self.route >= 0:
            self.closing.count_route(ROUTES[self.route])

    def sum_slots(self, experts: SwigluWeights, pair_rows: Tensor, pair_expert: Tensor) -> None:
        """The last kernel of a back end that leaves a weighted row for each pair, [pairs, hidden],
        and each pair's local expert or -1."""
        sum_pairs(
            pair_rows, pair_expert, self.out, self.closing.counters, self.closing.place,
            self.ids, experts.expert_map, experts.gate.num_experts, self.route,
        )  # fmt: skip

"""What a layer and its load need of the experts, whoever's kernels they have."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol, Self

import torch
from torch import Tensor

from ep_plugin.ops.timers import Span
from ep_plugin.tuning.tiles import TileSpan
from ep_plugin.wording import Wording

Buffers = tuple[Tensor, Tensor, Tensor | None]  # that x, weights and scales are the first rows of


class Traits(NamedTuple):
    """Layers that are equal in these run the same kernels."""

    owner: Literal["plugin", "engine"]
    device: torch.device
    num_local: int
    inner: int
    format: str  # as a profile names it
    tolerance: float  # of a row's distance from expected(), relative to its L2 norm
    details: tuple[object, ...]
    expected_by: str = "in plain torch"  # how expected() gets its values, for a message
    takes_any_ids: bool = True  # whether expected() bears ids that are masked or repeated
    chunk_rows: int | None = None  # if the self-check is to reach a second chunk


class AnyExperts(Protocol):
    @property
    def traits(self) -> Traits: ...

    @property
    def num_global(self) -> int: ...

    @property
    def expert_map(self) -> Tensor | None: ...

    @property
    def input_encoding(self) -> torch.dtype | None:
        """The FP8 that these experts quantize their input to, if they do."""

    def held(self) -> list[int]:
        """The global ids of these experts. It waits for the device."""

    def run(
        self,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        out: Tensor,
        span: Span,
        x_scales: Tensor | None = None,
    ) -> None:
        """Writes every row of `out`. All are contiguous; weights are FP32 and ids int32. x has the
        type of `out`, or is FP8 with `x_scales`.

        On a GPU nothing waits for the device or takes a shape from data, so a graph can capture it.
        """

    def compile(
        self,
        dtype: torch.dtype,
        topk: int,
        max_rows: int,
        buffers: Buffers | None = None,
        num_ranks: int = 1,
        encoding: torch.dtype | None = None,
    ) -> None:
        """Compiles and loads every kernel that a call with up to `max_rows` rows can reach. The
        rows come in multiples of `num_ranks`, and `encoding` is the wire's FP8.

        On ROCm, Triton has a variant for views of 2 GiB or more of storage. So a caller whose x,
        weights and scales will be views passes those `buffers`, which are neither read nor changed.
        """

    def expected(self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        """What run() must give, found in another way."""

    def why_no_tiles(self, dtype: torch.dtype, wording: Wording = ...) -> str | None:
        """Why a profile's tiles would change nothing, or None if they are used."""

    def with_tiles(self, spans: Sequence[TileSpan]) -> Self:
        """The spans count the rows of a call."""

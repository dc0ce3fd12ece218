"""What a layer and its load need of the experts, whoever's kernels they have."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Literal, NamedTuple, Self

import torch
from torch import Tensor

from ep_plugin.ops.pairs import Homes
from ep_plugin.ops.timers import UNTIMED, Span
from ep_plugin.ops.wire import row_of
from ep_plugin.tuning.settings import TileSpan
from ep_plugin.wording import NEUTRAL, Wording

Scales = Tensor | None
Buffers = tuple[Tensor, Tensor, Scales]  # that x, weights and scales are the first rows of


class Traits(NamedTuple):
    """Layers that are equal in these run the same kernels."""

    owner: Literal["plugin", "engine"]
    device: torch.device
    num_global: int
    num_local: int
    hidden: int
    inner: int
    input_encoding: torch.dtype | None  # the FP8 that they quantize their input to, if they do
    format: str  # as a profile names it
    tolerance: float  # of a row's distance from expected(), relative to its L2 norm
    details: tuple[object, ...]
    expected_by: str = "in plain torch"  # how expected() gets its values, for a message
    takes_any_ids: bool = True  # whether expected() bears ids that are masked or repeated
    chunk_rows: int | None = None  # if the self-check is to reach a second chunk


class AnyExperts(ABC):
    expert_map: Tensor | None  # int32 [global experts]: the local place, or -1

    @property
    @abstractmethod
    def traits(self) -> Traits: ...

    @abstractmethod
    def run(
        self, x: Tensor, weights: Tensor, ids: Tensor, out: Tensor, span: Span, scales: Scales
    ) -> None:
        """Writes every row of `out`. All are contiguous; weights are FP32 and ids int32. x has the
        type of `out`, or is quantized, with `scales`.

        On a GPU nothing waits for the device or takes a shape from data, so a graph can capture it.
        """

    @abstractmethod
    def expected(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        """What run() must give, found in another way."""

    @abstractmethod
    def warm_up_rows(self, topk: int, max_rows: int, num_ranks: int) -> list[int]:
        """The sizes of some calls that between them reach every kernel."""

    def why_no_tiles(self, dtype: torch.dtype, wording: Wording = NEUTRAL) -> str | None:
        """Why a profile's tiles would change nothing, or None if they are used."""
        return f"{wording.engine}'s experts run"

    def with_tiles(self, spans: Sequence[TileSpan]) -> Self:
        """The spans count the rows of a call."""
        return self

    def takes_homes(self, dtype: torch.dtype) -> bool:
        return False

    def with_homes(self, homes: Homes) -> Self:
        """Whose run() writes each live pair's unweighted result there, and nothing to `out`."""
        raise NotImplementedError(f"{type(self).__name__} takes no homes")

    def places(self) -> list[int]:
        """Of each global expert. It waits for the device."""
        known = self.expert_map
        return list(range(self.traits.num_global)) if known is None else known.tolist()

    def held(self) -> list[int]:
        return [expert for expert, place in enumerate(self.places()) if place >= 0]

    def compile(
        self,
        dtype: torch.dtype,
        topk: int,
        max_rows: int,
        buffers: Buffers | None = None,
        num_ranks: int = 1,
        encoding: torch.dtype | None = None,
    ) -> None:
        """Compiles and loads every kernel that a call with up to `max_rows` rows can reach, by
        calls in which all are masked. They come in multiples of `num_ranks`, in any `encoding`.

        On ROCm, Triton has a variant for views of 2 GiB or more of storage. So a caller whose x,
        weights and scales will be views passes those `buffers`, which are neither read nor changed.
        """
        device, hidden = self.traits.device, self.traits.hidden
        if device.type != "cuda":
            return
        counts = self.warm_up_rows(topk, max_rows, num_ranks)
        ids = torch.full((max(counts), topk), -1, dtype=torch.int32, device=device)
        out = ids.new_empty((len(ids), hidden), dtype=dtype)
        if buffers is None:
            x, scales = row_of(hidden, encoding or dtype).zeros(len(ids), device)
            buffers = x, torch.zeros_like(ids, dtype=torch.float32), scales
        x, weights, scales = buffers
        for rows in map(slice, counts):
            some_scales = None if scales is None else scales[rows]
            self.run(x[rows], weights[rows], ids[rows], out[rows], UNTIMED, some_scales)
        torch.cuda.current_stream(device).synchronize()

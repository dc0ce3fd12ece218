"""One rank's experts of one layer, where the kernels are the engine's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from ep_plugin import reference
from ep_plugin.experts.swiglu import DENSE_TOLERANCE, SCRATCH_BYTES
from ep_plugin.experts.traits import Buffers, Traits
from ep_plugin.ops.fp8 import dequantize_wire
from ep_plugin.ops.screen import keep_live_rows, screen_input
from ep_plugin.ops.timers import UNTIMED, Span
from ep_plugin.tuning.tiles import TileSpan
from ep_plugin.wording import NEUTRAL, Wording

# Of x, weights, ids and, if x is FP8, its scales. It gives the weighted sums, [rows, hidden].
Kernel = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]

CHUNK_UNIT = 256  # rows; it keeps every chunk aligned as the first one is
WARM_ALL_UP_TO = 8192  # rows; above, one count for each remainder of 16 in each thousand
# An engine's kernel may scale by the whole batch, or choose its activations' format by its size.
ENGINE_QUANTIZED_TOLERANCE = 0.2


@dataclass(frozen=True)
class Needs:
    """What a kernel can be given."""

    takes_masked: bool = False  # ids of -1, and anything in a row that has no other
    mixes_rows: bool = False  # one row can change the result of another, as through a shared scale
    local_ids: bool = False  # it knows no expert map
    fp8_input: torch.dtype | None = None  # tokens as the FP8 wire has them


@dataclass(frozen=True)
class EngineExperts:
    """An engine's kernel, as AnyExperts."""

    kernel: Kernel
    needs: Needs
    name: str  # of the kernel and the format
    quantized: bool
    device: torch.device
    num_global: int
    expert_map: Tensor | None
    hidden: int
    inner: int
    topk: int
    chunk_rows: int
    warms_up: bool = True  # if not, compile() only sizes the kernel's workspace
    layout: tuple[object, ...] = ()  # tells apart the formats that share a name

    @property
    def traits(self) -> Traits:
        tolerance = ENGINE_QUANTIZED_TOLERANCE if self.quantized else DENSE_TOLERANCE
        details = (self.name, self.needs, self.layout)
        return Traits(
            "engine", self.device, self.num_local, self.inner, "engine", tolerance, details,
            expected_by="called directly,", takes_any_ids=False, chunk_rows=self.chunk_rows,
        )  # fmt: skip

    def why_no_tiles(self, dtype: torch.dtype, wording: Wording = NEUTRAL) -> str:
        return f"{wording.engine}'s experts run"

    def with_tiles(self, spans: Sequence[TileSpan]) -> Self:
        return self

    @property
    def input_encoding(self) -> torch.dtype | None:
        return self.needs.fp8_input

    def held(self) -> list[int]:
        return [expert for expert, place in enumerate(self._places) if place >= 0]

    @cached_property
    def num_local(self) -> int:
        return len(self.held())

    def __post_init__(self) -> None:
        _ = self._names, self._fillers  # made here, as a graph could not capture their copies

    def run(
        self,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        out: Tensor,
        span: Span,
        x_scales: Tensor | None = None,
    ) -> None:
        if len(x) == 0:
            return
        with span.around_experts(topk_ids, self.expert_map, self.num_local, out):
            for start in range(0, len(x), self.chunk_rows):
                rows = slice(start, start + self.chunk_rows)
                scales = None if x_scales is None else x_scales[rows]
                self._run_chunk(x[rows], scales, topk_weights[rows], topk_ids[rows], out[rows])

    def expected(self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        """As the engine would call the kernel by itself, so for rows with no masked slot."""
        if self.needs.local_ids:
            routing = (topk_weights, topk_ids, self._names, self._fillers)
            x, topk_weights, topk_ids = screen_input(x, *routing)
        return self.kernel(x, topk_weights, topk_ids, None)

    def compile(
        self,
        dtype: torch.dtype,
        topk: int,
        max_rows: int,
        buffers: Buffers | None = None,
        num_ranks: int = 1,
        encoding: torch.dtype | None = None,
    ) -> None:
        """Only the kernel knows where it changes variants, so this calls it with each number of
        rows that a step can give it, all masked. The largest is first, to size its workspace."""
        if self.device.type != "cuda":
            return
        counts = row_counts(num_ranks, max_rows // num_ranks, self.chunk_rows)
        most = counts[0]
        with self.device:
            ids = torch.full((most, topk), -1, dtype=torch.int32)
            out = torch.empty((most, self.hidden), dtype=dtype)
            if buffers is None:
                groups = -(-self.hidden // reference.FP8_BLOCK)
                buffers = (
                    torch.zeros_like(out, dtype=encoding or dtype),
                    torch.zeros_like(ids, dtype=torch.float32),
                    torch.ones((most, groups), dtype=torch.float32) if encoding else None,
                )
        x, weights, scales = buffers
        for count in counts if self.warms_up else counts[:1]:
            rows = slice(count)
            some_scales = None if scales is None else scales[rows]
            self.run(x[rows], weights[rows], ids[rows], out[rows], UNTIMED, some_scales)
        torch.cuda.current_stream(self.device).synchronize()

    def _run_chunk(
        self, x: Tensor, scales: Tensor | None, weights: Tensor, ids: Tensor, out: Tensor
    ) -> None:
        needs = self.needs
        if scales is not None and x.dtype != needs.fp8_input:
            if x.is_cuda:
                dequantize_wire(x, scales, ids, out, None, ())
            else:
                out.copy_(reference.dequantize_fp8(x, scales))
            x, scales = out, None  # which is free until the kernel has ended
        given = (x, weights, ids)
        if needs.mixes_rows or needs.local_ids or not needs.takes_masked:
            given = screen_input(*given, self._names, self._fillers)
        # Kernels leave anything in a dead row, and `collective` and the metrics read every row.
        keep_live_rows(self.kernel(*given, scales).contiguous(), ids, self._names, out)

    @cached_property
    def _places(self) -> list[int]:
        return list(range(self.num_global)) if self.expert_map is None else self.expert_map.tolist()

    @cached_property
    def _names(self) -> Tensor:
        own = self.needs.local_ids
        names = [place if own or place < 0 else e for e, place in enumerate(self._places)]
        return torch.tensor(names, dtype=torch.int32, device=self.device)

    @cached_property
    def _fillers(self) -> Tensor:
        """Another rank's experts cost nothing, and every kernel that has a map skips them. They
        differ from slot to slot where they can, as some kernels keep one weight for each id."""
        others = [expert for expert, place in enumerate(self._places) if place < 0]
        if self.needs.local_ids or not others:
            masks = self.needs.takes_masked and not self.needs.local_ids
            others = [-1] if masks else list(range(self.num_local))
        fillers = [others[slot % len(others)] for slot in range(self.topk)]
        return torch.tensor(fillers, dtype=torch.int32, device=self.device)


def rows_within_scratch(hidden: int, inner: int, topk: int, itemsize: int) -> int:
    """Such kernels keep two buffers with a row for each slot, as wide as their widest result.
    Beside those come the quantized activations, and copies of the input and the output."""
    row_bytes = topk * (2 * max(hidden, 2 * inner) * itemsize + inner) + 4 * hidden * itemsize
    return max(SCRATCH_BYTES // row_bytes // CHUNK_UNIT, 1) * CHUNK_UNIT


def row_counts(num_ranks: int, capacity: int, chunk_rows: int) -> list[int]:
    """The sizes of the calls that steps can make, from the largest down."""
    steps = range(num_ranks, num_ranks * capacity + 1, num_ranks)
    counts = {min(rows, chunk_rows) for rows in steps} | {rows % chunk_rows for rows in steps}
    alike = {n if n <= WARM_ALL_UP_TO else (n // 1000, n % 16): n for n in sorted(counts) if n}
    return sorted(alike.values(), reverse=True)

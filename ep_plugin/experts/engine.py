"""One rank's experts of one layer, where the kernels are the engine's."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ep_plugin.experts.operands import SCRATCH_BYTES
from ep_plugin.experts.swiglu import DENSE_TOLERANCE
from ep_plugin.experts.traits import AnyExperts, Scales, Traits
from ep_plugin.ops.screen import keep_live_rows, screen_input
from ep_plugin.ops.timers import Span
from ep_plugin.ops.wire import dequantize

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
class EngineExperts(AnyExperts):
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

    @cached_property
    def traits(self) -> Traits:
        tolerance = ENGINE_QUANTIZED_TOLERANCE if self.quantized else DENSE_TOLERANCE
        num_local = self.num_global if self.expert_map is None else len(self.held())
        return Traits(
            "engine", self.device, self.num_global, num_local, self.hidden, self.inner,
            self.needs.fp8_input, "engine", tolerance, (self.name, self.needs, self.layout),
            expected_by="called directly,", takes_any_ids=False, chunk_rows=self.chunk_rows,
        )  # fmt: skip

    def __post_init__(self) -> None:
        _ = self.traits, self._names, self._fillers  # now, as a graph could not capture copies

    def run(
        self, x: Tensor, weights: Tensor, ids: Tensor, out: Tensor, span: Span, scales: Scales
    ) -> None:
        if len(x) == 0:
            return
        with span.around_experts(ids, self.expert_map, self.traits.num_local, out):
            for start in range(0, len(x), self.chunk_rows):
                rows = slice(start, start + self.chunk_rows)
                some_scales = None if scales is None else scales[rows]
                self._run_chunk(x[rows], some_scales, weights[rows], ids[rows], out[rows])

    def expected(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        """As the engine would call the kernel by itself, so for rows with no masked slot."""
        if self.needs.local_ids:
            x, weights, ids = screen_input(x, weights, ids, self._names, self._fillers)
        return self.kernel(x, weights, ids, None)

    def warm_up_rows(self, topk: int, max_rows: int, num_ranks: int) -> list[int]:
        """Only the kernel knows where it changes variants, so these are all that a step can give
        it. The largest is first, to size its workspace."""
        counts = row_counts(num_ranks, max_rows // num_ranks, self.chunk_rows)
        return counts if self.warms_up else counts[:1]

    def _run_chunk(
        self, x: Tensor, scales: Scales, weights: Tensor, ids: Tensor, out: Tensor
    ) -> None:
        needs = self.needs
        if scales is not None and x.dtype != needs.fp8_input:
            x, scales = dequantize(x, scales, ids, out), None  # `out` is free until the end
        given = (x, weights, ids)
        if needs.mixes_rows or needs.local_ids or not needs.takes_masked:
            given = screen_input(*given, self._names, self._fillers)
        # Kernels leave anything in a dead row, and `collective` and the metrics read every row.
        keep_live_rows(self.kernel(*given, scales).contiguous(), ids, self._names, out)

    @cached_property
    def _names(self) -> Tensor:
        own = self.needs.local_ids
        names = [place if own or place < 0 else e for e, place in enumerate(self.places())]
        return torch.tensor(names, dtype=torch.int32, device=self.device)

    @cached_property
    def _fillers(self) -> Tensor:
        """Another rank's experts cost nothing, and every kernel that has a map skips them. They
        differ from slot to slot where they can, as some kernels keep one weight for each id."""
        others = [expert for expert, place in enumerate(self.places()) if place < 0]
        if self.needs.local_ids or not others:
            masks = self.needs.takes_masked and not self.needs.local_ids
            others = [-1] if masks else list(range(self.traits.num_local))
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

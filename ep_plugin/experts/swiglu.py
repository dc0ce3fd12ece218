"""One rank's experts of one layer."""

from dataclasses import dataclass
from math import floor
from numbers import Real

import torch
from torch import Tensor

from ep_plugin import reference
from ep_plugin.experts import q8, routes, tiled, wgmma
from ep_plugin.experts.matrix import ExpertMatrix
from ep_plugin.experts.tilings import LIMITS, Tiling, Tuned, choose_tilings
from ep_plugin.metrics.routes import ROUTES, Route
from ep_plugin.ops.fp8 import dequantize_wire
from ep_plugin.ops.pairs import sum_pairs
from ep_plugin.ops.timers import UNTIMED, Span
from ep_plugin.ops.wgmma import FEW_PAIRS

SCRATCH_BYTES = 1536 << 20  # a larger call is worked through in chunks


@dataclass(frozen=True)
class Experts:
    gate: ExpertMatrix
    up: ExpertMatrix
    down: ExpertMatrix
    expert_map: Tensor | None = None  # int32 [global experts]: the local place, or -1
    swiglu_limit: float | None = None
    grouped_mmid: routes.Setting = "auto"
    tuned: tuple[Tuned, ...] = ()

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

    def held(self) -> list[int]:
        """The global ids of these experts. It waits for the device."""
        places = range(self.num_global) if self.expert_map is None else self.expert_map.tolist()
        return [expert for expert, place in enumerate(places) if place >= 0]

    @property
    def format(self) -> str:
        """As a profile names it: such as "dense" or, where they differ, "q4_k+q8_0"."""
        return "+".join(dict.fromkeys(m.format for m in (self.gate, self.up, self.down)))

    def route(self, batch: routes.Batch, dtype: torch.dtype) -> Route:
        formats = [matrix.format for matrix in (self.gate, self.up, self.down)]
        fits = wgmma.fits(self, dtype)
        return routes.choose_route(self.gate.device_info, formats, batch, self.grouped_mmid, fits)

    def tilings(self, batch: routes.Batch, dtype: torch.dtype) -> tuple[Tiling, Tiling]:
        """Of gate with up and of down, where the Triton kernels run."""
        for tuned in self.tuned:
            if tuned.min_rows <= batch.tokens <= tuned.max_rows:
                return tuned.gate_up, tuned.down
        return choose_tilings((self.gate, self.up, self.down), dtype, batch.pairs_per_expert)

    @property
    def input_encoding(self) -> torch.dtype | None:
        """The FP8 that these experts quantize their input to, if they do."""
        return self.gate.data.dtype if self.gate.format == self.up.format == "fp8_block" else None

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
        if topk_ids.numel() == 0:
            out.zero_()
            return
        batch = routes.Batch(len(x), topk_ids.shape[1], self.num_global)
        route = self.route(batch, out.dtype)
        routes.record(route)
        placement = (self.expert_map, self.gate.num_experts)
        if route.name == "reference":
            with span.around_experts(topk_ids, *placement, out):
                if x_scales is not None:
                    x = reference.dequantize_fp8(x, x_scales).to(out.dtype)
                out.copy_(self.in_plain_torch(x, topk_weights, topk_ids))
            span.count_on_host(route)
            return

        chunk = self._chunk_rows(out.itemsize, batch.topk)
        for start in range(0, len(x), chunk):
            rows = slice(start, start + chunk)
            opening = span if start == 0 else UNTIMED
            tokens, routing = x[rows], (topk_weights[rows], topk_ids[rows])
            scales = None if x_scales is None else x_scales[rows]
            if scales is not None and x.dtype != self.input_encoding:
                tokens = torch.empty_like(tokens, dtype=out.dtype)
                dequantize_wire(
                    x[rows], scales, topk_ids[rows], tokens, opening.counters, opening.place
                )
                scales, opening = None, UNTIMED
            weights = None  # that the pairs still lack
            if route.name == "wgmma":
                weights = routing[0]
                pairs = wgmma.unweighted_pairs(self, tokens, scales, routing[1], batch, opening)
            elif q8.runs(route, self.gate.device_info):
                pairs = q8.weighted_pairs(self, tokens, *routing, route.name, opening)
            else:
                pairs = tiled.weighted_pairs(
                    self, tokens, scales, *routing, out.dtype, batch, opening
                )
            ending = ROUTES.index(route) if start + chunk >= len(x) else -1
            sum_pairs(
                *pairs,
                out[rows],
                span.counters,
                span.place,
                routing[1],
                *placement,
                ending,
                weights,
            )
            del pairs, tokens  # before the next chunk's are allocated

    def in_plain_torch(self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        routing = (topk_weights, topk_ids, self.expert_map)
        return reference.fused_moe(x, self.gate, self.up, self.down, *routing, self.swiglu_limit)

    def _chunk_rows(self, itemsize: int, topk: int) -> int:
        """A power of two, at least 16, so that every chunk is aligned as the first one is."""
        inner, hidden = self.gate.rows, self.gate.cols
        row_bytes = topk * (hidden * itemsize + 2 * inner * itemsize) + 2 * hidden * itemsize
        return max(16, 1 << (SCRATCH_BYTES // row_bytes).bit_length() >> 1)

    def compile(
        self,
        dtype: torch.dtype,
        topk: int,
        max_rows: int,
        buffers: tuple[Tensor, Tensor, Tensor | None] | None = None,
    ) -> None:
        """Compiles and loads every kernel that a call with up to `max_rows` rows can reach.

        On ROCm, Triton has a variant for views of 2 GiB or more of storage. So a caller whose x,
        weights and scales will be views passes those `buffers`, which are neither read nor changed.
        """
        device = self.gate.data.device
        if device.type != "cuda":
            return
        for rows in token_counts_for_every_kernel(topk, self.num_global, max_rows):
            if buffers is None:
                x = torch.zeros((rows, self.gate.cols), dtype=dtype, device=device)
                weights = torch.zeros((rows, topk), dtype=torch.float32, device=device)
                scales = None
            else:
                x, weights = buffers[0][:rows], buffers[1][:rows]
                scales = None if buffers[2] is None else buffers[2][:rows]
            ids = torch.full((rows, topk), -1, dtype=torch.int32, device=device)
            self.run(x, weights, ids, torch.empty_like(x, dtype=dtype), UNTIMED, scales)
        torch.cuda.current_stream(device).synchronize()


def token_counts_for_every_kernel(topk: int, num_experts: int, max_tokens: int) -> list[int]:
    """The fewest tokens past each limit at which the route or the tiling can change."""
    limits = (*LIMITS[:-1], *wgmma.LIMITS, *routes.MMA_LIMITS, *routes.TRITON_LIMITS)
    counts = {floor(limit * num_experts / topk) + 1 for limit in limits}
    counts |= {1, 2, routes.DECODE_TOKENS + 1, FEW_PAIRS // topk + 1}
    return sorted(count for count in counts if count <= max_tokens)

"""One rank's experts of one layer."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from ep_plugin import reference
from ep_plugin.experts import backends, routes
from ep_plugin.experts.backends import Backend, Batch, Problem, token_counts_for_every_kernel
from ep_plugin.experts.operands import SCRATCH_BYTES, Chunk, SwigluWeights
from ep_plugin.experts.traits import AnyExperts, Scales, Traits
from ep_plugin.metrics.routes import ROUTES, Route
from ep_plugin.ops.pairs import Homes
from ep_plugin.ops.timers import UNTIMED, Span
from ep_plugin.ops.wire import dequantize_wire
from ep_plugin.tuning.settings import TileSpan
from ep_plugin.wording import NEUTRAL, Wording

# Of a row's L2 norm. BF16 costs about 0.005, and Q8_1 or FP8 activations about 0.02.
DENSE_TOLERANCE, QUANTIZED_TOLERANCE = 0.03, 0.08


class Experts(SwigluWeights, AnyExperts):
    """The plugin's own kernels."""

    @property
    def traits(self) -> Traits:
        gate, matrices = self.gate, (self.gate, self.up, self.down)
        quantized = any(matrix.weight_format.quantized for matrix in matrices)
        tolerance = QUANTIZED_TOLERANCE if quantized else DENSE_TOLERANCE
        return Traits(
            "plugin", gate.data.device, self.num_global, gate.num_experts, gate.cols, gate.rows,
            self._input_encoding, self.format, tolerance,
            (*((m.format, m.wgmma_variant) for m in matrices), self.swiglu_limit is None),
        )  # fmt: skip

    @property
    def _input_encoding(self) -> torch.dtype | None:
        return self.up.input_encoding and self.gate.input_encoding

    def choose(self, batch: Batch, dtype: torch.dtype) -> tuple[Backend, Route]:
        return backends.choose(self._problem(dtype), batch)

    def fuses_shared(self, sizes: Sequence[int], topk: int, dtype: torch.dtype) -> bool:
        """Whether calls of these sizes run the shared expert inside the others' matmuls."""
        backends = (self.choose(Batch(size, topk, self.num_global), dtype)[0] for size in sizes)
        return all(backend.takes_shared(self._problem(dtype)) for backend in backends)

    def why_no_tiles(self, dtype: torch.dtype, wording: Wording = NEUTRAL) -> str | None:
        return backends.why_no_tiles(self._problem(dtype))

    def with_tiles(self, spans: Sequence[TileSpan]) -> Self:
        return replace(self, tuned=tuple(spans))

    def takes_homes(self, dtype: torch.dtype) -> bool:
        prefill = Batch(self.num_global << 10, 1, self.num_global)
        return self.shared is None and self.choose(prefill, dtype)[0].takes_homes

    def with_homes(self, homes: Homes) -> Self:
        return replace(self, homes=homes)

    def _problem(self, dtype: torch.dtype) -> Problem:
        gate, shared, kind = self.gate, self.shared, _kind(self, dtype)
        formats, fits, _ = kind
        return Problem(
            gate.device_info, formats, gate.cols, gate.rows, str(dtype).removeprefix("torch."),
            self.grouped_mmid, fits, has_homes=self.homes is not None,
            shared_inner=shared.gate.rows if shared and _kind(shared, dtype) == kind else 0,
        )  # fmt: skip

    def run(
        self, x: Tensor, weights: Tensor, ids: Tensor, out: Tensor, span: Span, scales: Scales
    ) -> None:
        if ids.numel() == 0:
            out.zero_()
            return
        count, topk = ids.shape
        batch = Batch(count, topk, self.num_global, scales is not None)
        problem = self._problem(out.dtype)
        backend, route = backends.choose(problem, batch)
        if self.shared is not None and not backend.takes_shared(problem):
            of_shared, shared = torch.empty_like(out), Experts(**vars(self.shared))
            shared.run(x, *self.shared_routing(ids), of_shared, UNTIMED, scales)
            replace(self, shared=None).run(x, weights, ids, out, span, scales)
            out += of_shared
            return
        routes.record(route)
        if not backend.measures_itself:
            with span.around_experts(ids, self.expert_map, self.gate.num_experts, out):
                if scales is not None:
                    x = reference.dequantize(x, scales).to(out.dtype)
                backend.run(self, Chunk(x, None, weights, ids, out), batch)
            span.count_route(route)
            return

        widens = scales is not None and x.dtype != self._input_encoding
        copy_bytes = widens * problem.hidden * out.itemsize
        fitting = SCRATCH_BYTES // (copy_bytes + backend.token_bytes(problem, topk, out.itemsize))
        # A power of two, at least 16, so that every chunk is aligned as the first one is.
        step = max(16, 1 << fitting.bit_length() >> 1)
        room = SCRATCH_BYTES - step * copy_bytes
        for start in range(0, count, step):
            rows = None if count <= step else slice(start, start + step)
            opening = span if start == 0 else UNTIMED
            tokens, some_ids = _cut(x, rows), _cut(ids, rows)
            factors = None if scales is None else _cut(scales, rows)
            if factors is not None and widens:
                codes, tokens = tokens, out.new_empty((len(tokens), problem.hidden))
                dequantize_wire(codes, factors, some_ids, tokens, opening.counters, opening.place)
                factors, opening = None, UNTIMED
            ending = ROUTES.index(route) if start + step >= count else -1
            own = (tokens, factors, _cut(weights, rows), some_ids, _cut(out, rows))
            homes = self.homes and self.homes._replace(first=start)
            backend.run(self, Chunk(*own, opening, span, ending, homes, room), batch)
            del own, tokens  # before the next chunk's are allocated

    def warm_up_rows(self, topk: int, max_rows: int, num_ranks: int) -> list[int]:
        return token_counts_for_every_kernel(topk, self.num_global, max_rows)


def _kind(weights: SwigluWeights, dtype: torch.dtype) -> tuple[tuple[str, ...], bool, object]:
    gate, up, down = weights.gate, weights.up, weights.down
    fits = gate.is_aligned and up.is_aligned and down.is_aligned
    variant = gate.wgmma_variant
    fits = fits and variant[0] == dtype and variant == up.wgmma_variant == down.wgmma_variant
    return (gate.format, up.format, down.format), fits, (variant, weights.swiglu_limit)


def _cut(tensor: Tensor, rows: slice | None) -> Tensor:
    """Most calls are one chunk, and each view costs the host microseconds."""
    return tensor if rows is None else tensor[rows]

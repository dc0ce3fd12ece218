"""The check against FP32, which a kernel passes before it is timed."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ep_plugin import reference
from ep_plugin.errors import RunError
from ep_plugin.experts.operands import SwigluWeights
from ep_plugin.experts.swiglu import Experts
from ep_plugin.experts.timing import Inputs, Layer
from ep_plugin.tools.bench.experts.weights import Share

MAX_ROWS = 512

# Relative L2, by what the kernels round the activations to: FP8 alone costs about 0.04, and Q8_1
# 0.013. A baseline may round them for any quantized weights, as AITER does for MXFP4.
TOLERANCES = {None: 0.01, "fp8": 0.06, "q8_1": 0.02}
BASELINE_TOLERANCES = {None: 0.06, "fp8": 0.06, "q8_1": 0.1}

# Over fewer values after SwiGLU than this, as in a toy model, rounding does not average out.
_ENOUGH_VALUES = 2048


class Exact:
    """The FP32 result of the batch with the most work, for rows spread over all of it."""

    def __init__(self, share: Share, experts: Experts, batches: Sequence[Inputs]) -> None:
        self._format, held = share.formats[0], share.held
        self.batch = batch = max(batches, key=lambda batch: int(batch.live(held).sum()))
        live = batch.live(held)
        rows = live.any(1).nonzero().flatten()
        idle = (~live.any(1)).nonzero().flatten()[:8]
        self._rows = rows = torch.cat([rows[:: len(rows) // MAX_ROWS + 1], idle])
        values = int(live.sum()) * share.model.intermediate
        self._slack = min(2.0, max(1.0, _ENOUGH_VALUES / max(1, values)))

        x, weights = batch.x.float()[rows], batch.weights[rows]
        if batch.scales is not None:
            x = reference.dequantize_fp8(x, batch.scales[rows])
        self._wanted = torch.zeros_like(x)
        work = reference.pairs_by_expert(batch.ids[rows], experts.expert_map, len(held))
        for expert, tokens, slots in work:
            result = _result(experts, expert, x[tokens])
            self._wanted.index_add_(0, tokens, result * weights[tokens, slots, None])
        if experts.shared is not None:
            self._wanted += _result(experts.shared, 0, x)

    def check(self, what: str, layer: Layer) -> float:
        """The layer's error, or a RunError."""
        error, problem = self.judge(layer)
        if problem:
            raise wrong(what, problem)
        return error

    def judge(self, layer: Layer, baseline: bool = False) -> tuple[float, str | None]:
        """The layer's error, and what to say if that is too large."""
        tolerances = BASELINE_TOLERANCES if baseline and self._format.quantized else TOLERANCES
        activations = "fp8" if self._format.allows_fp8 else self._format.activations
        limit = self._slack * tolerances[activations]
        got = layer(self.batch)
        distance = (got[self._rows].float() - self._wanted).norm()
        error = float(distance / self._wanted.norm().clamp(min=1e-30))
        if not got.isfinite().all():
            error = float("nan")
        if error <= limit:
            return error, None
        return error, f"is off FP32 by {error:.3g}, where {limit:g} is allowed, so it was not timed"


def _result(experts: SwigluWeights, expert: int, x: Tensor) -> Tensor:
    gate, up = (x @ matrix.dequantize(expert).T for matrix in (experts.gate, experts.up))
    return reference.swiglu(gate, up, None) @ experts.down.dequantize(expert).T


def wrong(what: str, problem: str) -> RunError:
    return RunError(f"{what} {problem}. Please report this, with `ep-plugin report`'s file.")

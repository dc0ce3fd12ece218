"""One rank's experts of one layer."""

from dataclasses import dataclass
from numbers import Real

import torch
from torch import Tensor

from ep_plugin import reference
from ep_plugin.experts import grouped
from ep_plugin.experts.matrix import ExpertMatrix
from ep_plugin.experts.tilings import token_counts_for_every_tiling
from ep_plugin.ops.timers import UNTIMED, Span


@dataclass(frozen=True)
class Experts:
    gate: ExpertMatrix
    up: ExpertMatrix
    down: ExpertMatrix
    expert_map: Tensor | None = None  # int32 [global experts]: the local place, or -1
    swiglu_limit: float | None = None

    def __post_init__(self) -> None:
        experts, inner, hidden = self.gate.data.shape
        device = self.gate.data.device
        for name, matrix, shape in (
            ("up", self.up, [experts, inner, hidden]),
            ("down", self.down, [experts, hidden, inner]),
        ):
            if list(matrix.data.shape) != shape or matrix.data.device != device:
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

    def run(
        self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, out: Tensor, span: Span
    ) -> None:
        """Writes every row of `out`. All are contiguous; weights are FP32 and ids int32."""
        if topk_ids.numel() == 0:
            out.zero_()
        elif grouped.runs_on(x):
            grouped.fused_moe(self, x, topk_weights, topk_ids, out, span)
        else:
            with span.around():
                matrices, routing = (self.gate, self.up, self.down), (topk_weights, topk_ids)
                out.copy_(
                    reference.fused_moe(x, *matrices, *routing, self.expert_map, self.swiglu_limit)
                )

    def compile(
        self,
        dtype: torch.dtype,
        topk: int,
        max_rows: int,
        buffers: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        """Compiles and loads every kernel that a call with up to `max_rows` rows can reach.

        On ROCm, Triton has a variant for views of 2 GiB or more of storage. So a caller whose x and
        weights will be views passes those `buffers`; their contents are neither used nor changed.
        """
        device = self.gate.data.device
        if device.type != "cuda":
            return
        for rows in token_counts_for_every_tiling(topk, self.num_global, max_rows):
            x = torch.zeros((rows, self.gate.cols), dtype=dtype, device=device)
            weights = torch.zeros((rows, topk), dtype=torch.float32, device=device)
            if buffers is not None:
                x, weights = (buffer[:rows] for buffer in buffers)
            ids = torch.full((rows, topk), -1, dtype=torch.int32, device=device)
            self.run(x, weights, ids, torch.empty_like(x), UNTIMED)
        torch.cuda.current_stream(device).synchronize()

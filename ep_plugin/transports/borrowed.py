"""The engine's own all-gather and reduce-scatter, around experts that are the plugin's."""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor

from ep_plugin.ops.timers import UNTIMED, Span
from ep_plugin.transports.base import Delivery, Shape, Step, Transport
from ep_plugin.transports.progress import PhaseTracker

Gather = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]  # x, weights and ids


class BorrowedTransport(Transport):
    name = "allgather_reducescatter"
    progress: PhaseTracker

    def __init__(
        self,
        shape: Shape,
        device: torch.device,
        gather: Gather,
        scatter: Callable[[Tensor], Tensor],
    ) -> None:
        super().__init__(shape)
        self._gather, self._scatter = gather, scatter
        self.progress = PhaseTracker(device)

    def dispatch(
        self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, step: Step, span: Span = UNTIMED
    ) -> Delivery:
        with self.progress.inside("dispatch", step.layer, span):
            rows, weights, ids = self._gather(x, topk_weights, topk_ids)
        return Delivery(rows, weights, ids, torch.empty_like(rows), step, len(x), handle=topk_ids)

    def combine(self, delivery: Delivery, span: Span = UNTIMED) -> Tensor:
        with self.progress.inside("combine", delivery.step.layer, span):
            out = self._scatter(delivery.results)
        shape, rows = self.shape, len(delivery.x) - delivery.num_tokens
        span.end_layer(cast(Tensor, delivery.handle), shape.num_experts, out, shape.traffic(rows))
        return out

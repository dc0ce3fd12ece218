"""No communication: every token that this rank's experts need is here already."""

import torch
from torch import Tensor

from ep_plugin.ops.timers import UNTIMED, Span
from ep_plugin.transports.base import Delivery, Step, Transport


class LocalTransport(Transport):
    name = "local"
    timed_phases = ("experts",)

    def dispatch(
        self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, step: Step, span: Span = UNTIMED
    ) -> Delivery:
        return Delivery(x, topk_weights, topk_ids, torch.empty_like(x), step, len(x))

    def combine(self, delivery: Delivery, span: Span = UNTIMED) -> Tensor:
        return delivery.results

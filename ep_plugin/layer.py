"""The routed part of one MoE layer: dispatch, experts, combine."""

from dataclasses import dataclass
from functools import partial

from torch import Tensor

from ep_plugin.experts.tilings import Tuned
from ep_plugin.experts.traits import AnyExperts
from ep_plugin.ops.timers import Timers
from ep_plugin.transports import Step, Transport


@dataclass(frozen=True)
class RoutedLayer:
    """Shared experts and the routed scaling factor are the engine's, and are not applied here."""

    index: int
    transport: Transport
    timers: Timers
    tuned: tuple[Tuned, ...] = ()  # the profile's tiles, for the experts that it is called with

    def __call__(
        self, experts: AnyExperts, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, bound: int
    ) -> Tensor:
        """x [T, hidden], FP32 weights and int32 global ids [T, k] -> [T, hidden].

        `bound` is the largest T of any rank in this step. Every rank calls this with the same
        bound, also one that has no token.
        """
        step, alone = Step(self.index, bound), "dispatch" not in self.transport.timed_phases
        span = partial(self.timers.span, bound=bound, layer=self.index, alone=alone)
        delivery = self.transport.dispatch(x, topk_weights, topk_ids, step, span("dispatch"))
        experts.run(
            delivery.x,
            delivery.topk_weights,
            delivery.topk_ids,
            delivery.results,
            span("experts"),
            delivery.scales,
        )
        return self.transport.combine(delivery, span("combine"))

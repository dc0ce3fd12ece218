"""The routed part of one MoE layer: dispatch, experts, combine."""

from dataclasses import dataclass

from torch import Tensor

from ep_plugin.abi import Phase
from ep_plugin.experts.traits import AnyExperts
from ep_plugin.ops.timers import Span, Timers
from ep_plugin.transports.base import Step, Transport
from ep_plugin.tuning.settings import TileSpan


@dataclass(frozen=True)
class RoutedLayer:
    """Shared experts and the routed scaling factor are the engine's, and are not applied here."""

    index: int
    transport: Transport
    timers: Timers
    tuned: tuple[TileSpan, ...] = ()  # the profile's tiles, for the experts that it is called with
    overlap_from: int | None = None  # from this bound on, the experts send their results back

    def __call__(
        self, experts: AnyExperts, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, bound: int
    ) -> Tensor:
        """x [T, hidden], FP32 weights and int32 global ids [T, k] -> [T, hidden].

        `bound` is the largest T of any rank in this step. Every rank calls this with the same
        bound, also one that has no token.
        """
        overlaps = self.overlap_from is not None and bound >= self.overlap_from
        step, transport = Step(self.index, bound, overlaps), self.transport
        got = transport.dispatch(x, topk_weights, topk_ids, step, self.span("dispatch", step))
        span = self.span("experts", step)
        if got.homes is not None:
            experts = experts.with_homes(got.homes)
        experts.run(got.x, got.topk_weights, got.topk_ids, got.results, span, got.scales)
        return transport.combine(got, self.span("combine", step))

    def span(self, phase: Phase, step: Step) -> Span:
        alone = "dispatch" not in self.transport.timed_phases
        return self.timers.span(phase, step.bound, step.layer, alone)

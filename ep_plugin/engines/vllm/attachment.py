"""Joins one of vLLM's layers to the worker's transport, whoever's experts it has."""

from typing import Any

from torch import Tensor
from vllm.distributed.eplb.eplb_state import EplbState
from vllm.forward_context import get_forward_context

from ep_plugin.engines.vllm.overlap import overlap_at_every_size
from ep_plugin.engines.vllm.padding import Padding, is_draft
from ep_plugin.engines.vllm.runtime import Runtime
from ep_plugin.experts.tilings import Tuned
from ep_plugin.experts.traits import AnyExperts
from ep_plugin.layer import RoutedLayer
from ep_plugin.options import Options


class Attachment:
    _routed: RoutedLayer  # once it is open

    def __init__(self, config: Any, options: Options, moe: Any) -> None:
        self._runtime = Runtime.of(config, options)
        self._runners = config.compilation_config.static_forward_context
        self._config, self._moe = config, moe
        self.dispatches: bool = moe.moe_parallel_config.use_all2all_kernels
        self._runtime.check_profile(self.dispatches)
        # The logical expert that each physical one is loaded with.
        self.initial_experts: list[int] = EplbState.build_initial_global_physical_to_logical_map(
            moe.num_logical_experts, moe.num_experts - moe.num_logical_experts
        )

    def router_masks_padding(self, layer: Any) -> bool:
        """The routers of the CPU and of AITER send padding to experts, as if it were tokens."""
        return bool(self._runners[layer.layer_name].router.masks_padding)

    def open(
        self, layer: Any, experts: AnyExperts, weights: str, reason: str = ""
    ) -> tuple[Tuned, ...]:
        """Once the weights are loaded. Gives the profile's tilings for these experts."""
        self._routed, tuned = self._runtime.add_layer(
            layer.layer_name, self._moe, experts, self.dispatches, weights, reason
        )
        self._padding = Padding(
            router_masks=self.router_masks_padding(layer),
            in_draft=is_draft(self._config, layer.layer_name),
            shares=self._moe.sp_size,
            engine=self._moe.dp_rank,
        )
        if self.dispatches:
            overlap_at_every_size(self._runners[layer.layer_name].shared_experts)
        return tuned

    def run(self, experts: AnyExperts, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        """The runner applies the shared experts and the routed scaling factor."""
        self._runtime.health.note_layer()
        bound = len(x)
        if self.dispatches:
            # These sizes are the same on all ranks, and already divided under sequence parallelism.
            bound = max(get_forward_context().dp_metadata.get_chunk_sizes_across_dp_rank())
        return self._routed(
            experts,
            x.contiguous(),
            topk_weights.float().contiguous(),
            self._padding.mask(x, topk_ids.int()).contiguous(),
            bound,
        )

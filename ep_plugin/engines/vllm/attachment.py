"""Joins one of vLLM's layers to the worker's transport, whoever's experts it has."""

import logging
from dataclasses import replace
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from vllm import envs
from vllm.config import VllmConfig
from vllm.distributed import get_ep_group
from vllm.distributed.eplb.eplb_state import EplbState
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig

from ep_plugin.engines.stacked import Stacked
from ep_plugin.engines.vllm import patches
from ep_plugin.engines.vllm.block import Block
from ep_plugin.engines.vllm.layers import capacity_of, layer_index, shape_of
from ep_plugin.engines.vllm.padding import Padding, building_a_draft, have_padding_marked
from ep_plugin.engines.vllm.worker import state_of
from ep_plugin.experts.swiglu import Experts
from ep_plugin.experts.traits import AnyExperts
from ep_plugin.layer import RoutedLayer
from ep_plugin.options import Options
from ep_plugin.runtime.description import Borrowed, LayerSpec
from ep_plugin.tuning.settings import TileSpan

logger = logging.getLogger(__name__)


class Attachment:
    _routed: RoutedLayer  # once it is open

    def __init__(self, config: VllmConfig, options: Options, moe: FusedMoEConfig) -> None:
        self._state = state_of(config)
        self._runtime = self._state.runtime(options)
        self._runners = config.compilation_config.static_forward_context
        self._config, self._moe = config, moe
        self._why_gathered = self._state.why_vllm_gathers(options)
        self.dispatches = moe.moe_parallel_config.use_all2all_kernels and not self._why_gathered
        # How many TP ranks bring the same tokens: all of an engine's, unless the model asks for
        # sequence parallelism. Each then dispatches a share, and vLLM's all-reduce joins them.
        self._twins: int = moe.ep_size // (moe.dp_size * moe.sp_size) if self.dispatches else 1
        self.output_is_reduced = self.dispatches and self._twins == 1
        self._in_draft = building_a_draft.get()
        if not self._state.keeps_layers:
            have_padding_marked()
        # The logical expert that each physical one is loaded with.
        self.initial_experts: list[int] = EplbState.build_initial_global_physical_to_logical_map(
            moe.num_logical_experts, moe.num_experts - moe.num_logical_experts
        )

    def is_balanced(self, layer: Any) -> bool:
        """Whether EPLB has taken the layer over. It does so after the load, and not for every
        draft."""
        runner = self._runners.get(layer.layer_name)
        state = runner and runner.router.eplb_state
        return state is not None and state.logical_to_physical_map is not None

    def places_of(self, layer: Any, expert: int) -> list[int]:
        """The physical experts, on any rank, that hold a logical one now. Some of vLLM's loaders
        name an expert again by each redundant place that it had at first, and those ids have none:
        a reload counts what it copies, and would take the layer to be complete too early."""
        if self._moe.num_logical_experts <= expert < self._moe.num_experts:
            return []
        if self.is_balanced(layer):
            table = self._runners[layer.layer_name].router.eplb_state.logical_to_physical_map
            return [place for place in table[expert].tolist() if place >= 0]
        first = self._moe.num_logical_experts
        copies = enumerate(self.initial_experts[first:], first)
        return [expert, *(place for place, held in copies if held == expert)]

    def move_without_nixl(self) -> None:
        """For layers that give EPLB the same memory more than once. NIXL can reject a peer that has
        registered a range twice, and frees it twice (github.com/ai-dynamo/nixl/issues/1792)."""
        balancing = self._config.parallel_config.eplb_config
        if balancing.communicator == "nixl":
            balancing.communicator = "torch_gloo"
            logger.warning(
                "ep-plugin: EPLB moves experts with torch_gloo, because NIXL cannot register the "
                "layers of a GGUF whose formats differ."
            )

    def router_masks_padding(self, layer: Any) -> bool:
        """The routers of the CPU and of AITER send padding to experts, as if it were tokens."""
        return bool(self._runners[layer.layer_name].router.masks_padding)

    def open(
        self, layer: Any, experts: AnyExperts, weights: str, reason: str = ""
    ) -> tuple[TileSpan, ...]:
        """Once the weights are loaded. Gives the profile's tilings for these experts."""
        moe, borrowed = self._moe, None
        if self._why_gathered:
            group, split = get_ep_group(), {"is_sequence_parallel": moe.is_sequence_parallel}
            collectives = (partial(group.dispatch, **split), partial(group.combine, **split))
            borrowed = Borrowed(*collectives, self._why_gathered)
        shape = shape_of(moe, capacity_of(moe, self.dispatches, bool(self._why_gathered)))
        spec = LayerSpec(layer_index(layer), shape, self.dispatches, weights, reason, borrowed)
        if layer.trial is not None and layer.trial.verdict.ours:
            spec = replace(spec, reason=layer.trial.verdict.reason, probation=layer.trial.probation)
        self._routed = self._runtime.add_layer(spec, experts)
        self._state.note_open_layer()
        self._padding = Padding(
            router_masks=self.router_masks_padding(layer),
            in_draft=self._in_draft,
            shares=self._moe.sp_size,
            engine=self._moe.dp_rank,
        )
        shared = self._runners[layer.layer_name].shared_experts
        chosen = envs.is_set("VLLM_SHARED_EXPERTS_STREAM_TOKEN_THRESHOLD")
        if self.dispatches and shared is not None and not chosen:
            # As for a step of no tokens, so that vLLM's other reasons not to overlap still count.
            patches.SHARED_EXPERTS_ORDER.wrap(lambda stock, x: stock(x[:0]), shared)
        return self._routed.tuned

    def take_block(self, layer: Any, experts: Experts, stacked: Stacked | None) -> Block:
        block = Block(self._config, self._runners[layer.layer_name], stacked, self._runtime)
        block.take_over(experts, is_alone=not (self.dispatches or self._why_gathered))
        return block

    def run(self, experts: AnyExperts, x: Tensor, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
        """The runner applies the shared experts and the routed factor, unless a Block has them."""
        self._runtime.activity.note_work()
        bound = len(x)
        if self.dispatches or self._why_gathered:
            # These sizes are the same on all ranks, and already divided under sequence parallelism.
            bound = max(get_forward_context().dp_metadata.get_chunk_sizes_across_dp_rank())
        ids = self._padding.mask(x, topk_ids.int())
        batch = (x.contiguous(), topk_weights.float().contiguous(), ids.contiguous())
        if self._twins == 1:
            return self._routed(experts, *batch, bound)
        share = -(-len(x) // self._twins)
        start = min(self._moe.ep_rank % self._twins * share, len(x))
        x_own, weights_own, ids_own = (tensor[start : start + share] for tensor in batch)
        out = self._routed(experts, x_own, weights_own, ids_own, -(-bound // self._twins))
        return F.pad(out, (0, 0, start, len(x) - start - len(out)))

"""The layer that vLLM builds in place of its own."""

import copy
from collections.abc import Iterable
from functools import partial
from typing import Any

from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import routed_experts as stock

from ep_plugin.engines.vllm import parts, support
from ep_plugin.engines.vllm.attachment import Attachment
from ep_plugin.engines.vllm.compatibility import GGUF_FORMAT
from ep_plugin.engines.vllm.converted import ConvertedMethod
from ep_plugin.engines.vllm.engine_experts import EngineLayer
from ep_plugin.engines.vllm.formats import choose_experts
from ep_plugin.engines.vllm.kept import Kept
from ep_plugin.engines.vllm.method import PluginMethod
from ep_plugin.engines.vllm.schemes import Scheme
from ep_plugin.engines.vllm.tensors import TensorMethod
from ep_plugin.engines.vllm.worker import state_of
from ep_plugin.options import Options
from ep_plugin.runtime.flag import read_options
from ep_plugin.runtime.trial.chooser import Choice


class _Place(int):
    """A physical expert's id. The plain ids that vLLM's loaders give name logical experts."""


class RoutedExperts(stock.RoutedExperts):
    """It keeps the name of vLLM's class, because some quantization configurations match on it."""

    _attachment: Attachment | None = None  # unless the flag is off, or the layer is kept
    why_kept: str | None = None
    trial: Choice | None = None  # if one chose whose kernels run
    _engine: EngineLayer | None = None  # if the kernels are vLLM's
    writes = 0  # of weights, since EPLB took the layer over
    loads_stacks = False  # whether the model's loader picks this rank's experts by itself

    def _get_quant_method(self, prefix: str, quant_config: Any, moe_config: Any) -> Any:
        config = get_current_vllm_config()
        options = read_options(config.additional_config)
        stock_method = partial(super()._get_quant_method, prefix, quant_config, moe_config)
        if options is None:  # a later engine in the same process
            return stock_method()
        support.check_placement(config, self, moe_config)
        fused = self.expert_map_manager.num_fused_shared_experts
        kept = parts.why_model_is_kept(config, options) or parts.why_layer_is_kept(
            moe_config, fused
        )
        if quant_config is not None and quant_config.get_name() == GGUF_FORMAT:
            support.check_gguf(config, options, self, moe_config, kept)
            method = quant_config.experts_method(config, options, moe_config, prefix)
        else:
            choice = kept or choose_experts(config, options, self, prefix, quant_config, moe_config)
            if isinstance(choice, str):
                gathers = not kept and state_of(config).why_vllm_gathers(options) is not None
                if kept or not parts.wraps_vllms_experts(config, gathers):
                    self.why_kept = choice
                    return stock_method()
                self._engine = EngineLayer(config, options, moe_config, choice, stock_method)
                self._attachment = self._engine.attachment
                return self._engine.method
            if isinstance(choice, Scheme):
                method = ConvertedMethod(config, options, moe_config, choice)
            else:
                method = TensorMethod(config, options, moe_config, choice)
        self._attachment = method.attachment
        return method

    def give_back(self, config: Any, options: Options, reason: str) -> None:
        """For kernels that turn out, once they are built, not to fit behind our transport."""
        self._engine = self._attachment = None
        Kept(config, options, self, reason).open(self)

    def forward_modular(
        self,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any = None,
        shared_experts_input: Tensor | None = None,
    ) -> Any:
        if self._engine is not None:
            return self._engine(x, topk_weights, topk_ids)
        shared = (shared_experts, shared_experts_input)
        return super().forward_modular(x, topk_weights, topk_ids, *shared)

    def weight_loader(
        self,
        param: Any,
        loaded_weight: Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
        return_success: bool = False,
    ) -> bool | None:
        """Fills the places that hold this expert now, however many there are on this rank."""
        if self._attachment is None or not self.moe_config.moe_parallel_config.enable_eplb:
            places = [expert_id]
        else:
            is_stack = loaded_weight.ndim == 3  # all of this rank's experts, as first placed
            self.loads_stacks |= is_stack
            if self._attachment.is_balanced(self):
                if is_stack:
                    what = f"loading {weight_name} for all of a rank's experts at once, while EPLB"
                    raise support.unsupported(f"{what} moves them,", "Remove --enable-eplb")
                self.writes += 1
            places = [expert_id] if is_stack else self._attachment.places_of(self, expert_id)
        layer = self
        if isinstance(self.quant_method, ConvertedMethod):  # the loader goes by the method's class
            layer = copy.copy(self)
            layer.quant_method = self.quant_method.scheme.method
            if weight_name.endswith("input_scale"):
                self._clear_input_scales(param, places)
        load = partial(stock.RoutedExperts.weight_loader, layer, param, loaded_weight, weight_name)
        loaded = [load(shard_id, _Place(place), True) for place in places]
        return any(loaded) if return_success else None

    weight_loader.supports_moe_loading = True  # type: ignore[attr-defined]

    def _clear_input_scales(self, param: Any, places: Iterable[int]) -> None:
        """The loader of compressed-tensors replaces only a 1. Our kernels read none of them."""
        for local in map(super()._map_global_expert_id_to_local_expert_id, places):
            if local >= 0:
                param.data[local].fill_(1)

    def _map_global_expert_id_to_local_expert_id(self, expert_id: int) -> int:
        """Loaders that quantize ask this first, and skip an expert for which it gives -1."""
        places = [expert_id]
        if self._attachment is not None and not isinstance(expert_id, _Place):
            places = self._attachment.places_of(self, expert_id)
        return max(map(super()._map_global_expert_id_to_local_expert_id, places), default=-1)

    def process_weights_after_loading(self) -> None:
        """vLLM calls this when a load or a reload has ended."""
        if self._engine is not None:
            self._engine.follow_parameters(self)
        elif isinstance(self.quant_method, PluginMethod):
            self.quant_method.take_block(self)

    def get_expert_weights(self) -> Iterable[Tensor]:
        weights, method = list(super().get_expert_weights()), self.quant_method
        if not isinstance(method, PluginMethod):
            return weights
        moved = method.pad_for_eplb(weights)
        if len(moved) > len(weights):
            method.attachment.move_without_nixl()
        return moved

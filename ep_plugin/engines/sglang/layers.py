"""Steps in as SGLang builds its MoE layers, and joins each to the runtime once it has weights."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.layers.dp_attention import get_dp_global_num_tokens
from sglang.srt.layers.moe.utils import is_draft_moe_model
from sglang.srt.runtime_context import (
    get_parallel,
    get_platform,
    get_schedule,
    max_prefill_buffer_tokens,
    process_model_config,
)
from torch import Tensor

from ep_plugin.engines.sglang import engine_experts, kept, patches
from ep_plugin.engines.sglang.division import Division
from ep_plugin.engines.sglang.method import PluginMethod, choose_format
from ep_plugin.engines.sglang.patches import SEAM
from ep_plugin.errors import LoadError
from ep_plugin.experts.traits import AnyExperts
from ep_plugin.formats import WeightFormat
from ep_plugin.layer import RoutedLayer
from ep_plugin.ops.device import describe
from ep_plugin.options import Options
from ep_plugin.runtime.description import LayerSpec
from ep_plugin.runtime.planning import ExpertSpec, why_unmeasured
from ep_plugin.runtime.runtime import Runtime
from ep_plugin.transports.base import Shape

# What DeepSeek's block gives its layer. Anything else might change what the experts compute.
_KNOWN_ARGUMENTS = {
    *("num_experts", "num_fused_shared_experts", "top_k", "hidden_size", "intermediate_size"),
    *("layer_id", "quant_config", "routed_scaling_factor", "routing_method_type", "swiglu_limit"),
    *("prefix", "uses_expert_location", "enable_qwen35_fp8_deferred_finalize"),
}


class Layers:
    def __init__(self, options: Options, division: Division) -> None:
        self._options, self._division = options, division
        self._reasons: dict[str, str] = {}  # for the layers, by name, whose format is not ours

    def install(self) -> None:
        patches.LAYER_INIT.wrap(self._build_layer)
        patches.BLOCK_INIT.wrap(self._build_block)

    def open(self, layer: Any, runtime: Runtime) -> None:
        division, method = self._division, layer.quant_method
        index, reason = layer.layer_id, division.why_experts or self._reasons.get(layer.layer_name)
        if layer.is_draft:  # SGLang numbers its layers from 0 again
            index, reason = index + process_model_config().num_hidden_layers, "a speculative draft"
        gathers = division.why_gathered and f"SGLang gathers the tokens: {division.why_gathered}"
        note = "; ".join(filter(None, ["" if reason == division.why_gathered else reason, gathers]))
        shape, places, device = self._shape(layer), _places(layer), get_parallel().tp_group.device
        is_ours = isinstance(method, PluginMethod)
        if not is_ours and not division.dispatches:
            return kept.keep(layer, runtime, index, shape, device, places, note)

        expert_map = torch.tensor(places, dtype=torch.int32, device=device)
        experts: AnyExperts
        if is_ours:
            experts = method.experts(layer, expert_map if -1 in places else None)
            weights = method.format.name
        else:
            experts = engine_experts.describe(layer, expert_map)
            weights = experts.name
        spec = LayerSpec(index, shape, division.dispatches, weights, note)
        routed = runtime.add_layer(spec, experts)
        experts = experts.with_tiles(routed.tuned)
        run = _dispatch if division.dispatches else partial(_run_in_place, _our_factor(layer))

        def forward(_: object, x: Tensor, routing: Any, pre_quant_input: object = None) -> Tensor:
            runtime.activity.note_work()
            weights, ids = routing.topk_weights.float(), routing.topk_ids.int()
            return run(routed, experts, x.contiguous(), weights.contiguous(), ids.contiguous())

        patches.LAYER_FORWARD.wrap(forward, layer)

    def _build_layer(
        self, stock: Callable[..., None], layer: Any, *args: Any, **given: Any
    ) -> None:
        division = self._division
        if is_draft_moe_model() or (division.why_experts and not division.dispatches):
            return stock(layer, *args, **given)
        with SEAM.blaming(self._options):
            if unknown := [*map(repr, args), *sorted(given.keys() - _KNOWN_ARGUMENTS)]:
                raise TypeError(f"FusedMoE is now given {', '.join(unknown)}")
            choice = division.why_experts or self._choose(given)
        if isinstance(choice, str):
            if self._options.experts == "plugin":
                raise LoadError(f'"experts": "plugin" cannot take effect: {choice}. Use "auto".')
            self._reasons[given["prefix"]] = choice
        else:
            given["quant_method"] = PluginMethod(choice)
        with engine_experts.without_all_to_all():
            stock(layer, **given)
        if isinstance(choice, str) and division.dispatches:
            engine_experts.prepare(layer)

    def _choose(self, layer: dict[str, Any]) -> WeightFormat | str:
        choice = choose_format(layer)
        if isinstance(choice, str) or self._options.experts == "plugin":
            return choice
        sizes = (layer["hidden_size"], layer["intermediate_size"] // get_parallel().moe_tp_size)
        spec = ExpertSpec(
            choice.name, *sizes, str(torch.get_default_dtype()).removeprefix("torch.")
        )
        return why_unmeasured(spec, describe(torch.empty(0).device)) or choice

    def _build_block(self, stock: Callable[..., None], block: Any, *args: Any, **more: Any) -> None:
        """As under SGLang's own all-to-alls: each rank has the whole shared expert, for its own
        tokens, and no sum over the ranks follows."""
        if not self._division.dispatches:
            return stock(block, *args, **more)
        with envs.SGLANG_SHARED_EXPERT_TP1.override(True):
            stock(block, *args, **more)
        with SEAM.blaming(self._options):
            del block._enable_a2a_moe  # which fails if the switch has another name now
            block._enable_a2a_moe = True

    def _shape(self, layer: Any) -> Shape:
        parallel = get_parallel()
        tokens = max_prefill_buffer_tokens() or get_schedule().max_prefill_tokens  # of a DP rank
        rows = tokens * parallel.attn_dp_size
        capacity = -(-rows // parallel.tp_size) if self._division.dispatches else rows
        hidden = layer.hidden_size_unpadded
        return Shape(hidden, layer.top_k or 1, layer.num_experts, capacity, layer.params_dtype)


def _places(layer: Any) -> list[int]:
    """Each rank has an equal range of the routed experts, and then all the fused shared ones."""
    routed, shared = layer.num_global_routed_experts, layer.num_fused_shared_experts
    count = layer.num_local_experts - shared
    own = range(layer.moe_ep_rank * count, (layer.moe_ep_rank + 1) * count)
    places = [expert - own.start if expert in own else -1 for expert in range(routed)]
    places += range(count, count + shared)
    return places + [-1] * (layer.num_experts - len(places))


def _our_factor(layer: Any) -> float:
    """With no all-to-all, DeepSeek's block leaves the routed scaling factor to the experts on CUDA,
    and applies it itself on ROCm and on the CPU."""
    return float(layer.moe_runner_config.routed_scaling_factor) if get_platform().is_cuda else 1.0


def _run_in_place(
    factor: float, routed: RoutedLayer, experts: AnyExperts, x: Tensor, weights: Tensor, ids: Tensor
) -> Tensor:
    """Every rank has all the tokens, and SGLang sums the ranks' results."""
    return routed(experts, x, weights if factor == 1 else weights * factor, ids, len(x))


def _dispatch(
    routed: RoutedLayer, experts: AnyExperts, x: Tensor, weights: Tensor, ids: Tensor
) -> Tensor:
    """SGLang has no firm limit on a batch, so one that is over the capacity goes in pieces."""
    counts, parallel = get_dp_global_num_tokens(), get_parallel()
    bound, capacity = -(-max(counts) // parallel.attn_tp_size), routed.transport.shape.capacity
    if len(counts) != parallel.attn_dp_size or len(x) > bound:
        raise RuntimeError(
            f"ep-plugin: this rank has {len(x)} tokens, where SGLang counts {counts} for its "
            f"{parallel.attn_dp_size} DP ranks, so the ranks cannot agree on a step."
        )
    if bound <= capacity:
        return routed(experts, x, weights, ids, bound)
    pieces = []
    for start in range(0, bound, capacity):
        rows, most = slice(start, start + capacity), min(bound - start, capacity)
        pieces.append(routed(experts, x[rows], weights[rows], ids[rows], most))
    return torch.cat(pieces)

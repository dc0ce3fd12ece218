"""A layer on vLLM's own path. Its calls are passed on unchanged, with the metrics around them."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.v1.worker.ubatching import dbo_current_ubatch_id

from ep_plugin.engines.vllm import parts, patches, support
from ep_plugin.engines.vllm.layers import kernel_names, kernels_of, layer_index, shape_of
from ep_plugin.engines.vllm.padding import Padding, building_a_draft, leave_padding_to_vllm
from ep_plugin.engines.vllm.wording import VLLM
from ep_plugin.engines.vllm.worker import state_of
from ep_plugin.ops.meter import Meter, Seen
from ep_plugin.options import Options
from ep_plugin.runtime.description import KeptLayer
from ep_plugin.runtime.planning import check_kept


class _Calling(threading.local):
    """Under dual-batch overlap, each micro-batch has a thread."""

    inside = False
    meter: Meter | None = None  # of the call under way, if its phases can be told apart


_calling = _Calling()


def why_kept(layer: Any) -> str | None:
    """Of any RoutedExperts that has been built. Only ours has decided that for itself."""
    return getattr(layer, "why_kept", f"the model has its own {type(layer).__name__}")


class Kept:
    _meter: Meter | None = None

    def __init__(self, config: VllmConfig, options: Options, layer: Any, reason: str) -> None:
        """For a layer whose method exists. It opens when that has prepared the weights."""
        self._state, self._config, self._reason = state_of(config), config, reason
        moe = layer.moe_config
        self._transport = _transport_of(moe)
        check_kept(options, reason, self._transport is not None, VLLM)
        self._runtime = self._state.runtime(options)
        self._state.keeps_layers = True
        leave_padding_to_vllm()
        self._is_open, self._in_draft = False, building_a_draft.get()
        # vLLM's marks of padding are for the rows of a whole batch.
        self._padding = None
        if moe.pcp_size == 1 and (moe.sp_size == 1 or moe.dp_size > 1):
            self._padding = Padding(False, False, moe.sp_size, moe.dp_rank)
        patches.PROCESS_WEIGHTS.wrap(self._prepare_weights, layer.quant_method)

    def _prepare_weights(self, stock: Callable[[Any], None], layer: Any) -> None:
        stock(layer)
        self.open(layer)

    def open(self, layer: Any) -> None:
        if self._is_open:  # and the weights are reloaded
            return
        self._is_open, moe, method = True, layer.moe_config, layer.quant_method
        support.check_kept_kernels(layer)
        own = layer._expert_map  # the public one may be AITER's mask
        places = list(range(moe.num_experts)) if own is None else own.tolist()[: moe.num_experts]
        # Elsewhere the runner gathers before it calls the layer, or a kernel does within itself.
        in_kernel = moe.dp_size > 1 or moe.moe_parallel_config.use_all2all_kernels
        modular = method.moe_kernel is not None and not method.is_monolithic
        self._phases_apart = in_kernel and modular and self._transport != "passthrough"
        # A model's own class may map the ids before it computes them.
        as_given = (
            hasattr(layer, "why_kept")
            or type(layer).forward_modular is RoutedExperts.forward_modular
        )
        kept = KeptLayer(
            layer_index(layer),
            shape_of(moe, moe.max_num_tokens),
            torch.empty(0, device=moe.device).device,
            moe.intermediate_size_per_partition,
            places,
            kernel_names(kernels_of(method), method),
            self._reason,
            self._transport,
            self._phases_apart,
            shows_load=self._transport is None and as_given and not method.is_monolithic,
            lanes=max(self._config.parallel_config.num_ubatches, 1),
        )
        self._meter = self._runtime.keep_layer(kept)
        self._state.note_open_layer()
        if self._meter is not None and not parts.is_traced(self._config):
            patches.KERNEL_EXPERTS.wrap(_time_experts)
            for patch in patches.ROUTED_CALLS:
                patch.wrap(partial(self._routed_call, layer), layer)
            patches.MONOLITHIC_CALL.wrap(partial(self._monolithic_call, layer), layer)

    def _routed_call(
        self,
        layer: Any,
        stock: Callable[..., Any],
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        *rest: Any,
        **more: Any,
    ) -> Any:
        return self._time(
            layer, topk_ids, lambda: stock(x, topk_weights, topk_ids, *rest, **more), len(topk_ids)
        )

    def _monolithic_call(
        self, layer: Any, stock: Callable[..., Any], x: Tensor, *rest: Any, **more: Any
    ) -> Any:
        return self._time(layer, None, lambda: stock(x, *rest, **more), len(x))

    def _time(self, layer: Any, ids: Tensor | None, call: Callable[[], Any], rows: int) -> Any:
        meter = self._meter
        # A model's own runner may be traced, and a subclass may make one of the calls in another.
        if torch.compiler.is_compiling() or meter is None or _calling.inside:
            return call()
        self._runtime.activity.note_work()
        lane = dbo_current_ubatch_id()
        meter.begin("dispatch", lane)
        _calling.inside, _calling.meter = True, meter if self._phases_apart else None
        try:
            out = call()
        finally:
            _calling.inside, _calling.meter = False, None
        meter.end(self._see(layer.moe_config, rows, ids, out), lane)
        return out

    def _see(self, moe: Any, rows: int, ids: Tensor | None, out: Any) -> Seen:
        across = get_forward_context().dp_metadata
        bound = (
            rows
            if across is None
            else -(-max(across.num_tokens_across_dp_cpu.tolist()) // moe.sp_size)
        )
        marks = None if self._padding is None else self._padding.marked(rows)
        # Padding may hold NaN. The CPU has none, and a draft's is not marked.
        may_scan = (
            isinstance(out, Tensor)
            and (not out.is_cuda or marks is not None)
            and not self._in_draft
        )
        # Fused shared experts have columns after the router's own.
        ids = None if ids is None else ids[:, : moe.experts_per_token]
        num_experts = max(moe.num_experts, moe.num_logical_experts)
        return Seen(
            rows, bound, num_experts, ids, marks, out if may_scan and len(out) == rows else None
        )


def _transport_of(moe: Any) -> str | None:
    parallel = moe.moe_parallel_config
    if parallel.use_all2all_kernels or parallel.use_passthrough_all2all:
        return str(parallel.all2all_backend)
    return parts.GATHER if moe.dp_size * moe.pcp_size > 1 else None


def _time_experts(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or (meter := _calling.meter) is None:
        return stock(*args, **kwargs)
    lane = dbo_current_ubatch_id()
    meter.begin("experts", lane)
    result = stock(*args, **kwargs)
    meter.begin("combine", lane)
    return result

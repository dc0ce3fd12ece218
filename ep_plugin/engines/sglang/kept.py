"""The metrics around a layer that stays on SGLang's own path. Every such path but the kernels that
fuse a whole layer goes through the layer's dispatcher, also with LoRA and with two batches."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.arg_groups.model_override_base import resolved_view
from sglang.srt.layers.moe.token_dispatcher.standard import StandardDispatcher
from sglang.srt.layers.moe.utils import get_moe_a2a_backend
from sglang.srt.runtime_context import get_parallel, get_server_args
from torch import Tensor

from ep_plugin.engines.seam import Patch
from ep_plugin.engines.sglang import patches
from ep_plugin.engines.sglang.engine_experts import kernel_name
from ep_plugin.ops.meter import Meter, Seen
from ep_plugin.runtime.description import KeptLayer
from ep_plugin.runtime.runtime import Runtime
from ep_plugin.transports.base import Shape

LANES = 2  # the batches that SGLang can overlap


def keep(
    layer: Any,
    runtime: Runtime,
    index: int,
    shape: Shape,
    device: torch.device,
    places: list[int],
    reason: str,
) -> None:
    dispatcher, backend = layer.dispatcher, get_moe_a2a_backend()
    apart = not isinstance(dispatcher, StandardDispatcher)
    kept = KeptLayer(
        index, shape, device, layer.intermediate_size_per_partition, places,
        kernel_name(layer, device), reason, None if backend.is_none() else backend.value,
        apart, backend.is_none(), LANES,
    )  # fmt: skip
    meter = runtime.keep_layer(kept)
    # A graph that is saved for another process may hold no address of ours.
    if meter is None or resolved_view(get_server_args()).cuda_graph_persistence:
        return
    calls = _Calls(meter, shape.num_experts, apart)
    for patch in (patches.DISPATCH, patches.COMBINE, *patches.HALVES):
        if hasattr(dispatcher, patch.name):
            calls.wrap(patch, dispatcher)


class _Calls:
    def __init__(self, meter: Meter, num_experts: int, apart: bool) -> None:
        self._meter, self._num_experts, self._apart = meter, num_experts, apart
        self._seen: dict[int, Seen] = {}  # by lane, from a dispatch to its combine
        self._busy = False  # in a call that may be made of its two halves

    def wrap(self, patch: Patch, dispatcher: Any) -> None:
        phase, _, half = patch.name.partition("_")
        begins, ends = half != "b", half != "a"

        def around(stock: Callable[..., Any], *args: Any, **given: Any) -> Any:
            if torch.compiler.is_compiling() or self._busy:
                return stock(*args, **given)
            lane = given.get("tbo_subbatch_index") or 0
            if begins and phase == "dispatch":
                self._begin(lane, *args, **given)
            elif begins and self._apart:
                self._meter.begin("combine", lane)
            self._busy = True
            try:
                result = stock(*args, **given)
            finally:
                self._busy = False
            if ends and phase == "combine":
                self._end(lane, result)
            elif ends and self._apart:
                self._meter.begin("experts", lane)
            return result

        patch.wrap(around, dispatcher)

    def _begin(self, lane: int, hidden_states: Tensor, topk_output: Any, **_: object) -> None:
        ids = getattr(topk_output, "topk_ids", None)  # none for a kernel that routes for itself
        rows = len(hidden_states if ids is None else ids)
        self._seen[lane] = Seen(rows, rows, self._num_experts, ids)
        self._meter.begin("dispatch", lane)

    def _end(self, lane: int, out: object) -> None:
        """Under DP attention the rows that pad a rank's batch may hold anything."""
        if (seen := self._seen.pop(lane, None)) is None:
            return
        if isinstance(out, Tensor) and len(out) == seen.rows and get_parallel().attn_dp_size == 1:
            seen = seen._replace(out=out)
        self._meter.end(seen, lane)

"""Dispatch and combine for a program that is its own engine."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from datetime import timedelta
from itertools import count
from math import inf
from typing import Self
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from ep_plugin.experts.engine import EngineExperts, Needs
from ep_plugin.experts.functions import to_int32
from ep_plugin.health.messages import Role
from ep_plugin.health.timeouts import Timeouts
from ep_plugin.metrics import directory, endpoints
from ep_plugin.ops.library import FLOAT_TYPES
from ep_plugin.ops.screen import keep_live_rows
from ep_plugin.options import KEY
from ep_plugin.ranks import Ranks
from ep_plugin.runtime.description import EngineSpec, LayerSpec
from ep_plugin.runtime.flag import read_options
from ep_plugin.runtime.runtime import Runtime
from ep_plugin.transports.base import Delivery, Shape, Step

_CHECK_ROWS = 4096  # that the self-check's stand-in for the experts takes at once

_open: set[tuple[str, int]] = set()  # the names of the open Dispatchers, each with its index
# For each default group, ours by back end. They are kept for the next Dispatcher, as destroying an
# NCCL group hangs while a graph holds it.
_groups: WeakKeyDictionary[object, dict[str, dist.ProcessGroup]] = WeakKeyDictionary()


class Dispatcher:
    """Sends tokens to the ranks that hold their experts, and sums the results that come back.

    All ranks construct it together, after torch.distributed.init_process_group(). It chooses a
    transport, applies the profile and checks itself, as a server's load does. If a rank is lost,
    or holds a step up for `stall_timeout_s`, the ranks log the cause and exit with status 1.

    `capacity` is the most tokens that one rank sends in a step. `local_experts` are the ids of this
    rank's experts, by default an equal share in rank order. `options` are those of the ep_plugin
    flag, and `name` labels the metrics. To use only some of the ranks, give their gloo `group`, and
    on GPUs their NCCL or RCCL `device_group`.
    """

    local_experts: list[int]
    expert_map: Tensor  # int32 [num_experts]: each expert's place in local_experts, or -1

    def __init__(
        self,
        *,
        hidden: int,
        topk: int,
        num_experts: int,
        capacity: int,
        device: torch.device | str,
        dtype: torch.dtype = torch.bfloat16,
        num_layers: int = 1,
        local_experts: Sequence[int] | None = None,
        options: Mapping[str, object] | None = None,
        name: str = "model",
        group: dist.ProcessGroup | None = None,
        device_group: dist.ProcessGroup | None = None,
    ) -> None:
        if min(hidden, topk, capacity, num_layers) < 1 or topk > num_experts:
            raise ValueError("all sizes must be positive, and topk at most num_experts")
        if dtype not in FLOAT_TYPES:
            raise ValueError(f"dtype must be bfloat16, float16 or float32, not {dtype}")
        if (settings := read_options({KEY: dict(options or {})})) is None:
            raise ValueError('a Dispatcher cannot be turned off; leave "enabled" out')
        if not dist.is_initialized():
            raise ValueError("call torch.distributed.init_process_group() first")
        device, alone = torch.empty(0, device=device).device, dist.get_world_size(group) == 1
        timeouts = Timeouts.for_engine(settings, inf if alone else 0, 0)
        ranks = _ranks(group, device_group, device, timeouts.startup_s)
        if local_experts is None:
            shares = torch.arange(num_experts, device="cpu").tensor_split(ranks.size)
            local_experts = shares[ranks.rank].tolist()
        self.local_experts = list(local_experts)
        self.expert_map = _expert_map(ranks.share(self.local_experts), ranks.rank, num_experts)
        self.expert_map = self.expert_map.to(device)

        metrics = settings.metrics_settings
        if metrics.enabled:
            directory.create()
            if metrics.address is not None:
                host, port = metrics.address
                endpoints.listen(host, port + int(os.environ.get("LOCAL_RANK", 0)))
        self._labels = next((name, index) for index in count() if (name, index) not in _open)
        self._serving = False  # the program may load its weights and compile until its first step
        engine = EngineSpec(
            ranks, timeouts, *self._labels, is_ready=lambda: self._serving,
            role=Role(may_be_killed=not alone), facts={"num_layers": num_layers},
        )  # fmt: skip
        self._runtime = Runtime(engine, settings)
        shape = Shape(hidden, topk, num_experts, capacity, dtype)
        stand_in = EngineExperts(
            self._weigh, Needs(takes_masked=True), "the program's own", False, device,
            num_experts, self.expert_map, hidden, hidden, topk, _CHECK_ROWS, warms_up=False,
        )  # fmt: skip
        try:
            specs = (LayerSpec(i, shape, not alone, stand_in.name) for i in range(num_layers))
            self._layers = [self._runtime.add_layer(spec, stand_in) for spec in specs]
        except BaseException:
            self._runtime.stop(wait=False)
            raise
        _open.add(self._labels)
        self._runtime.start_metrics()
        self._delivery: Delivery | None = None
        self._experts_phase = ExitStack()

    @torch.no_grad()
    def dispatch(
        self,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        *,
        layer: int = 0,
        bound: int | None = None,
    ) -> Delivery:
        """Sends x [T, hidden] with its weights and ids [T, topk]. T may differ between the ranks,
        and may be 0. An id that is negative or out of range sends nothing.

        All ranks give the same `layer` and the same `bound`, which no rank's T exceeds. That is the
        capacity by default, and a step costs less the smaller it is.

        The result has `x`, `topk_weights` and `topk_ids` for up to ranks x bound rows, and is valid
        until combine(). Only the slots whose id is one of `local_experts` are for this rank, and a
        row that has none may hold anything. Do not write to them. If `scales` is not None, `x`
        is quantized. On the FP8 wire they are an FP32 factor for each 128 of its columns. On the
        FP4 wire, `x` and they are uint8, laid out as ExpertMatrix takes "mxfp4" weights.
        """
        if not 0 <= layer < len(self._layers):
            raise ValueError(
                f"there is no layer {layer}; raise num_layers"
                if self._layers
                else "this Dispatcher is closed; make a new one"
            )
        if self._delivery is not None:
            raise ValueError("the last dispatch has not been combined, and its buffers are in use")
        routed, device = self._layers[layer], self.expert_map.device
        if {x.device, topk_weights.device, topk_ids.device} != {device}:
            raise ValueError(f"x, topk_weights and topk_ids must be on {device}")
        if topk_ids.dtype not in (torch.int32, torch.int64):
            raise ValueError(f"topk_ids must be int32 or int64, not {topk_ids.dtype}")
        step = Step(layer, routed.transport.shape.capacity if bound is None else bound)
        batch = (x.contiguous(), topk_weights.float().contiguous(), to_int32(topk_ids))
        routed.transport.check(*batch, step)
        self._delivery = got = routed.transport.dispatch(
            *batch, step, routed.span("dispatch", step)
        )
        placement = (self.expert_map, len(self.local_experts))
        timed = routed.span("experts", step).around_experts(got.topk_ids, *placement, got.results)
        self._experts_phase.enter_context(timed)
        return got

    def combine(self, delivery: Delivery, results: Tensor) -> Tensor:
        """Gives [T, hidden]: for each token that this rank sent, the sum of the ranks' results.

        `results` has a row for each of the delivery's: the sum, over this rank's slots, of the
        weight times the expert's output. Rows that have no such slot are ignored.
        """
        if delivery is not self._delivery:
            raise ValueError("combine() takes what the latest dispatch() returned, and only once")
        out = delivery.results
        if (results.shape, results.dtype, results.device) != (out.shape, out.dtype, out.device):
            raise ValueError(
                f"results must be {out.dtype} {list(out.shape)} on {out.device}, "
                f"not {results.dtype} {list(results.shape)} on {results.device}"
            )
        if results.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                "combine() has no gradient; use torch.no_grad(), or detach the results"
            )
        if len(out):
            keep_live_rows(results.detach().contiguous(), delivery.topk_ids, self.expert_map, out)
        self._experts_phase.close()
        self._delivery, routed = None, self._layers[delivery.step.layer]
        total = routed.transport.combine(delivery, routed.span("combine", delivery.step))
        self._serving = True
        return total

    def metrics(self) -> str:
        """This process's metrics in Prometheus's text format. They are renewed once a second."""
        return directory.scrape().decode()

    def close(self) -> None:
        """Frees the buffers. All ranks call it, with no step under way."""
        if self._end():
            self._runtime.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        elif self._end():  # the others may be in a step, and would never come to close with it
            self._runtime.stop(wait=False)

    def _end(self) -> bool:
        """Refuses all further steps, and says whether it was still open."""
        layers, self._layers = self._layers, []
        if layers:
            _open.discard(self._labels)
        return bool(layers)

    def _weigh(self, x: Tensor, weights: Tensor, ids: Tensor, scales: Tensor | None) -> Tensor:
        """Experts that return their input, for the self-check."""
        held = (ids >= 0) & (self.expert_map[ids.clamp(0, len(self.expert_map) - 1)] >= 0)
        return (x * weights.where(held, 0).sum(1, keepdim=True)).to(x.dtype)


def _ranks(
    group: dist.ProcessGroup | None,
    device_group: dist.ProcessGroup | None,
    device: torch.device,
    startup_s: float,
) -> Ranks:
    on_gpu = device.type == "cuda"
    if group is None:
        group = _group_of_all("gloo", startup_s)
        if on_gpu and device_group is None:  # NCCL sets nothing up before its first collective
            device_group = _group_of_all("nccl", startup_s)
    elif "gloo" not in dist.get_backend_config(group) or (on_gpu and device_group is None):
        raise ValueError("group must use gloo, and on a GPU it needs a device_group too")
    return Ranks(group, device_group or group, startup_s)


def _group_of_all(backend: str, timeout_s: float) -> dist.ProcessGroup:
    made = _groups.setdefault(dist.group.WORLD, {})
    if backend not in made:
        made[backend] = dist.new_group(backend=backend, timeout=timedelta(seconds=timeout_s))
    return made[backend]


def _expert_map(placement: list[list[int]], rank: int, num_experts: int) -> Tensor:
    """Every rank sees the whole placement, so all refuse a bad one."""
    every = sorted(expert for experts in placement for expert in experts)
    if every != list(range(num_experts)) or not all(placement):
        raise ValueError(
            f"each of the {num_experts} experts must be on one rank, and each rank must have one, "
            f"but local_experts are {placement}"
        )
    places = {expert: place for place, expert in enumerate(placement[rank])}
    return torch.tensor([places.get(e, -1) for e in every], dtype=torch.int32, device="cpu")

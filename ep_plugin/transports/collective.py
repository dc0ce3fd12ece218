"""Dispatch and combine on torch.distributed: gloo on the CPU, NCCL or RCCL on GPUs.

Sizes may not depend on the routing, which only the device knows. So every rank pads to the bound
and sends its tokens to all the others, whose expert maps mask what is not theirs.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from ep_plugin.abi import MAX_RANKS
from ep_plugin.errors import RankLostError
from ep_plugin.metrics.exporter import count_timeout
from ep_plugin.ops.timers import UNTIMED, Span
from ep_plugin.ops.wire import quantize
from ep_plugin.transports.base import ConnectArgs, Delivery, Step, Transport
from ep_plugin.transports.progress import PhaseTracker

SLICE_S = 0.25
MARGIN_S = 3.0


class CollectiveTransport(Transport):
    name = "collective"
    progress: PhaseTracker

    def __init__(self, args: ConnectArgs) -> None:
        super().__init__(args.shape)
        self._deadline = args.deadline
        group, device = args.ranks.device_group, args.device
        self.progress = PhaseTracker(device)
        self.blames_peers = device.type == "cpu" and group.size() <= MAX_RANKS
        self._group = group

    def dispatch(
        self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, step: Step, span: Span = UNTIMED
    ) -> Delivery:
        self.check(x, topk_weights, topk_ids, step)
        shape, padding = self.shape, (0, 0, 0, step.bound - len(x))
        with self.progress.inside("dispatch", step.layer, span):
            self._compare_arrivals("dispatch", step, span)
            # Ids, weights and scales travel together, as words of 32 bits. Padding is -1.
            words = [topk_ids, topk_weights.view(torch.int32)]
            if shape.encoding:
                x, scales = quantize(x, shape.encoding)
                words.append(_as_words(scales))
            payload = F.pad(x.view(torch.uint8) if shape.encoding else x, padding)
            rows = self._gather(payload, step).view(x.dtype)
            gathered = self._gather(F.pad(torch.cat(words, dim=1), padding, value=-1), step)
            ids, weights, scales = (
                part.clone(memory_format=torch.contiguous_format)
                for part in gathered.tensor_split([shape.topk, 2 * shape.topk], dim=1)
            )
            if shape.encoding:
                sent = shape.sent
                scales = scales.view(sent.scales_dtype)[:, : sent.num_scales].contiguous()
        results = rows.new_empty((len(rows), shape.hidden), dtype=shape.dtype)
        return Delivery(
            rows, weights.view(torch.float32), ids, results, step, len(x),
            scales if shape.encoding else None, handle=topk_ids.contiguous(),
        )  # fmt: skip

    def combine(self, delivery: Delivery, span: Span = UNTIMED) -> Tensor:
        results, step = delivery.results, delivery.step
        with self.progress.inside("combine", step.layer, span):
            self._compare_arrivals("combine", step, span)
            returned = torch.empty_like(results)
            self._run(dist.all_to_all_single, returned, results, "combine", step)
            by_rank = returned.view(self._group.size(), step.bound, self.shape.hidden)
            total = results.new_zeros((delivery.num_tokens, self.shape.hidden), dtype=torch.float32)
            for part in by_rank:
                total += part[: delivery.num_tokens]
            out = total.to(results.dtype)
        shape, rows = self.shape, (self._group.size() - 1) * step.bound
        span.end_layer(cast(Tensor, delivery.handle), shape.num_experts, out, shape.traffic(rows))
        return out

    def _compare_arrivals(self, phase: str, step: Step, span: Span) -> None:
        """Also with metrics off, which ranks need not agree on."""
        if not self.blames_peers or step.bound == 0:
            return
        own = time.time_ns()
        arrivals = torch.empty(self._group.size(), dtype=torch.int64, device="cpu")
        self._run(dist.all_gather_into_tensor, arrivals, arrivals.new_tensor([own]), phase, step)
        last = int(arrivals.argmax())
        # Another host's clock may be ahead, but no rank came after this exchange had ended.
        span.count_wait_on_host(last, max(min(int(arrivals[last]), time.time_ns()) - own, 0))

    def _gather(self, rows: Tensor, step: Step) -> Tensor:
        gathered = rows.new_empty((self._group.size() * len(rows), rows.shape[1]))
        self._run(dist.all_gather_into_tensor, gathered, rows, "dispatch", step)
        return gathered

    def _run(
        self, collective: Callable[..., Any], out: Tensor, given: Tensor, phase: str, step: Step
    ) -> None:
        if step.bound == 0:
            return
        out, given = out.view(torch.uint8), given.view(torch.uint8)
        if out.is_cuda:  # the host does not wait here, and the heartbeat holds the deadline
            collective(out, given, group=self._group)
            return
        try:
            self._wait(collective(out, given, group=self._group, async_op=True))
        except RuntimeError as error:
            raise RankLostError(
                f"rank {self._group.rank()} lost a peer in {phase} of layer {step.layer}: {error}"
            ) from error

    def _wait(self, work: dist.Work) -> None:
        """In slices, so that a pause of all ranks costs only one. The margin lets the heartbeat
        report first: gloo cannot say which rank is missing."""
        waited_s = 0.0
        while not work.is_completed():
            if waited_s > self._deadline.seconds + MARGIN_S:
                count_timeout()
                raise RuntimeError(f"timed out ({self._deadline})")
            with suppress(RuntimeError):  # the slice is over, or the work has failed
                work.wait(timedelta(seconds=SLICE_S))
            waited_s += SLICE_S
        work.wait()


def _as_words(scales: Tensor) -> Tensor:
    missing = -scales.shape[1] % (4 // scales.itemsize)
    return (F.pad(scales, (0, missing)) if missing else scales).view(torch.int32)

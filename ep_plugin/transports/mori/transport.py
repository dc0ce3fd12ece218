"""Dispatch and combine on MORI's ops."""

import logging
from concurrent.futures import wait
from typing import Any, cast

import torch
from torch import Tensor

from ep_plugin.metrics.on_host import Traffic
from ep_plugin.ops.library import synchronize
from ep_plugin.ops.timers import UNTIMED, Span
from ep_plugin.ops.wire import quantize
from ep_plugin.transports.base import ConnectArgs, Delivery, Step, Transport
from ep_plugin.transports.mori import guard
from ep_plugin.transports.progress import PhaseTracker

CLOSE_S = 10.0

logger = logging.getLogger(__name__)


class MoriTransport(Transport):
    name = "mori"
    progress: PhaseTracker
    device: torch.device

    def __init__(
        self, args: ConnectArgs, communicator: Any, ops: dict[int, Any], buffer_bytes: int
    ) -> None:
        """`ops` are MORI's, by the largest bound of the steps that each takes, in rising order."""
        shape, num_ranks, device = args.shape, args.ranks.size, args.device
        super().__init__(shape)
        self.plans = args.plans
        self.buffer_bytes = buffer_bytes
        self.progress = PhaseTracker(device)
        self._num_ranks = num_ranks
        self._communicator = communicator
        self._ops = ops
        sizes = (shape.token_bytes + 8 * shape.topk, shape.combined_bytes)
        self._traffic = Traffic(0, 0, *sizes, args.ranks.rank, shape.num_experts // num_ranks)
        rows = num_ranks * shape.capacity
        self._row_numbers = torch.arange(rows, dtype=torch.int32, device=device)[:, None]
        self.device = self._row_numbers.device

    def dispatch(
        self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, step: Step, span: Span = UNTIMED
    ) -> Delivery:
        if not self._ops:
            raise ValueError("ep-plugin: the mori transport is closed")
        self.check(x, topk_weights, topk_ids, step)
        op = next(op for max_tokens, op in self._ops.items() if step.bound <= max_tokens)
        rows = self._num_ranks * step.bound
        with self.progress.inside("dispatch", step.layer, span):
            # Always a copy, which MORI reads again in combine. For an id that is out of range it
            # would keep the route of an earlier step.
            ids = topk_ids.clamp(min=-1).masked_fill_(topk_ids >= self.shape.num_experts, -1)
            x, scales = _packed(x), None
            if self.shape.encoding is not None:
                x, scales = quantize(x, self.shape.encoding)
            got_x, got_weights, got_scales, got_ids, count, routing = op.dispatch(
                x, _packed(topk_weights), scales, _packed(ids), return_routing=True
            )
            # Otherwise combine would return rows that no expert wrote.
            torch._assert_async(
                count <= rows, "ep-plugin: MORI delivered more rows than this rank's bound allows"
            )
            got_ids = got_ids[:rows].masked_fill(self._row_numbers[:rows] >= count, -1)
        got_scales = _as_floats(got_scales)
        return Delivery(
            x=got_x[:rows],
            topk_weights=got_weights[:rows],
            topk_ids=got_ids,
            results=op.combine_in_view()[:rows],
            step=step,
            num_tokens=len(x),
            scales=None if got_scales is None else got_scales[:rows],
            handle=(op, routing, topk_ids.contiguous()),
        )

    def combine(self, delivery: Delivery, span: Span = UNTIMED) -> Tensor:
        """As the contract says, but each host's sum is rounded before the hosts' are added."""
        op, routing, ids = cast(tuple[Any, Any, Tensor], delivery.handle)
        with self.progress.inside("combine", delivery.step.layer, span):
            # MORI's own is overwritten by the next layer.
            out: Tensor = op.combine(delivery.results, routing=routing)[0].clone()
        span.end_layer(ids, self.shape.num_experts, out, self._traffic)
        return out

    def buffers(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """Those of the largest op."""
        op = self._ops[max(self._ops)]
        return op.recv_tokens(), op.recv_weights(), _as_floats(op.recv_scales())

    def close(self) -> None:
        """All ranks call this. If one does not, the others leave MORI's memory to their exit."""
        ops, self._ops = self._ops, {}

        def release() -> None:
            synchronize(self.device)
            self._communicator.barrier()  # until here, others read this rank's results
            for op in reversed(ops.values()):
                op.close()
            self._communicator.destroy()

        if ops:
            released = guard.start(release, self.device)
            done = wait([released], CLOSE_S).done
            if problem := released.exception() if done else f"no answer in {CLOSE_S:g} s":
                logger.warning("ep-plugin: MORI stays open until the process ends (%s).", problem)


def _packed(tensor: Tensor) -> Tensor:
    """MORI ignores strides, and copies 16 bytes at a time."""
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _as_floats(scales: Tensor | None) -> Tensor | None:
    """MORI returns their bits as int32."""
    return None if scales is None else scales.view(torch.float32)

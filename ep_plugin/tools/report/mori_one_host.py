"""MORI's kernels for one host, as a baseline for `peer`. No server gets this transport.

It adds little to MORI's own time: BF16 tokens and valid ids go in as they are, and the result stays
in MORI's buffer.
"""

from functools import cache
from typing import Any, cast

from torch import Tensor

from ep_plugin.ops.timers import UNTIMED, Span
from ep_plugin.transports import registry
from ep_plugin.transports.base import ConnectArgs, Delivery, Step
from ep_plugin.transports.mori.connect import open_ops
from ep_plugin.transports.mori.library import MoriApi
from ep_plugin.transports.mori.transport import MoriTransport
from ep_plugin.transports.spec import TransportSpec


class MoriOnOneHost(MoriTransport):
    name, timed_phases = "mori-one-host", ()

    def dispatch(
        self, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, step: Step, span: Span = UNTIMED
    ) -> Delivery:
        op, rows = self._ops[self.shape.capacity], self._num_ranks * step.bound
        got_x, weights, _, ids, count, routing = op.dispatch(
            x, topk_weights, None, topk_ids, return_routing=True
        )
        ids = ids[:rows].masked_fill_(self._row_numbers[:rows] >= count, -1)
        results = op.combine_in_view()[:rows]
        return Delivery(got_x[:rows], weights[:rows], ids, results, step, len(x), handle=routing)

    def combine(self, delivery: Delivery, span: Span = UNTIMED) -> Tensor:
        op = self._ops[self.shape.capacity]
        return cast(Tensor, op.combine(delivery.results, routing=delivery.handle)[0])


@cache
def register() -> None:
    registry.register(TransportSpec(MoriOnOneHost.name, f"{__name__}:connect"))


def connect(args: ConnectArgs) -> MoriOnOneHost:
    """With the launch settings of MORI's own table."""
    mori, shape, ranks = MoriApi(), args.shape, args.ranks
    config: Any = mori.config(
        rank=ranks.rank,
        world_size=ranks.size,
        hidden_dim=shape.hidden,
        max_num_inp_token_per_rank=shape.capacity,
        num_experts_per_rank=shape.num_experts // ranks.size,
        num_experts_per_token=shape.topk,
        data_type=shape.dtype,
        kernel_backend="hip",
    )
    row_bytes = shape.token_bytes + shape.combined_bytes + 8 * shape.topk
    size = ranks.size * shape.capacity * row_bytes
    opened = open_ops(mori, args, [("one-host", shape.capacity, config)], [size])
    return MoriOnOneHost(args, *opened, size)

"""Runs the shared experts beside dispatch and combine.

vLLM's runner starts them on a second stream before the router, and waits for them after the routed
layer, but only in steps of up to 256 tokens: in a larger one its own experts fill the GPU. A rank
that dispatches spends much of a large step on links and on other ranks, so there it does so always.

The other way, to run them between a send and a receive on one stream, would hide no transfer,
because `peer` moves the rows inside those launches. It would also count their time as a phase's.
Nothing on the second stream waits for a rank, so it cannot hold one up.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from vllm import envs

from ep_plugin.engines.vllm import patches


def overlap_at_every_size(shared: Any) -> None:
    """`shared` is a runner's SharedExperts, which runs them once, at the point that this names."""
    if shared is None or envs.is_set("VLLM_SHARED_EXPERTS_STREAM_TOKEN_THRESHOLD"):
        return
    patches.SHARED_EXPERTS_ORDER.wrap(_order, shared)


def _order(stock: Callable[[Tensor], object], hidden_states: Tensor) -> object:
    return stock(hidden_states[:0])  # vLLM's other reasons not to overlap still count

"""The gate and the shared expert of `--block`, on random weights."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import msgspec
import torch
from torch import Generator, Tensor

from ep_plugin.errors import InputError
from ep_plugin.experts.router import Router
from ep_plugin.experts.swiglu import Experts
from ep_plugin.experts.synthetic import RandomExperts
from ep_plugin.experts.timing import Inputs, Layer
from ep_plugin.tools.bench.experts.batches import DTYPE, as_layer
from ep_plugin.tools.bench.experts.weights import Share, sliced
from ep_plugin.tools.workloads.blocks import Block
from ep_plugin.tools.workloads.routings import seed_of

# These weights are small, and a rank may have no routed expert to read between two uses of them.
# With fewer copies, they would then come from the cache.
COPIES = 8


class Surroundings(NamedTuple):
    router: Router
    shared: RandomExperts | None

    def around(self, routed: Experts) -> Experts:
        return replace(routed, shared=self.shared.experts if self.shared else None)

    def layer(self, routed: Experts) -> Layer:
        """It reads only the batch's x."""
        experts = self.around(routed)
        run = as_layer(experts)
        return lambda batch: run(Inputs(batch.x, *self.router(batch.x)))


@dataclass(frozen=True)
class BlockShare:
    """One rank's part. The shared expert is sliced over all ranks, of either kind."""

    routed: Share
    block: Block
    num_ranks: int

    def __post_init__(self) -> None:
        if self.routed.model.num_experts > self.routed.model.hidden:
            raise InputError("--block needs no more experts than the hidden size. Leave it out.")
        _ = self.shared  # which refuses a size that does not fit

    @property
    def shared(self) -> Share | None:
        if not self.block.shared_intermediate:
            return None
        whole = msgspec.structs.replace(
            self.routed.model,
            name="the shared expert",
            num_experts=1,
            intermediate=self.block.shared_intermediate,
        )
        return Share(sliced(whole, self.num_ranks), self.routed.format, 1)

    def work(self, tokens: int) -> tuple[int, int]:
        """The bytes of the weights, and the operations."""
        gate, shared = self.routed.model.num_experts * self.routed.model.hidden, self.shared
        num_bytes, flops = (shared.expert_bytes, shared.pair_flops) if shared else (0, 0)
        return num_bytes + gate * DTYPE.itemsize, tokens * (flops + 2 * gate)

    def make(self, seed: int, device: torch.device) -> list[Surroundings]:
        """Equal copies. The gate's rows are orthonormal, for steer()."""
        model, block, shared = self.routed.model, self.block, self.shared
        random = Generator().manual_seed(seed_of("gate", seed))
        gate = torch.linalg.qr(torch.randn((model.hidden, model.num_experts), generator=random)).Q.T
        bias = torch.rand(model.num_experts, generator=random) * 0.1 / model.topk

        def copy() -> Surroundings:
            router = Router(
                gate.contiguous().to(device, DTYPE), model.topk, block.scoring,
                bias.to(device) if block.bias else None, model.groups, model.topk_groups,
                block.renormalize, block.scale,
            )  # fmt: skip
            expert = shared.one(seed_of("shared", seed), device) if shared else None
            return Surroundings(router, expert)

        return [copy() for _ in range(1 if device.type == "cpu" else COPIES)]


def steer(batch: Inputs, router: Router) -> Inputs:
    """Moves each token so that the router chooses the batch's ids, and gives its FP32 choices.

    Where no router could, as with ids in too many groups, it keeps what it can and adds some at
    random. The chosen experts lead by so much that no rounding changes the choice.
    """
    gate, x = router.gate.float(), batch.x.float()
    found = x @ gate.T
    noise = found.sigmoid()

    def logits_for(ids: Tensor) -> Tensor:
        chosen = torch.zeros((len(x), 1 + len(gate)), dtype=torch.bool, device=x.device)
        chosen.scatter_(1, 1 + ids.long(), True)  # the first column takes a trace's -1
        return torch.where(chosen[:, 1:], noise + 1, noise - 3)

    _, ids = replace(router, bias=None).expected(logits_for(batch.ids))
    moved = (x + (logits_for(ids) - found) @ gate).to(DTYPE)
    return Inputs(moved, *router.expected(moved.float() @ gate.T))

"""The inputs of a point's calls."""

import torch
from torch import Generator, Tensor

from ep_plugin.experts.swiglu import Experts
from ep_plugin.experts.timing import Inputs, Layer
from ep_plugin.ops import wire
from ep_plugin.ops.device import describe
from ep_plugin.ops.timers import UNTIMED
from ep_plugin.tools.workloads.routings import seed_of
from ep_plugin.tools.workloads.workload import Workload

DTYPE = torch.bfloat16


def draw(
    workload: Workload,
    sources: int,
    tokens: int,
    index: int,
    device: torch.device,
    fp8_wire: bool = False,
) -> Inputs:
    """`tokens` rows from each of `sources` ranks."""
    ranks = range(sources)
    ids = torch.cat([workload.ids(rank, tokens, index) for rank in ranks]).to(device)
    weights = torch.cat([workload.weights(rank, tokens, index) for rank in ranks]).to(device)
    random = Generator(device).manual_seed(seed_of("payload", workload.seed, tokens, index))
    x = torch.randn((len(ids), workload.model.hidden), generator=random, dtype=DTYPE, device=device)
    if not fp8_wire:
        return Inputs(x, weights, ids)
    codes, scales = wire.quantize(x, describe(device).fp8)
    return Inputs(codes, weights, ids, scales)


def as_layer(experts: Experts) -> Layer:
    def run(batch: Inputs) -> Tensor:
        out = torch.empty_like(batch.x, dtype=DTYPE)
        experts.run(batch.x, batch.weights, batch.ids, out, UNTIMED, batch.scales)
        return out

    return run

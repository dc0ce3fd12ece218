"""A command's transport, set up as a server's load sets it up."""

from collections.abc import Sequence

import torch

from ep_plugin.engines.vllm.wording import VLLM
from ep_plugin.ops.device import describe
from ep_plugin.options import Options
from ep_plugin.runtime.connect import Connection, Replan, connect
from ep_plugin.runtime.planning.experts import Kernels
from ep_plugin.tools.preview import kernels_of
from ep_plugin.tools.ranks.world import CommWorld
from ep_plugin.tools.workloads.models import Model
from ep_plugin.transports.base import Shape


def shape_of(model: Model, capacity: int) -> Shape:
    return Shape(model.hidden, model.topk, model.num_experts, capacity, getattr(torch, model.dtype))


def kernels_on(world: CommWorld, model: Model, options: Options) -> Kernels:
    return kernels_of(model, options, describe(world.device))


def connect_rank(
    world: CommWorld,
    options: Options,
    model: Model,
    capacity: int,
    owners: Sequence[int],
    replan: Replan = tuple,
) -> Connection:
    ranks = world.ranks
    return connect(
        options,
        shape_of(model, capacity),
        world.device,
        ranks if ranks.size > 1 else None,
        [expert for expert, owner in enumerate(owners) if owner == ranks.rank],
        world.deadline,
        kernels_on(world, model, options).takes_fp8,
        replan,
        wording=VLLM,
    )

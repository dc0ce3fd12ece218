"""A command's transport, set up as a server's load sets it up."""

from collections.abc import Sequence

import torch

from ep_plugin.bench.models import Model
from ep_plugin.bench.world import World
from ep_plugin.options import Options
from ep_plugin.transports import Connection, Shape, connect
from ep_plugin.transports.connect import Replan


def shape_of(model: Model, capacity: int) -> Shape:
    return Shape(model.hidden, model.topk, model.num_experts, capacity, torch.bfloat16)


def connect_rank(
    world: World,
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
        model.fp8_experts,
        replan,
    )

"""The multi-node RDMA transport, on AMD's MORI."""

from collections.abc import Sequence

import torch

from ep_plugin.errors import LoadError
from ep_plugin.transports.base import Shape, Transport
from ep_plugin.transports.ranks import Ranks
from ep_plugin.transports.topology import Topology
from ep_plugin.tuning import Plan


def why_no_mori(
    shape: Shape,
    topology: Topology,
    owners: Sequence[int],
    device: torch.device,
    allow_untested: bool,
) -> str | None:
    return "mori is not supported yet"


def connect_mori(
    shape: Shape,
    ranks: Ranks,
    topology: Topology,
    owners: Sequence[int],
    plans: Sequence[Plan],
    device: torch.device,
) -> Transport:
    raise LoadError("mori is not supported yet.")

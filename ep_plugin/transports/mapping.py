"""Links the peer transports of ranks that are processes."""

from collections.abc import Sequence

import torch

from ep_plugin.errors import LoadError
from ep_plugin.transports.base import Deadline, Shape
from ep_plugin.transports.peer import PeerTransport
from ep_plugin.transports.ranks import Ranks
from ep_plugin.tuning import Plan

_TO_BUILD = (
    "If memory ran out, lower --max-num-batched-tokens. If there is no code for this GPU, "
    "rebuild with its architecture in PYTORCH_ROCM_ARCH or TORCH_CUDA_ARCH_LIST."
)
_TO_MAP = (
    "The GPUs need peer access, and the ranks one IPC namespace. On ROCm, try the other value "
    "of HSA_ENABLE_IPC_MODE_LEGACY (0 or 1)."
)


class MappingError(LoadError):
    """Raised on all ranks, which have freed their buffers and are still in step."""


def connect_peers(
    shape: Shape,
    ranks: Ranks,
    owners: Sequence[int],
    plans: Sequence[Plan],
    deadline: Deadline,
    device: torch.device,
    ranks_per_gpu: int,
) -> PeerTransport:
    """Maps every rank's arena into every other rank's process."""
    transport = ranks.together(
        lambda: PeerTransport(
            shape, ranks.rank, ranks.size, owners, plans, deadline, device, ranks_per_gpu,
            wait_for_all=ranks.wait_for_all,
        ),
        _TO_BUILD,
    )  # fmt: skip
    arena = transport.arena

    def map_all() -> list[int]:
        return [
            arena.address if rank == ranks.rank else arena.map_peer(handle)
            for rank, handle in enumerate(handles)
        ]

    def hear_all() -> None:
        """A driver can grant a mapping that carries nothing."""
        if silent := transport.receive_probes():
            raise RuntimeError(f"what rank {silent[0]} wrote to this GPU's memory did not arrive")

    try:
        handles = ranks.share(ranks.together(arena.export, _TO_MAP, MappingError))
        transport.link(ranks.together(map_all, _TO_MAP, MappingError))
        ranks.together(transport.send_probe, _TO_MAP)
        ranks.together(hear_all, _TO_MAP, MappingError)
    except MappingError:
        transport.close()
        raise
    return transport

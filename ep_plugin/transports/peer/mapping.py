"""Links the peer transports of ranks that are processes."""

from collections.abc import Sequence

import torch

from ep_plugin.transports import topology
from ep_plugin.transports.base import ConnectArgs
from ep_plugin.transports.peer.transport import PeerTransport
from ep_plugin.transports.spec import MappingError

_TO_BUILD = (
    "If memory ran out, lower {capacity}. If there is no code for this GPU, "
    "rebuild with its architecture in PYTORCH_ROCM_ARCH or TORCH_CUDA_ARCH_LIST."
)
_TO_MAP = (
    "The GPUs need peer access, and the ranks one IPC namespace. On ROCm, try the other value "
    "of HSA_ENABLE_IPC_MODE_LEGACY (0 or 1)."
)


def connect_peer(args: ConnectArgs) -> PeerTransport:
    """Maps every rank's arenas into every other rank's process."""
    shape, ranks, site, owners, plans, deadline, device = args
    ranks.together(lambda: _check_access(device, site.topology.gpus), _TO_MAP, MappingError)
    transport = ranks.together(
        lambda: PeerTransport(
            shape, ranks.rank, ranks.size, owners, plans, deadline, device,
            site.topology.ranks_per_gpu, wait_for_all=ranks.wait_for_all,
        ),
        _TO_BUILD.format(capacity=site.wording.capacity),
    )  # fmt: skip

    def export() -> list[bytes]:
        return [arena.export() for arena in transport.arenas]

    def map_all() -> list[list[int]]:
        return [
            transport.addresses
            if rank == ranks.rank
            else [a.map_remote(handle) for a, handle in zip(transport.arenas, theirs, strict=True)]
            for rank, theirs in enumerate(handles)
        ]

    def hear_all() -> None:
        """A driver can grant a mapping that carries nothing."""
        if silent := transport.receive_probes():
            raise RuntimeError(f"what rank {silent[0]} wrote to this GPU's memory did not arrive")

    try:
        handles = ranks.share(ranks.together(export, _TO_MAP, MappingError))
        transport.link(ranks.together(map_all, _TO_MAP, MappingError))
        ranks.together(transport.send_probe, _TO_MAP)
        ranks.together(hear_all, _TO_MAP, MappingError)
    except MappingError:
        transport.close()
        raise
    return transport


def _check_access(device: torch.device, gpus: Sequence[str | None]) -> None:
    """A mapping may open between GPUs that cannot reach each other, and its first write then ends
    the process. Of a GPU that this process does not see, the driver cannot be asked."""
    if device.type != "cuda":
        return
    own = topology.gpu_id(device)
    for index in range(torch.cuda.device_count()):
        other = topology.gpu_id(torch.device("cuda", index))
        if other != own and other in gpus and not torch.cuda.can_device_access_peer(device, index):
            raise RuntimeError(f"its GPU has no peer access to that of rank {gpus.index(other)}")

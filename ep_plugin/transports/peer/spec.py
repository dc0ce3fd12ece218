"""Which loads the peer transport can serve, and with which launch settings."""

from typing import TYPE_CHECKING

from ep_plugin.transports.facts import Layer, Site
from ep_plugin.transports.spec import LaunchRules, TransportSpec
from ep_plugin.tuning import Bucket, Key, Launch, Settings
from ep_plugin.tuning.limits import why_no_peer

if TYPE_CHECKING:
    from ep_plugin.transports.base import Shape

# Resident on the smallest share of a GPU, and within 1,024 threads at either wave size.
DEFAULT = Settings((Bucket(Launch(blocks=4, warps=16), Launch(blocks=4, warps=16)),))

# Before this release of ROCm, mapping 2 GiB between GPUs hangs (ROCm/rocm-systems#1999). The driver
# rounds sizes up to its pages.
_FIXED_ROCM, _MOST_BYTES = (7, 2), 2**31 - 2**22


def _why_not(layer: Layer, wire: str, site: Site) -> str | None:
    topology = site.topology
    if topology.num_hosts > 1:
        return f"the ranks are on {topology.num_hosts} hosts"
    if not topology.on_gpus:
        return "the ranks are on CPUs"
    too_large = why_no_peer(topology.size, layer.topk, layer.capacity, layer.hidden, layer.itemsize)
    return too_large or site.obstacles.get(PEER.name) or _why_not_mappable(layer, site)


def _why_not_mappable(layer: Layer, site: Site) -> str | None:
    """Neither of peer's two buffers has more in a row than a whole token, its ids and weights."""
    if site.hip is None or tuple(map(int, site.hip.split(".")[:2])) >= _FIXED_ROCM:
        return None
    most = _MOST_BYTES // (site.topology.size * (layer.hidden * layer.itemsize + 8 * layer.topk))
    if layer.capacity <= most:
        return None
    return (
        f"ROCm before 7.2 cannot map peer's buffers for over {most} tokens a rank "
        f"({site.wording.rank_capacity})"
    )


def _resident_blocks(shape: "Shape", key: Key, compute_units: int, phase: str, warps: int) -> int:
    from ep_plugin.transports.peer.transport import most_blocks

    return most_blocks(phase, key.family, shape, warps, key.ranks_per_gpu)


PEER = TransportSpec(
    "peer",
    "ep_plugin.transports.peer.mapping:connect_peer",
    _why_not,
    why_first=lambda topology: f"{topology.size} ranks on one GPU host",
    launches=LaunchRules(DEFAULT, max_warps=32, resident_blocks=_resident_blocks),
    one_host=True,
)

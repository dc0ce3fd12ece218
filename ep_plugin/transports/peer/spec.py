"""Which loads the peer transport can serve, and with which launch settings."""

from typing import TYPE_CHECKING

from ep_plugin import abi
from ep_plugin.transports.facts import Layer, Site
from ep_plugin.transports.spec import LaunchRules, TransportSpec
from ep_plugin.tuning import Bucket, Key, Launch, Settings

if TYPE_CHECKING:
    from ep_plugin.transports.base import Shape

MAX_CAPACITY = 2**20 - 1  # a flag has 20 bits for the bound

# Resident on the smallest share of a GPU, and within 1,024 threads at either wave size.
DEFAULT = Settings((Bucket(Launch(blocks=4, warps=16), Launch(blocks=4, warps=16)),))

# Before this release of ROCm, mapping 2 GiB between GPUs hangs (ROCm/rocm-systems#1999). The driver
# rounds sizes up to its pages.
_FIXED_ROCM, _MOST_BYTES = (7, 2), 2**31 - 2**22


def why_no_peer(ranks: int, topk: int, capacity: int, hidden: int, itemsize: int) -> str | None:
    """Why the peer kernels cannot carry this layer, or None if they can."""
    for what, value, most in (
        ("ranks", ranks, abi.MAX_RANKS),
        ("experts per token", topk, abi.MAX_TOPK),
        ("tokens per step", capacity, MAX_CAPACITY),
    ):
        if value > most:
            return f"peer takes at most {most} {what}, not {value}"
    multiple = abi.PACK_BYTES // itemsize
    if hidden % multiple:
        return f"peer needs a hidden size that is a multiple of {multiple}, not {hidden}"
    return None


def why_no_overlap(ranks: int, topk: int, dtype: str) -> str | None:
    """A token's slots take the rows that its ranks have without overlap."""
    if topk > ranks:
        return f"overlap needs a rank for each of a token's {topk} experts, and there are {ranks}"
    return None if dtype == "bfloat16" else f"overlap needs bfloat16 activations, not {dtype}"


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


def most_blocks(phase: str, family: abi.Family, shape: "Shape", warps: int, sharing: int) -> int:
    """Waiting blocks must leave room for those that they wait for, on a GPU that ranks share."""
    from ep_plugin.ops import extension, library, wire

    if warps > abi.MAX_BLOCK_THREADS // extension.load().wave_size():
        return 0
    kernel = (abi.EXCHANGES.index(phase), abi.FAMILIES.index(family))
    types = (library.FLOAT_TYPES.index(shape.dtype), wire.ENCODINGS.index(shape.encoding))
    return int(extension.load().resident_peer_blocks(*kernel, *types, warps)) // sharing


def _resident_blocks(shape: "Shape", key: Key, compute_units: int, phase: str, warps: int) -> int:
    return most_blocks(phase, key.family, shape, warps, key.ranks_per_gpu)


PEER = TransportSpec(
    "peer",
    "ep_plugin.transports.peer.mapping:connect_peer",
    _why_not,
    why_first=lambda topology: f"{topology.size} ranks on one GPU host",
    launches=LaunchRules(DEFAULT, abi.MAX_BLOCK_THREADS // 32, _resident_blocks),
    one_host=True,
)

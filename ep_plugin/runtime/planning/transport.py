"""Which wire and which transport a load gets, and why."""

from ep_plugin.errors import LoadError
from ep_plugin.options import Geometry
from ep_plugin.runtime.planning.facts import WIRES, Layer, Site
from ep_plugin.runtime.planning.mori import why_mori_does_not_fit
from ep_plugin.tuning.limits import FP8_WIRE_UNIT, why_no_peer

# Before this release of ROCm, mapping 2 GiB between GPUs hangs (ROCm/rocm-systems#1999). The driver
# rounds sizes up to its pages.
_FIXED_ROCM, _MOST_BYTES = (7, 2), 2**31 - 2**22


def choose_wire(wanted: str, layer: Layer, site: Site) -> str:
    """`auto` takes FP8 only where the experts would quantize to it anyway."""
    if site.topology is None:
        return WIRES[layer.dtype]
    if wanted == "bf16" and layer.dtype != "bfloat16":
        raise LoadError(
            f'"wire": "bf16" would round this model\'s {layer.dtype} activations. '
            'Use "auto", or --dtype bfloat16.'
        )
    if wanted == "fp8" and layer.hidden % FP8_WIRE_UNIT:
        raise LoadError(
            f'"wire": "fp8" needs a hidden size that is a multiple of {FP8_WIRE_UNIT}, not '
            f'{layer.hidden}. Use "auto".'
        )
    lossless = wanted == "auto" and layer.takes_fp8 and layer.hidden % FP8_WIRE_UNIT == 0
    return "fp8" if wanted == "fp8" or lossless else WIRES[layer.dtype]


def choose_transport(wanted: str, layer: Layer, wire: str, site: Site) -> tuple[str, str]:
    """The transport's name, and the reason."""
    topology = site.topology
    if topology is None:
        if wanted not in ("auto", "local"):
            raise LoadError(
                f'"transport": "{wanted}" has nothing to carry: tokens are dispatched only with '
                "data parallelism and --enable-expert-parallel. Leave the option out."
            )
        return "local", "nothing is dispatched"
    if wanted == "local":
        raise LoadError(
            f'"transport": "local" cannot reach the experts of the other {topology.size - 1} '
            "rank(s). Leave the option out."
        )

    hosts = f"the ranks are on {topology.num_hosts} hosts"
    if topology.num_hosts > 1:
        no_peer: str | None = hosts
    elif not topology.on_gpus:
        no_peer = "the ranks are on CPUs"
    else:
        sizes = (layer.topk, layer.capacity, layer.hidden, layer.itemsize)
        no_peer = why_no_peer(topology.size, *sizes) or site.no_peer
        no_peer = no_peer or _why_not_mappable(layer, topology.size, site.hip)
    no_mori = why_mori_does_not_fit(layer, wire, site) or site.no_mori
    if wanted != "auto":
        if obstacle := {"peer": no_peer, "mori": no_mori}.get(wanted):
            raise LoadError(f'"transport": "{wanted}" cannot be used: {obstacle}. Use "auto".')
        return wanted, "requested"
    if no_peer is None:
        return "peer", f"{topology.size} ranks on one GPU host"
    if topology.num_hosts == 1:
        return "collective", no_peer
    return ("collective", f"{hosts}, and {no_mori}") if no_mori else ("mori", hosts)


def _why_not_mappable(layer: Layer, num_ranks: int, hip: str | None) -> str | None:
    """Neither of peer's two buffers has more in a row than a whole token, its ids and weights."""
    if hip is None or tuple(map(int, hip.split(".")[:2])) >= _FIXED_ROCM:
        return None
    most = _MOST_BYTES // (num_ranks * (layer.hidden * layer.itemsize + 8 * layer.topk))
    if layer.capacity <= most:
        return None
    return (
        f"ROCm before 7.2 cannot map peer's buffers for over {most} tokens a rank "
        "(--max-num-batched-tokens, divided by the TP size)"
    )


def check_geometry_is_used(geometry: Geometry | None, transport: str, reason: str) -> None:
    if geometry is None or geometry == Geometry() or transport == "mori":
        return
    if transport != "peer":
        unused = '"geometry" is for the peer and mori transports'
    elif geometry.needs_rdma:
        unused = '"num_qp" and "rdma_blocks" are for the mori transport'
    else:
        return
    raise LoadError(f"{unused}, and this load uses {transport} ({reason}). Leave that out.")

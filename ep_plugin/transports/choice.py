"""Which transport and which wire a load gets, and why. Pure functions."""

from dataclasses import replace

import torch

from ep_plugin.errors import LoadError
from ep_plugin.ops.device import Device
from ep_plugin.ops.fp8 import UNIT
from ep_plugin.options import Geometry
from ep_plugin.transports.base import Shape
from ep_plugin.transports.topology import Topology
from ep_plugin.tuning.limits import why_no_peer


def choose_wire(wanted: str, shape: Shape, device: Device, fp8_experts: bool) -> Shape:
    """`auto` takes FP8 only where the experts would quantize to it anyway."""
    if wanted == "bf16" and shape.dtype != torch.bfloat16:
        raise LoadError(
            f'"wire": "bf16" would round this model\'s {shape.dtype} activations. '
            'Use "auto", or --dtype bfloat16.'
        )
    if wanted == "fp8" and shape.hidden % UNIT:
        raise LoadError(
            f'"wire": "fp8" needs a hidden size that is a multiple of {UNIT}, not {shape.hidden}. '
            'Use "auto".'
        )
    lossless = wanted == "auto" and fp8_experts and shape.hidden % UNIT == 0
    return replace(shape, fp8=device.fp8 if wanted == "fp8" or lossless else None)


def choose_transport(
    wanted: str, shape: Shape, topology: Topology | None, why_no_mori: str | None
) -> tuple[str, str]:
    """The transport's name, and the reason. `topology` is None if no token leaves its rank."""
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
        sizes = (shape.topk, shape.capacity, shape.hidden, shape.dtype.itemsize)
        no_peer = why_no_peer(topology.size, *sizes)
    if wanted != "auto":
        if obstacle := {"peer": no_peer, "mori": why_no_mori}.get(wanted):
            raise LoadError(f'"transport": "{wanted}" cannot be used: {obstacle}. Use "auto".')
        return wanted, "requested"
    if no_peer is None:
        return "peer", f"{topology.size} ranks on one GPU host"
    if topology.num_hosts == 1:
        return "collective", no_peer
    return ("collective", f"{hosts}, and {why_no_mori}") if why_no_mori else ("mori", hosts)


def check_geometry_is_used(geometry: Geometry | None, transport: str, reason: str) -> None:
    if geometry in (None, Geometry()) or transport == "mori":
        return
    assert geometry is not None
    if transport != "peer":
        unused = '"geometry" is for the peer and mori transports'
    elif geometry.needs_rdma:
        unused = '"num_qp" and "rdma_blocks" are for the mori transport'
    else:
        return
    raise LoadError(f"{unused}, and this load uses {transport} ({reason}). Leave that out.")

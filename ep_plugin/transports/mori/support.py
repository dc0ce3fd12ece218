"""What MORI's multi-node kernels can carry, and where they can run."""

from collections.abc import Sequence
from pathlib import Path

import torch

from ep_plugin.ops.device import describe
from ep_plugin.transports.base import Shape
from ep_plugin.transports.mori import library
from ep_plugin.transports.topology import Topology

ARCHITECTURES = ("gfx942", "gfx950")
WAVE = 64
RDMA_DEVICES = Path("/dev/infiniband")


def why_no_mori(
    shape: Shape,
    topology: Topology,
    owners: Sequence[int],
    device: torch.device,
    allow_untested: bool,
) -> str | None:
    """Why this rank cannot use MORI, or None if it can. Talks to no other rank."""
    return (
        _why_not_here(device)
        or _why_not_across(topology)
        or _why_not_this_layer(shape, topology, owners)
        or _why_not_loadable(allow_untested)
    )


def _why_not_here(device: torch.device) -> str | None:
    if (arch := describe(device).arch) not in ARCHITECTURES:
        return f"amd-mori needs ROCm on {' or '.join(ARCHITECTURES)}, and the device is {arch}"
    return None


def _why_not_across(topology: Topology) -> str | None:
    hosts = list(topology.hosts)
    if topology.num_hosts == 1:
        return "the ranks are on one host, and mori is only for RDMA between hosts"
    if topology.ranks_per_gpu > 1:
        return f"{topology.ranks_per_gpu} ranks share a GPU, and MORI needs one for each"
    counts = [hosts.count(host) for host in dict.fromkeys(hosts)]
    if len(set(counts)) > 1:
        return f"the hosts have {counts} ranks, and MORI needs the same number on each"
    if hosts != sorted(hosts, key=hosts.index):
        return "MORI needs the ranks of each host to be numbered one after the other"
    if counts[0] > WAVE:
        return f"a host has {counts[0]} ranks, and MORI takes at most {WAVE}"
    if not any(RDMA_DEVICES.glob("uverbs*")):
        return f"there is no RDMA device in {RDMA_DEVICES} (a container must be given that folder)"
    return None


def _why_not_this_layer(shape: Shape, topology: Topology, owners: Sequence[int]) -> str | None:
    ranks = topology.size
    if shape.dtype not in (torch.bfloat16, torch.float32):
        return f"MORI has no kernels for {shape.dtype} (--dtype bfloat16 has them)"
    if (row_bytes := shape.hidden * (shape.fp8 or shape.dtype).itemsize) % 16:
        return f"a token has {row_bytes} bytes, and MORI needs a multiple of 16"
    if shape.num_experts % ranks:
        return f"MORI needs equal shares, and {shape.num_experts} experts are on {ranks} ranks"
    if list(owners) != [expert * ranks // shape.num_experts for expert in range(shape.num_experts)]:
        return (
            "MORI needs each rank to hold consecutive experts, in rank order "
            "(--expert-placement-strategy linear)"
        )
    # It keeps a slot for each host in an array of top-k, and a route for each of top-k in an
    # array that it sizes by the experts.
    most = min(WAVE - 1, shape.num_experts)
    if not topology.num_hosts <= shape.topk <= most:
        return (
            f"top-k is {shape.topk}, and with {topology.num_hosts} hosts and {shape.num_experts} "
            f"experts MORI needs it to be from {topology.num_hosts} to {most}"
        )
    if shape.capacity > (most := (2**31 - 1) // ranks**2 // WAVE * WAVE):
        return (
            f"the capacity is {shape.capacity}, and on {ranks} ranks MORI's 32-bit routes hold "
            f"{most} (--max-num-batched-tokens)"
        )
    return None


def _why_not_loadable(allow_untested: bool) -> str | None:
    try:
        version = library.version()
        if version is None:
            return f"amd-mori is not installed ({library.INSTALL})"
        if version != library.CHECKED_VERSION and not allow_untested:
            return (
                f"MORI is version {version}, and only {library.CHECKED_VERSION} was checked "
                f'({library.INSTALL}, or set "allow_untested": true)'
            )
        wave = library.load().wave
    except (ImportError, AttributeError, OSError, RuntimeError, ValueError) as error:
        return f"MORI does not load: {error} (it needs ROCm's libraries, and {library.INSTALL})"
    if wave != WAVE:
        return f"MORI takes a wave to be {wave} wide (unset MORI_WAVE_SIZE and MORI_GPU_ARCHS)"
    return None

"""What MORI's multi-node kernels can carry, between which GPUs, and with which launches."""

from ep_plugin.options import Launch
from ep_plugin.transports.facts import Layer, Site, Topology

ARCHITECTURES = ("gfx942", "gfx950")
WAVE = 64
# A block has at most 1,024 threads. MORI's kernels are compiled for that many, so whatever
# registers they take, a CU holds this many of their waves.
MAX_WARPS = 16


def why_not(layer: Layer, wire: str, site: Site) -> str | None:
    """Apart from what is installed, which the probe finds."""
    return why_not_on(site) or _why_not_across(site.topology) or _why_not_layer(layer, wire, site)


def why_not_on(site: Site) -> str | None:
    if site.batch_invariant:
        return "MORI's order of summing is not batch-invariant"
    if arch := next((gpu.arch for gpu in site.gpus if gpu.arch not in ARCHITECTURES), None):
        return f"amd-mori needs ROCm on {' or '.join(ARCHITECTURES)}, and the device is {arch}"
    return None


def resident_blocks(num_cus: int, warps: int) -> int:
    return num_cus * (MAX_WARPS // warps)


def why_not_launch(launch: Launch, num_cus: int) -> str | None:
    """MORI's own Python accepts more, and then hangs. A field that is not set counts as the least
    that could run."""
    warps = 1 if launch.warps is None else launch.warps
    rdma_blocks = 1 if launch.rdma_blocks is None else launch.rdma_blocks
    blocks = rdma_blocks + 1 if launch.blocks is None else launch.blocks
    if not 1 <= warps <= MAX_WARPS:
        return f"warps must be from 1 to {MAX_WARPS}"
    if blocks < 2:
        return "blocks must be 2 or more, as some serve RDMA and the rest serve this host"
    if not 1 <= rdma_blocks < blocks:
        return f"rdma_blocks must be from 1 to {blocks - 1}, to leave a block for this host"
    if blocks > (resident := resident_blocks(num_cus, warps)):
        return (
            f"only {resident} such blocks are sure to be resident on {num_cus} CUs, and one that "
            "is not can be waited for without end"
        )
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
    return None


def _why_not_layer(layer: Layer, wire: str, site: Site) -> str | None:
    topology, wording = site.topology, site.wording
    ranks, experts = topology.size, layer.num_experts
    if layer.dtype == "float16":
        return f"MORI has no kernels for torch.float16 ({wording.bfloat16} has them)"
    if wire == "fp4":
        return 'MORI has no FP4 kernels between hosts ("wire": "fp8" has them)'
    if (row_bytes := layer.hidden * (1 if wire == "fp8" else layer.itemsize)) % 16:
        return f"a token has {row_bytes} bytes, and MORI needs a multiple of 16"
    if experts % ranks:
        return f"MORI needs equal shares, and {experts} experts are on {ranks} ranks"
    if any(owner != expert * ranks // experts for expert, owner in enumerate(layer.owners or ())):
        return (
            "MORI needs each rank to hold consecutive experts, in rank order "
            f"({wording.linear_placement})"
        )
    # It keeps a slot for each host in an array of top-k, and a route for each of top-k in an
    # array that it sizes by the experts.
    most = min(WAVE - 1, experts)
    if not topology.num_hosts <= layer.topk <= most:
        return (
            f"top-k is {layer.topk}, and with {topology.num_hosts} hosts and {experts} "
            f"experts MORI needs it to be from {topology.num_hosts} to {most}"
        )
    if layer.capacity > (most := (2**31 - 1) // ranks**2 // WAVE * WAVE):
        return (
            f"the capacity is {layer.capacity}, and on {ranks} ranks MORI's 32-bit routes hold "
            f"{most} ({wording.capacity})"
        )
    return None

"""What MORI's multi-node kernels can carry, and between which GPUs."""

from ep_plugin.runtime.planning.facts import Layer, Site, Topology
from ep_plugin.tuning.limits import MORI_WAVE

ARCHITECTURES = ("gfx942", "gfx950")


def why_mori_does_not_fit(layer: Layer, wire: str, site: Site) -> str | None:
    """Apart from what is installed, which is `site.no_mori`."""
    assert site.topology is not None
    if site.batch_invariant:
        return "MORI's order of summing is not batch-invariant"
    if arch := next((gpu.arch for gpu in site.gpus if gpu.arch not in ARCHITECTURES), None):
        return f"amd-mori needs ROCm on {' or '.join(ARCHITECTURES)}, and the device is {arch}"
    return _why_not_across(site.topology) or _why_not_this_layer(layer, wire, site.topology)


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
    if counts[0] > MORI_WAVE:
        return f"a host has {counts[0]} ranks, and MORI takes at most {MORI_WAVE}"
    return None


def _why_not_this_layer(layer: Layer, wire: str, topology: Topology) -> str | None:
    ranks, experts = topology.size, layer.num_experts
    if layer.dtype == "float16":
        return "MORI has no kernels for torch.float16 (--dtype bfloat16 has them)"
    if (row_bytes := layer.hidden * (1 if wire == "fp8" else layer.itemsize)) % 16:
        return f"a token has {row_bytes} bytes, and MORI needs a multiple of 16"
    if experts % ranks:
        return f"MORI needs equal shares, and {experts} experts are on {ranks} ranks"
    if any(owner != expert * ranks // experts for expert, owner in enumerate(layer.owners or ())):
        return (
            "MORI needs each rank to hold consecutive experts, in rank order "
            "(--expert-placement-strategy linear)"
        )
    # It keeps a slot for each host in an array of top-k, and a route for each of top-k in an
    # array that it sizes by the experts.
    most = min(MORI_WAVE - 1, experts)
    if not topology.num_hosts <= layer.topk <= most:
        return (
            f"top-k is {layer.topk}, and with {topology.num_hosts} hosts and {experts} "
            f"experts MORI needs it to be from {topology.num_hosts} to {most}"
        )
    if layer.capacity > (most := (2**31 - 1) // ranks**2 // MORI_WAVE * MORI_WAVE):
        return (
            f"the capacity is {layer.capacity}, and on {ranks} ranks MORI's 32-bit routes hold "
            f"{most} (--max-num-batched-tokens)"
        )
    return None

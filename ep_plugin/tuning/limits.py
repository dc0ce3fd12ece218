"""What MORI's kernels can be launched with. Its own Python accepts more, and then hangs."""

# A block has at most 1,024 threads. MORI's kernels are compiled for that many, so whatever
# registers they take, a CU holds this many of their waves.
MORI_MAX_WARPS = 16


def mori_resident_blocks(num_cus: int, warps: int) -> int:
    return num_cus * (MORI_MAX_WARPS // warps)


def why_mori_cannot(triple: tuple[int, int, int], num_cus: int) -> str | None:
    blocks, rdma_blocks, warps = triple
    if not 1 <= warps <= MORI_MAX_WARPS:
        return f"warps must be from 1 to {MORI_MAX_WARPS}"
    if blocks < 2:
        return "blocks must be 2 or more, as some serve RDMA and the rest serve this host"
    if not 1 <= rdma_blocks < blocks:
        return f"rdma_blocks must be from 1 to {blocks - 1}, to leave a block for this host"
    if blocks > (resident := mori_resident_blocks(num_cus, warps)):
        return (
            f"only {resident} such blocks are sure to be resident on {num_cus} CUs, and one that "
            "is not can be waited for without end"
        )
    return None

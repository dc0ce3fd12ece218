"""What the kernels can carry, and be launched with. This module does not need torch."""

FP8_WIRE_UNIT = 16  # a thread converts this many values, so rows are multiples of it

PEER_MAX_RANKS = 16  # ep::kMaxRanks
PEER_MAX_TOPK = 32  # a lane for each slot, in the narrowest wave
PEER_MAX_CAPACITY = 2**20 - 1  # a flag has 20 bits for the bound
PEER_ROW_ALIGNMENT = 16  # bytes

# A block has at most 1,024 threads. MORI's kernels are compiled for that many, so whatever
# registers they take, a CU holds this many of their waves.
MORI_MAX_WARPS = 16
MORI_WAVE = 64


def why_no_peer(ranks: int, topk: int, capacity: int, hidden: int, itemsize: int) -> str | None:
    """Why the peer kernels cannot carry this layer, or None if they can."""
    for what, value, most in (
        ("ranks", ranks, PEER_MAX_RANKS),
        ("experts per token", topk, PEER_MAX_TOPK),
        ("tokens per step", capacity, PEER_MAX_CAPACITY),
    ):
        if value > most:
            return f"peer takes at most {most} {what}, not {value}"
    multiple = PEER_ROW_ALIGNMENT // itemsize
    if hidden % multiple:
        return f"peer needs a hidden size that is a multiple of {multiple}, not {hidden}"
    return None


def mori_resident_blocks(num_cus: int, warps: int) -> int:
    return num_cus * (MORI_MAX_WARPS // warps)


def why_mori_cannot(triple: tuple[int, int, int], num_cus: int) -> str | None:
    """MORI's own Python accepts more, and then hangs."""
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

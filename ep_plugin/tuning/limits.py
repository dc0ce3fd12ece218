"""What the kernels can carry, and be launched with. This module does not need torch."""

FP8_WIRE_UNIT = 16  # a thread converts this many values, so rows are multiples of it

PEER_MAX_RANKS = 16  # ep::kMaxRanks
PEER_MAX_TOPK = 32  # a lane for each slot, in the narrowest wave
PEER_MAX_CAPACITY = 2**20 - 1  # a flag has 20 bits for the bound
PEER_ROW_ALIGNMENT = 16  # bytes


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

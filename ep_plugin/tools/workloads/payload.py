"""Rows that say whose they are, and that any rank can make again to compare with.

A row is a window of one pool of random values. Its first columns are stamped: their signs, which
quantization keeps, spell the source rank and the token's number.
"""

import torch
from torch import Tensor

from ep_plugin.errors import InputError
from ep_plugin.reference import FP4, e2m1_values
from ep_plugin.tools.workloads.routings import generator

STAMP_BITS, _TOKEN_BITS = 32, 20
MAX_TOKENS = 2**_TOKEN_BITS
_WINDOWS, _STEP = 2**16, 8
_RUN = 64  # columns of one magnitude


def check_fit(hidden: int, capacity: int) -> None:
    if hidden < STAMP_BITS:
        raise InputError(
            f"a hidden size of {hidden} cannot hold a stamp. Use {STAMP_BITS} or more."
        )
    if capacity > MAX_TOKENS:
        raise InputError(f"a stamp cannot count {capacity} tokens. Use {MAX_TOKENS} at most.")


class Payload:
    def __init__(
        self, hidden: int, seed: int, device: torch.device, dtype: str = "bfloat16"
    ) -> None:
        random = generator("payload", seed)
        runs = (_WINDOWS * _STEP + hidden) // _RUN + 1
        # Unequal magnitudes give every group its own scale, and subnormal codes.
        magnitudes = torch.randint(-10, 5, (runs, 1), generator=random).float().exp2()
        magnitudes[torch.arange(runs) % 256 < 4] = 0  # now and then, a whole group of zeros
        pool = torch.randn((runs, _RUN), generator=random) * magnitudes
        self._windows = pool.flatten().to(device, getattr(torch, dtype)).unfold(0, hidden, _STEP)
        self._bits = torch.arange(STAMP_BITS, device=device)
        # With a vote among three, a row whose stamp is hit is still named rightly.
        self._copies = 3 if hidden >= 3 * STAMP_BITS else 1

    def rows(self, sources: Tensor, tokens: Tensor, salt: int) -> Tensor:
        """[n, hidden]. Another `salt` gives other values under the same stamps."""
        x = self._windows[(sources * 7919 + tokens * 40503 + salt % _WINDOWS) % _WINDOWS]
        bits = ((sources << _TOKEN_BITS | tokens)[:, None] >> self._bits) & 1
        x[:, : self._copies * STAMP_BITS] = (1 - 2 * bits).repeat(1, self._copies).to(x.dtype)
        return x.contiguous()

    def read_stamps(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The source rank and the token number of each row, on any wire."""
        count = self._copies * STAMP_BITS
        if x.dtype == FP4:
            x = e2m1_values(x[:, : count // 2])
        signs = as_integers(x)[:, :count] < 0
        votes = signs.unflatten(1, (self._copies, STAMP_BITS)).sum(1)
        stamps = ((2 * votes > self._copies).long() << self._bits).sum(1)
        return stamps >> _TOKEN_BITS, stamps % MAX_TOKENS


def as_integers(tensor: Tensor) -> Tensor:
    """The same bits, in a type that every op takes and in which NaN equals itself."""
    return tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32}[tensor.dtype.itemsize])

"""A rank's place, as torchrun gives it."""

import os
from typing import NamedTuple

from ep_plugin.errors import InputError


class RankIdentity(NamedTuple):
    rank: int
    size: int
    local_rank: int
    rendezvous: str


def under_torchrun() -> bool:
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT")
    return all(name in os.environ for name in names)


def torchrun_rank() -> RankIdentity:
    given = [os.environ[name] for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")]
    if not all(map(str.isdecimal, given)) or int(given[0]) >= int(given[1]):
        raise InputError(
            f"RANK, WORLD_SIZE and LOCAL_RANK are {given}, which no launcher would set. "
            "Unset them, or start the command with torchrun."
        )
    rank, size, local_rank = map(int, given)
    return RankIdentity(rank, size, local_rank, "env://")


def is_first(variable: str = "RANK") -> bool:
    """Whether this process speaks for all ranks, or with LOCAL_RANK for those of its host."""
    return not under_torchrun() or os.environ[variable] == "0"

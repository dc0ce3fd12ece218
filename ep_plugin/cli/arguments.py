"""Turns what was typed into what a command runs with, or says why it cannot."""

from importlib.util import find_spec

import msgspec

from ep_plugin.errors import InputError, LoadError
from ep_plugin.options import KEY, Options
from ep_plugin.runtime.flag import read_options
from ep_plugin.tools.ranks.torchrun import torchrun_rank, under_torchrun
from ep_plugin.tools.workloads.models import Model

MAX_LOCAL_RANKS = 128


def need_torch() -> None:
    if find_spec("torch") is None:
        raise InputError(
            "this command needs torch 2.11 or later. Install the build that fits your GPU, or "
            "vLLM, which brings one."
        )


def parse_options(geometry: str | None, **given: object) -> Options:
    """Through the flag's own reader, so that both take and refuse the same."""
    try:
        given["geometry"] = None if geometry is None else msgspec.json.decode(geometry)
    except msgspec.DecodeError as error:
        example = '\'{"dispatch": {"blocks": 32, "warps": 8}}\''
        raise InputError(f"--geometry is not JSON ({error}). An example: {example}") from None
    try:
        options = read_options({KEY: given})
    except LoadError as error:
        raise InputError(error.args[0].replace(f"{KEY}.", "")) from None
    assert options is not None
    return options


def parse_tokens(text: str) -> tuple[int, ...]:
    words = [word.strip() for word in text.split(",")]
    if not all(word.isdecimal() for word in words):
        raise InputError(f"--tokens {text} is not a list of counts. An example: --tokens 1,64,513")
    if not any(map(int, words)):
        raise InputError(f"--tokens {text} would send nothing. Give a count above zero too.")
    return tuple(dict.fromkeys(map(int, words)))


def given_ranks(ranks: int | None) -> int | None:
    """torchrun's count, else that of --ranks."""
    if under_torchrun():
        size = torchrun_rank().size
        if ranks not in (None, size):
            raise InputError(f"--ranks {ranks}, but torchrun started {size}. Leave --ranks out.")
        return size
    if ranks is not None and not 1 <= ranks <= MAX_LOCAL_RANKS:
        raise InputError(
            f"--ranks {ranks} cannot be started. Give 1 to {MAX_LOCAL_RANKS}, or use torchrun "
            "for several hosts."
        )
    return ranks


def check_ranks(num_ranks: int | None, model: Model, transport: str) -> None:
    if num_ranks:
        model.check_ranks(num_ranks)
    if num_ranks and transport != "auto" and (transport == "local") != (num_ranks == 1):
        needs = "one rank" if transport == "local" else "two ranks or more"
        raise InputError(
            f"--transport {transport} needs {needs}, not {num_ranks}. Change --ranks, or use auto."
        )


def check_counts(counts: tuple[int, ...] | None, capacity: int | None) -> None:
    if counts and capacity and max(counts) > capacity:
        raise InputError(f"--tokens {max(counts)} is over --capacity {capacity}. Raise that.")


def check_seconds(option: str, seconds: float, most: int) -> None:
    if not 0.1 <= seconds <= most:
        raise InputError(f"{option} {seconds:g} is out of range. Give 0.1 to {most}.")


def check_timed_counts(counts: tuple[int, ...]) -> None:
    if 0 in counts:
        raise InputError("--tokens 0 has nothing to time. Give counts above zero.")


def one_profile(argument: str | None, option: str | None) -> str:
    given = {argument, option} - {None}
    if len(given) != 1:
        raise InputError("name one profile, by path or as `ep-plugin profiles list` does.")
    return str(given.pop())

"""How a message names the settings that belong to the engine. Each adapter supplies its own."""

from typing import NamedTuple


class Wording(NamedTuple):
    """The defaults suit a program that uses the plugin directly."""

    engine: str = "the engine"
    capacity: str = "the capacity"  # as in "lower ..."
    rank_capacity: str = "the capacity"  # as in "at most 512 tokens a rank (...)"
    raise_capacity: str = "raise it"  # as in "over the capacity; ..."
    install: str = "install"  # as in "... MORI 1.2.4"
    bfloat16: str = "bfloat16"  # as in "use ..."
    linear_placement: str = "the default placement"
    dispatching: str = "several ranks"  # as in "tokens are dispatched only with ..."
    no_graphs: str = "running without graphs"  # as in "try ..."
    turn_off: str = "do not use the plugin"


NEUTRAL = Wording()

"""How long the ranks wait for one that is silent, and for one that is alive and late."""

from typing import Self

import msgspec

from ep_plugin.options import Options

LEAST_STALL_S = 1800.0  # gloo's default, which is the longest of the engines' own waits
LEAST_STARTUP_S = 4 * 3600.0  # a large model can take over an hour to load
COMMAND_STARTUP_S = 600.0


class Timeouts(msgspec.Struct, frozen=True):
    silence_s: float
    stall_s: float
    startup_s: float

    @classmethod
    def for_engine(cls, options: Options, step_limit_s: float = 0, load_limit_s: float = 0) -> Self:
        """Unless the options say otherwise, no shorter than the engine's limits on its own."""
        stall_s = options.stall_timeout_s or max(LEAST_STALL_S, step_limit_s, options.timeout_s)
        startup_s = options.startup_timeout_s or max(LEAST_STARTUP_S, load_limit_s, step_limit_s)
        return cls(options.timeout_s, stall_s, startup_s)

    @classmethod
    def for_command(cls, options: Options) -> Self:
        """A check or a benchmark compiles before its first step, so a late rank is a fault."""
        startup_s = options.startup_timeout_s or COMMAND_STARTUP_S
        return cls(options.timeout_s, options.timeout_s, startup_s)

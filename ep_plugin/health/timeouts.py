"""How long the ranks wait for one that is silent, and for one that is alive and late."""

from math import inf
from typing import Self

import msgspec

from ep_plugin.options import Options

LEAST_STALL_S = 1800.0  # gloo's default, which is the longest of the engines' own waits
LEAST_STARTUP_S = 4 * 3600.0  # a large model can take over an hour to load
COMMAND_STARTUP_S = 600.0
BARRIER_MARGIN_S = 10.0  # lets the heartbeat report first: gloo cannot say which rank is missing
LONGEST_S = 1e8  # three years, which every library's timeout can still hold


class Timeouts(msgspec.Struct, frozen=True):
    silence_s: float
    stall_s: float | None  # None waits for ever
    startup_s: float
    stall_option: str = "stall_timeout_s"

    @classmethod
    def for_engine(cls, options: Options, step_limit_s: float, load_limit_s: float) -> Self:
        """Unless the options say otherwise, no shorter than the engine's own limits, of which the
        first is infinite if nothing would end a step."""
        stall_s = options.stall_timeout_s or max(LEAST_STALL_S, step_limit_s, options.timeout_s)
        limits = (LEAST_STARTUP_S, load_limit_s, stall_s)
        startup_s = options.startup_timeout_s or max(limit for limit in limits if limit < inf)
        return cls(
            options.timeout_s, None if stall_s == inf else stall_s, min(startup_s, LONGEST_S)
        )

    @classmethod
    def for_command(cls, options: Options) -> Self:
        """A check or a benchmark compiles before its first step, so a late rank is a fault."""
        startup_s = options.startup_timeout_s or COMMAND_STARTUP_S
        return cls(options.timeout_s, options.timeout_s, startup_s, "timeout_s")

    @property
    def shortest_s(self) -> float:
        return min(self.silence_s, self.stall_s or inf, self.startup_s)

    @property
    def barrier_s(self) -> float:
        return self.startup_s + BARRIER_MARGIN_S

    def for_stall(self, serving: bool) -> tuple[float, str]:
        """The limit, and how a message names it."""
        seconds = (self.stall_s or inf) if serving else self.startup_s
        return seconds, f"{self.stall_option if serving else 'startup_timeout_s'} = {seconds:g} s"

"""One trial of a candidate against the reference."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack

from ep_plugin.tools.bench.stats import Samples
from ep_plugin.tools.tuner.evidence import RunPair, Side, TrialRuns

PAIRS = 5
STEPS = PAIRS + 2

# Builds one side, checks its results, and gives a function that times a run of it.
Opener = Callable[[Side], AbstractContextManager[Callable[[], Samples]]]


def run_trial(open_side: Opener, number: int, tick: Callable[[], None]) -> TrialRuns:
    """Pairs cancel drift, but have both sides' queues and buffers alive. So each side then runs
    alone, as it would when serving. No side is always the first to be built or to run."""
    pairs = []
    with ExitStack() as stack:
        run = {side: stack.enter_context(open_side(side)) for side in _order(number)}
        for index in range(PAIRS):
            order = _order(number + index)
            pairs.append(RunPair(order[0], **{side: run[side]() for side in order}))
            tick()
        del run

    alone: dict[str, Samples] = {}
    order = _order(number + PAIRS)
    for side in order:
        with open_side(side) as run_alone:
            alone[side] = run_alone()
        tick()
    return TrialRuns(os.getpid(), pairs, RunPair(order[0], **alone))


def _order(number: int) -> tuple[Side, Side]:
    return ("reference", "candidate") if number % 2 else ("candidate", "reference")

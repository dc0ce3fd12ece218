"""The order in which studies are measured, and how far that has come."""

from collections.abc import Callable, Iterator, Sequence
from itertools import count

from ep_plugin.tools.tuner import protocol
from ep_plugin.tools.tuner.evidence import TuningStudy
from ep_plugin.tools.tuner.gates import TRIALS

Show = Callable[[str, int, int], None]  # a text, the work done, and all the work
Tick = Callable[[str], None]  # a step is done, with any detail


def due(
    studies: Sequence[TuningStudy], search_steps: Sequence[int], stage: int, show: Show
) -> Iterator[tuple[TuningStudy, Tick]]:
    """Those at this stage. The slowest are first, so that the time left is not underrated."""
    work = list(zip(studies, search_steps, strict=True))
    total = sum(_weight(study) * (steps + TRIALS * protocol.STEPS) for study, steps in work)
    for study, steps in sorted(work, key=lambda each: -each[0].point.tokens):
        if study.stage == stage:
            done = sum(map(_work_done, studies, search_steps))
            what = f"trial {stage} of {TRIALS}" if stage else "search"
            most, text = protocol.STEPS if stage else steps, f"{what}, {study.point}"
            yield study, _ticker(show, done, total, _weight(study), most, text)


def _weight(study: TuningStudy) -> int:
    """A step's rough cost: building it, and then rounds that grow with the tokens."""
    return 1 + study.point.tokens // 2048


def _work_done(study: TuningStudy, search_steps: int) -> int:
    return _weight(study) * (search_steps * (study.stage > 0) + len(study.trials) * protocol.STEPS)


def _ticker(show: Show, done: int, total: int, weight: int, most: int, text: str) -> Tick:
    ticks = count()

    def tick(detail: str) -> None:
        work = done + weight * min(next(ticks), most - 1)
        show(f"{text}, {detail}" if detail else text, work, total)

    return tick

"""Makes the report, and keeps its file up to date, so that not even SIGKILL loses what was done."""

import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from ep_plugin.tools.doctor.findings import Facts
from ep_plugin.tools.files import write_atomically
from ep_plugin.tools.ranks.supervisor import ShowProgress, StatusUpdate
from ep_plugin.tools.report import steps
from ep_plugin.tools.report.document import Report, as_text, describe, make_report
from ep_plugin.tools.report.pool import Clock, Pool
from ep_plugin.tools.report.work import FAULTS, Step


class ReportRun:
    """With no `path` it writes nothing."""

    def __init__(self, path: Path | None, limit_s: float, only: Sequence[str]) -> None:
        self._path, self._only, self._clock = path, only, Clock(time.monotonic(), limit_s)
        self._facts = Facts()
        # Until the machine is known, the second only says what is left out.
        waiting = [Step(step.part, step.name, step.cases) for step in self._steps()]
        self._pools = [Pool(own, [None], 1, self._clock) for own in ([steps.FIRST], waiting)]

    def run(self, jobs: int | None, show: ShowProgress) -> None:
        self._drain(self._pools[0], show)
        if "torch" in self._facts.versions:
            gpus = [gpu.index for gpu in steps.usable_gpus(self._facts)]
            jobs = jobs or steps.default_jobs(self._facts)
            self._pools[1] = Pool(self._steps(), gpus or [None], jobs, self._clock)
            self._drain(self._pools[1], show)

    def save(self) -> Report:
        results = [result for pool in self._pools for result in pool.results]
        seconds = time.monotonic() - self._clock.start
        report = make_report(self._facts, results, seconds, self._clock.limit_s)
        if self._path:
            write_atomically(self._path, as_text(report).encode())
        return report

    def _steps(self) -> list[Step]:
        every = steps.steps_for(self._facts)
        return steps.chosen(every, self._only) if self._only else every

    def _drain(self, pool: Pool, show: ShowProgress) -> None:
        with closing(pool.run()) as running:
            for result, facts in running:
                if facts:
                    known = facts if result.case == "machine" else self._facts
                    known.versions |= facts.versions
                    self._facts = known
                if result.status in FAULTS:
                    show(StatusUpdate(describe(result)))  # whole: only the file is shared
                results = self.save().results
                done = sum(own.status != "left out" for own in results)
                show(StatusUpdate(f"{result.step}, {result.case}", done - 1, len(results)))

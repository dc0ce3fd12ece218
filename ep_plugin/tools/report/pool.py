"""Runs the cases of steps side by side and in their order, until a deadline."""

import ctypes
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import psutil
from msgspec.structs import replace

from ep_plugin.tools.doctor.findings import Facts
from ep_plugin.tools.report.work import Answer, Context, Result, Step
from ep_plugin.tools.report.worker import GRACE_S, REAP_S, Worker

_ENDING_S = GRACE_S + REAP_S + 1  # of the time limit
_LEAST_PATIENCE_S = 120.0
_PR_SET_CHILD_SUBREAPER = 36


class Clock(NamedTuple):
    """Its times are monotonic ones."""

    start: float
    limit_s: float

    @property
    def deadline(self) -> float:
        return self.start + self.limit_s - _ENDING_S

    @property
    def patience_s(self) -> float:
        """A case that takes longer has hung."""
        return max(_LEAST_PATIENCE_S, self.limit_s / 6)

    def last_moment(self, step: Step) -> float:
        """What compiles for minutes must leave time for the timings, which wait for it."""
        return min(self.deadline, self.start + (0.7 if step.compiles else 1) * self.limit_s)


class Task(NamedTuple):
    step: int
    case: str | None = None  # None lists the step's cases


@dataclass
class _Running:
    task: Task
    started: float
    until: float


class Pool:
    """`gpus` are alike, or just None for the CPU. `results` is complete at every moment: what has
    not ended is left out."""

    def __init__(
        self, steps: Sequence[Step], gpus: Sequence[int | None], jobs: int, clock: Clock
    ) -> None:
        self._steps, self._gpus, self._jobs, self._clock = steps, gpus, jobs, clock
        # Every task in its order, with its answer once it has one.
        self._tasks: dict[Task, Result | None] = {Task(i): None for i in range(len(steps))}
        self._workers: dict[str | int, Worker] = {}  # by lane, or by number
        self._running: dict[str | int, _Running] = {}
        for task in self._tasks:
            if why_not := steps[task.step].why_not:
                self._record(task, Answer(why_not, "skipped"))

    @property
    def results(self) -> list[Result]:
        now = time.monotonic()
        cut = {run.task: now - run.started for run in self._running.values()}
        return [
            result or self._result(task, Answer(status="left out"), seconds=cut.get(task, 0))
            for task, result in self._tasks.items()
        ]

    def run(self) -> Generator[tuple[Result, Facts | None], None, None]:
        """Gives each result as it comes, with any facts. Close it, or it leaves its workers."""
        scratch = TemporaryDirectory(prefix="ep-plugin-", ignore_cleanup_errors=True)
        with scratch as folder, _ending_orphans():
            try:
                while time.monotonic() < self._clock.deadline:
                    while len(self._running) < self._jobs and (task := self._next()):
                        self._start(task, Path(folder))
                    if not self._running:
                        break
                    yield from self._collect()
            finally:
                Worker.end(self._workers.values())

    def _next(self) -> Task | None:
        running = {run.task for run in self._running.values()}
        if any(self._steps[task.step].alone for task in running):
            return None
        is_first = True
        for task, result in self._tasks.items():
            step = self._steps[task.step]
            if result or (task not in running and time.monotonic() > self._clock.last_moment(step)):
                continue
            if step.alone and is_first:
                return None if running else task
            if not (step.alone or task in running or step.lane in self._running):
                return task
            is_first = False
        return None

    def _start(self, task: Task, folder: Path) -> None:
        step, now = self._steps[task.step], time.monotonic()
        key = step.lane or min(set(range(self._jobs)) - self._running.keys())
        if key not in self._workers:
            used = [worker.gpu for worker in self._workers.values()]
            self._workers[key] = Worker(self._steps, min(self._gpus, key=used.count), folder)
        until = self._clock.last_moment(step)
        if not step.compiles:
            until = min(until, now + self._clock.patience_s)
        self._running[key] = _Running(task, now, until)
        passed = frozenset((r.step, r.case) for r in self.results if r.status == "passed")
        with suppress(OSError):  # it has died, which its pipe will show
            self._workers[key].send(*task, Context(self._workers[key].gpu, passed))

    def _collect(self) -> Iterator[tuple[Result, Facts | None]]:
        """Waits for one case to end, or for its time to run out."""
        pipes = {key: self._workers[key].child.pipe for key in self._running}
        soonest = min(self._running, key=lambda key: self._running[key].until)
        ready = wait(pipes.values(), max(0, self._running[soonest].until - time.monotonic()))
        key = next((key for key, pipe in pipes.items() if pipe in ready), soonest)
        worker, run = self._workers[key], self._running[key]
        step, seconds = self._steps[run.task.step], time.monotonic() - run.started

        reply: Answer | list[str]
        if ready:
            try:
                reply = pipes[key].recv()
            except (EOFError, OSError):
                reply = Answer(status="crashed")
        elif run.until < self._clock.last_moment(step):
            reply = Answer(f"it did not end in {seconds:.0f} s", "hung")
        elif run.until < self._clock.deadline:
            reply = Answer("it had used its share of the time, perhaps to compile", "left out")
        else:
            return
        del self._running[key]
        if isinstance(reply, list):
            self._list(run.task, reply)
            return
        if reply.status not in ("passed", "skipped"):
            reply = replace(reply, output=worker.output())
            # After a fault, the driver would fail every later call of that process.
            if not (step.forks and reply.status == "failed"):
                Worker.end([self._workers.pop(key)])
            if reply.status == "crashed":
                reply = replace(reply, text=f"its process {worker.child.ending}")
        yield (
            self._record(run.task, reply, None if step.forks else worker.gpu, seconds),
            reply.facts,
        )

    def _list(self, listing: Task, cases: list[str]) -> None:
        tasks = list(self._tasks.items())
        at = list(self._tasks).index(listing)
        tasks[at : at + 1] = [(Task(listing.step, case), None) for case in cases]
        self._tasks = dict(tasks)

    def _record(
        self, task: Task, answer: Answer, gpu: int | None = None, seconds: float = 0
    ) -> Result:
        result = self._tasks[task] = self._result(task, answer, gpu, seconds)
        return result

    def _result(
        self, task: Task, answer: Answer, gpu: int | None = None, seconds: float = 0
    ) -> Result:
        step = self._steps[task.step]
        said = (answer.status, answer.text, answer.output, answer.timings)
        return Result(step.part, step.name, task.case or "", *said, gpu, round(seconds, 1))


@contextmanager
def _ending_orphans() -> Iterator[None]:
    """Compilers leave their worker's process group. When it dies, they become this one's."""
    earlier = set(psutil.Process().children(recursive=True))
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    try:
        yield
    finally:
        for process in set(psutil.Process().children(recursive=True)) - earlier:
            with suppress(psutil.Error):
                process.kill()

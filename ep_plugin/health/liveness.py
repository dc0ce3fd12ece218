"""What one rank's monitor knows of all ranks: which are late, and which are lost. It does no I/O.

A rank is lost if its process has died, or has been stopped or unreachable for the silence timeout.
It is late if it is alive and the group makes no progress because of it.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from ep_plugin.health.faults import Fault, FaultKind
from ep_plugin.health.messages import Beat, LateRank, Report
from ep_plugin.health.timeouts import Timeouts

LATE_S = 10.0
LATE_AT_START_S = 25.0  # when every rank compiles for a while
ANSWER_S = 2.0  # a worker reports several times as often
DEATH_S = 0.7  # an engine that shuts down may kill its ranks, one after the other
LEAVE_S = 3.0


@dataclass
class _OtherRank:
    beat: Beat = field(default_factory=Beat)
    heard_at: float | None = None  # its monitor may take any time to start
    died: bool = False
    death_logged: bool = False


class Liveness:
    """Times are seconds for which this monitor has run, so a pause of all ranks costs nothing."""

    def __init__(
        self, rank: int, others: Iterable[int], timeouts: Timeouts, ends_with_group: bool = False
    ) -> None:
        self._rank, self._timeouts, self._ends_with_group = rank, timeouts, ends_with_group
        self._others = {other: _OtherRank() for other in others}
        self._left_at: dict[int, float] = {}
        self._report = Report()
        self._stopped: str | None = None
        self._serving = False
        self._now = self._reported_at = self._moved_at = self._ran_at = self._deadline_set_at = 0.0
        self._leaving_at: float | None = None
        self._orphaned: tuple[float, str] | None = None
        self._next_warning_s = 0.0
        self._has_warned = False

    def advance(self, seconds: float, stopped: str | None) -> None:
        """`stopped` describes a process of this rank that a signal has stopped, if there is one."""
        self._now += seconds
        self._stopped = stopped
        if stopped is None:
            self._ran_at = self._now
        serving = all(beat.report.serving for beat in self._beats().values())
        if serving != self._serving:
            self._serving, self._deadline_set_at = serving, self._now

    def note_report(self, report: Report) -> None:
        if not report.busy or _progress(report) != _progress(self._report):
            self._moved_at = self._now
        if report.goodbye and self._leaving_at is None:
            self._leaving_at = self._now
        self._report, self._reported_at = report, self._now

    def note_orphaned(self, parent: str) -> None:
        """The process that feeds the worker has died. The worker would shut down as if asked to."""
        self._orphaned = self._orphaned or (self._now, parent)

    def note_beat(self, rank: int, beat: Beat) -> None:
        self._others[rank] = _OtherRank(beat, self._now)
        if beat.report.goodbye:
            self._left_at.setdefault(rank, self._now)

    def note_end(self, rank: int) -> None:
        """Its connection has closed. To leave without a word is to die."""
        other = self._others[rank]
        other.died = not other.beat.report.goodbye and other.beat.fault is None
        other.heard_at = self._now

    def beat(self) -> Beat:
        stopped = self._stopped is not None
        answers = self._now - self._reported_at <= ANSWER_S
        return Beat(self._report, self._now - min(self._moved_at, self._ran_at), answers, stopped)

    def may_leave(self) -> bool:
        """Once each rank has shown that it lives, or has had time to. This rank may be leaving
        because one is dying, whose sockets do not all close at once."""
        if self._leaving_at is None or self._orphaned or self._another_died():
            return False
        return self._now - self._leaving_at > LEAVE_S or all(
            other.beat.report.goodbye or (other.heard_at or 0) > self._leaving_at
            for other in self._others.values()
        )

    def fault(self) -> Fault | None:
        me, others, limit_s = f"rank {self._rank}", self._others, self._timeouts.silence_s
        for rank, other in others.items():
            if other.beat.fault is not None:
                return other.beat.fault
            if other.died and self._silent_s(rank) > DEATH_S:
                where = self._where() if self._has_reported_since(other) else ""
                return Fault("died", (rank,), f"{me} lost rank {rank}{where}: its process died.")

        # The engine also ends its cores after another rank's death, which is then the cause.
        if self._orphaned and self._now - self._orphaned[0] > DEATH_S and not self._another_died():
            return Fault("died", (self._rank,), f"{me} is lost: {self._orphaned[1]} died.")

        limit = f"timeout_s = {limit_s:g} s"
        if self._now - self._ran_at > limit_s:
            cause = f"{me} is lost: {self._stopped} has been stopped for {limit}."
            return Fault("stopped", (self._rank,), cause)
        if silent := [rank for rank in others if self._silent_s(rank) > limit_s]:
            return self._give_up("silent", silent, limit, "no heartbeat")
        # One that has only just left may have done its part of the step that this rank waits in.
        left = [rank for rank, at in sorted(self._left_at.items()) if self._now - at > limit_s]
        waited_s = self.beat().stalled_s * self._report.waits
        if left and (self._ends_with_group or waited_s > limit_s):
            return self._give_up("left", left, limit, "it has shut down")

        stalled_s = max(beat.stalled_s * beat.report.busy for beat in self._beats().values())
        limit_s, limit = self._timeouts.for_stall(self._serving)
        if min(stalled_s, self._now - self._deadline_set_at) > limit_s:
            late = self._suspects()
            cause = f"the group gave up waiting ({limit}): {self._describe(late)}"
            return Fault("stalled", tuple(late), cause)
        return None

    def late(self) -> tuple[LateRank, ...]:
        stalled_s = [beat.stalled_s for beat in self._beats().values()]
        seconds = max([*stalled_s, *map(self._silent_s, self._others)])
        if seconds < self._late_s():
            return ()
        return tuple(LateRank(rank, seconds, self._place(rank)) for rank in self._suspects())

    def new_deaths(self, at_once: bool = False) -> list[str]:
        """A line for each, before the fault is due: the engine may end this rank first."""
        lines = []
        for rank, other in self._others.items():
            placed = self._has_reported_since(other)
            due = at_once or placed or self._silent_s(rank) > DEATH_S
            if other.died and not other.death_logged and due:
                other.death_logged = True
                where = self._where() if placed else ""
                lines.append(f"rank {self._rank} saw rank {rank} disappear{where}.")
        return lines

    def news(self) -> list[tuple[int, str]]:
        """Lines on late ranks for the log, each once and with its level."""
        lines = []
        late = self.late()
        if not late:
            lines += [(logging.INFO, "no rank is late any more.")] * self._has_warned
            self._next_warning_s, self._has_warned = 0.0, False
        elif (seconds := late[0].seconds) >= self._next_warning_s:
            self._next_warning_s = 2 * seconds
            ranks = [one.rank for one in late]
            others = [rank for rank in self._beats() if rank not in ranks]
            if self._rank in (ranks[0], *others[:1]):  # the other ranks would say the same
                self._has_warned = True
                lines.append((logging.WARNING, self._warning(ranks, seconds)))
        return lines

    def _beats(self) -> dict[int, Beat]:
        """Of the ranks that have not left, this one included, in rank order."""
        beats = {
            i: other.beat for i, other in self._others.items() if not other.beat.report.goodbye
        }
        return dict(sorted((beats | {self._rank: self.beat()}).items()))

    def _silent_s(self, rank: int) -> float:
        other = self._others.get(rank)
        if other is None or other.heard_at is None or other.beat.report.goodbye:
            return 0.0
        return self._now - other.heard_at

    def _another_died(self) -> bool:
        return any(other.died for other in self._others.values())

    def _has_reported_since(self, other: _OtherRank) -> bool:
        """Whether this rank's place is the one that the rank's death has left it in."""
        return self._reported_at > (other.heard_at or 0)

    def _late_s(self) -> float:
        limit_s, _ = self._timeouts.for_stall(self._serving)
        return min(LATE_S if self._serving else LATE_AT_START_S, limit_s / 2)

    def _is_absent(self, rank: int) -> bool:
        return self._beats()[rank].stopped or self._silent_s(rank) > self._late_s() / 2

    def _suspects(self) -> list[int]:
        """Each sign that some of the ranks show leaves only those, as the others wait for them."""
        beats = self._beats()
        if absent := list(filter(self._is_absent, beats)):
            return absent
        fresh = [beat.report for beat in beats.values() if beat.answers]

        def is_last(report: Report) -> bool:
            return all(
                report.count <= other.count for other in fresh if other.stage == report.stage
            )

        signs: tuple[Callable[[Report], bool], ...] = (
            lambda report: is_last(report) and report.phase is None,
            is_last,
            lambda report: not report.waits,
            lambda report: report.call is not None,
        )
        ranks = list(beats)
        for sign in signs:  # the report of a rank that does not answer is too old to clear it
            ranks = [i for i in ranks if not beats[i].answers or sign(beats[i].report)] or ranks
        return ranks

    def _place(self, rank: int) -> str:
        """Short, and from a small set, since it is also a label."""
        beat = self._beats()[rank]
        if self._is_absent(rank):
            return "a stopped process" if beat.stopped else "a silent host"
        if not beat.answers:
            return "code that holds Python's GIL"
        return "no step" if beat.report.call is None else beat.report.call.place

    def _describe(self, late: list[int]) -> str:
        by_place: dict[tuple[bool, str], list[int]] = defaultdict(list)
        for rank, beat in self._beats().items():
            place, call = self._place(rank), beat.report.call
            if call is not None and (rank in late or beat.report.phase is None):
                seen = call.place + (call.line and f" at {call.line}")
                place = seen if place == call.place else f"{place}, last seen in {seen}"
            elif beat.report.phase is not None:
                place = beat.report.phase
            by_place[rank not in late, place].append(rank)
        parts = []
        for (on_time, place), ranks in sorted(by_place.items(), key=lambda item: item[0][0]):
            verb = "is" if len(ranks) == 1 else "are"
            parts.append(f"{_listed(ranks)} {verb}{'' if on_time else ' late'} in {place}")
        return "; ".join(parts) + "."

    def _warning(self, late: list[int], seconds: float) -> str:
        limit_s, limit = self._timeouts.for_stall(self._serving)
        if self._is_absent(late[0]):
            then = f"The group ends after timeout_s = {self._timeouts.silence_s:g} s."
        elif limit_s == float("inf"):
            then = "It is alive, so the wait goes on."
        else:
            then = f"All ranks are alive, so the wait goes on for up to {limit}."
        return f"no progress for {seconds:.0f} s: {self._describe(late)} {then}"

    def _where(self) -> str:
        report = self._report
        place = report.phase or (report.call.place if report.call else None)
        return "" if place is None else f" in {place}"

    def _give_up(self, kind: FaultKind, ranks: list[int], limit: str, sign: str) -> Fault:
        waited = f"rank {self._rank} gave up waiting for {_listed(ranks)}{self._where()}"
        return Fault(kind, tuple(ranks), f"{waited} ({limit}): {sign}.")


def _progress(report: Report) -> object:
    call = report.call
    return report.count, report.phase, call and (call.place, call.progress)


def _listed(ranks: list[int]) -> str:
    return ", ".join(f"rank {rank}" for rank in ranks)

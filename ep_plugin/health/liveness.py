"""What one rank's monitor knows of all ranks: which are late, and which are lost. It does no I/O.

A rank is lost if its process has died, or has been stopped or unreachable for the silence timeout.
It is late if it is alive and the group makes no progress because of it.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from ep_plugin.health.messages import Beat, LateRank, Report, Verdict
from ep_plugin.health.timeouts import Timeouts

LATE_S = 10.0
LATE_AT_START_S = 25.0  # when every rank compiles for a while
ANSWER_S = 2.0  # a worker reports several times as often
DEATH_S = 0.7  # an engine that shuts down may kill its ranks, one after the other
LEAVE_S = 3.0


@dataclass
class _Peer:
    beat: Beat = field(default_factory=Beat)
    heard_at: float | None = None  # its monitor may take any time to start
    died: bool = False
    death_logged: bool = False


class Liveness:
    """Times are seconds for which this monitor has run, so a pause of all ranks costs nothing."""

    def __init__(
        self, rank: int, peers: Iterable[int], timeouts: Timeouts, ends_with_peers: bool = False
    ) -> None:
        self._rank, self._timeouts, self._ends_with_peers = rank, timeouts, ends_with_peers
        self._peers = {peer: _Peer() for peer in peers}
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
        self._peers[rank] = _Peer(beat, self._now)
        if beat.report.goodbye:
            self._left_at.setdefault(rank, self._now)

    def note_end(self, rank: int) -> None:
        """Its connection has closed. To leave without a word is to die."""
        peer = self._peers[rank]
        peer.died = not peer.beat.report.goodbye and peer.beat.verdict is None
        peer.heard_at = self._now

    def beat(self) -> Beat:
        stopped = self._stopped is not None
        answers = self._now - self._reported_at <= ANSWER_S
        return Beat(self._report, self._now - min(self._moved_at, self._ran_at), answers, stopped)

    def may_leave(self) -> bool:
        """Once each peer has shown that it lives, or has had time to. This rank may be leaving
        because one is dying, whose sockets do not all close at once."""
        if self._leaving_at is None or self._orphaned or self._a_peer_died():
            return False
        return self._now - self._leaving_at > LEAVE_S or all(
            peer.beat.report.goodbye or (peer.heard_at or 0) > self._leaving_at
            for peer in self._peers.values()
        )

    def verdict(self) -> Verdict | None:
        me, peers, limit_s = f"rank {self._rank}", self._peers, self._timeouts.silence_s
        for rank, peer in peers.items():
            if peer.beat.verdict is not None:
                return peer.beat.verdict
            if peer.died and self._silent_s(rank) > DEATH_S:
                where = self._where() if self._has_reported_since(peer) else ""
                return Verdict(f"{me} lost rank {rank}{where}: its process died.", False)

        # The engine also ends its cores after a peer's death, which is then the cause.
        if self._orphaned and self._now - self._orphaned[0] > DEATH_S and not self._a_peer_died():
            return Verdict(f"{me} is lost: {self._orphaned[1]} died.", False)

        limit = f"timeout_s = {limit_s:g} s"
        if self._now - self._ran_at > limit_s:
            return Verdict(f"{me} is lost: {self._stopped} has been stopped for {limit}.")
        if silent := [rank for rank in peers if self._silent_s(rank) > limit_s]:
            return self._give_up(silent, limit, "no heartbeat")
        # One that has only just left may have done its part of the step that this rank waits in.
        left = [rank for rank, at in sorted(self._left_at.items()) if self._now - at > limit_s]
        waited_s = self.beat().stalled_s * self._report.waits
        if left and (self._ends_with_peers or waited_s > limit_s):
            return self._give_up(left, limit, "it has shut down")

        stalled_s = max(beat.stalled_s * beat.report.busy for beat in self._beats().values())
        limit_s, limit = self._timeouts.for_stall(self._serving)
        if min(stalled_s, self._now - self._deadline_set_at) > limit_s:
            late = self._suspects()
            return Verdict(f"the group gave up waiting ({limit}): {self._describe(late)}")
        return None

    def late(self) -> tuple[LateRank, ...]:
        stalled_s = [beat.stalled_s for beat in self._beats().values()]
        seconds = max([*stalled_s, *map(self._silent_s, self._peers)])
        if seconds < self._late_s():
            return ()
        return tuple(LateRank(rank, seconds, self._place(rank)) for rank in self._suspects())

    def new_deaths(self, at_once: bool = False) -> list[str]:
        """A line for each, before the verdict is due: the engine may end this rank first."""
        lines = []
        for rank, peer in self._peers.items():
            placed = self._has_reported_since(peer)
            due = at_once or placed or self._silent_s(rank) > DEATH_S
            if peer.died and not peer.death_logged and due:
                peer.death_logged = True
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
        beats = {i: peer.beat for i, peer in self._peers.items() if not peer.beat.report.goodbye}
        return dict(sorted((beats | {self._rank: self.beat()}).items()))

    def _silent_s(self, rank: int) -> float:
        peer = self._peers.get(rank)
        if peer is None or peer.heard_at is None or peer.beat.report.goodbye:
            return 0.0
        return self._now - peer.heard_at

    def _a_peer_died(self) -> bool:
        return any(peer.died for peer in self._peers.values())

    def _has_reported_since(self, peer: _Peer) -> bool:
        """Whether this rank's place is the one that the peer's death has left it in."""
        return self._reported_at > (peer.heard_at or 0)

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
        least = min((beat.report.count for beat in beats.values() if beat.answers), default=0)
        signs: tuple[Callable[[Report], bool], ...] = (
            lambda report: report.count <= least and report.phase is None,
            lambda report: report.count <= least,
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

    def _give_up(self, ranks: list[int], limit: str, sign: str) -> Verdict:
        return Verdict(
            f"rank {self._rank} gave up waiting for {_listed(ranks)}{self._where()} ({limit}): "
            f"{sign}."
        )


def _progress(report: Report) -> object:
    call = report.call
    return report.count, report.phase, call and (call.place, call.progress)


def _listed(ranks: list[int]) -> str:
    return ", ".join(f"rank {rank}" for rank in ranks)

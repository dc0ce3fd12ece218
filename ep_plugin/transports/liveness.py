"""What one rank knows of all ranks, and whether that means that one is lost. It does no I/O."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import msgspec

from ep_plugin.transports.base import Deadline
from ep_plugin.transports.progress import Position

MARGIN_S = 3.0  # lets a wait with a deadline of its own report first: it knows phase and layer
DEATH_S = 2.0  # an engine that shuts down may kill its ranks, one after the other


class Beat(msgspec.Struct, omit_defaults=True):
    serving: bool
    count: int = 0  # phases entered and left
    call: str | None = None
    goodbye: bool = False
    verdict: str | None = None  # why the sender is about to exit


@dataclass
class _Peer:
    beat: Beat
    heard_at: float = 0.0
    died: bool = False


class Liveness:
    """Times are seconds for which this rank has run."""

    def __init__(
        self,
        rank: int,
        serving: Sequence[bool],
        deadline: Deadline,
        long_wait: Callable[[], str | None] = lambda: None,
    ) -> None:
        self._rank = rank
        self._long_wait = long_wait
        self._own = Beat(serving[rank])
        self._peers = {i: _Peer(Beat(flag)) for i, flag in enumerate(serving) if i != rank}
        self._all_serving = all(serving)
        self._deadline = Deadline(
            deadline.timeout_s, deadline.startup_timeout_s, lambda: self._all_serving
        )
        self._positions: Sequence[Position] = ()
        self._call: Hashable | None = None
        self._now = self._deadline_set_at = self._moved_at = self._called_at = 0.0
        self._leaving_at: float | None = None
        self.timed_out = False  # whether the verdict is this rank's own, and for a deadline

    def advance(self, seconds: float) -> None:
        self._now += seconds

    def note_self(
        self, serving: bool, positions: Sequence[Position], call: Hashable | None
    ) -> Beat:
        count = sum(position.count for position in positions)
        if count != self._own.count:
            self._moved_at = self._now
        if call != self._call:
            self._called_at = self._now
        self._positions, self._call = positions, call
        self._own = Beat(serving, count, None if call is None else str(call))
        return self._own

    def note_beat(self, rank: int, beat: Beat) -> None:
        self._peers[rank] = _Peer(beat, self._now)

    def note_end(self, rank: int) -> bool:
        """Its connection has closed. Returns whether it died, which is to leave without a word."""
        peer = self._peers[rank]
        peer.died = not peer.beat.goodbye and peer.beat.verdict is None
        peer.heard_at = self._now
        return peer.died

    def may_leave(self) -> bool:
        """Once each peer has shown that it lives, or has had time to. This rank may be leaving
        because one is dying, whose sockets do not all close at once."""
        if self._leaving_at is None:
            self._leaving_at = self._now
        peers = self._peers.values()
        return not any(peer.died for peer in peers) and (
            all(peer.beat.goodbye or peer.heard_at > self._leaving_at for peer in peers)
            or self._now - self._leaving_at > MARGIN_S
        )

    def verdict(self) -> str | None:
        """Why this rank must exit, if it must."""
        present = {i: peer for i, peer in self._peers.items() if not peer.beat.goodbye}
        for rank, peer in present.items():
            if peer.beat.verdict is not None:
                return peer.beat.verdict
            if peer.died and self._now - peer.heard_at > DEATH_S:
                return f"rank {self._rank} lost rank {rank}{self.where()}: its process died."

        all_serving = self._own.serving and all(peer.beat.serving for peer in present.values())
        if all_serving != self._all_serving:
            self._all_serving, self._deadline_set_at = all_serving, self._now

        def overdue(since: float, margin: float = MARGIN_S) -> bool:
            return self._now - max(since, self._deadline_set_at) > self._deadline.seconds + margin

        if (
            any(overdue(peer.heard_at) for peer in present.values())
            or (any(at.waiting for at in self._positions) and overdue(self._moved_at, margin=0))
            or (self._call is not None and overdue(max(self._moved_at, self._called_at)))
        ):
            self.timed_out = True
            return self._describe_stall()
        return None

    def where(self) -> str:
        for position in self._positions:
            if position.waiting:
                return f" in {position.phase} of layer {position.layer}"
        place = self._long_wait() or self._own.call
        return "" if place is None else f" in {place}"

    def _describe_stall(self) -> str:
        """Names the ranks with the strongest sign against them, as others only wait for those."""
        peers = self._peers
        quiet_since = self._now - self._deadline.seconds / 2
        least = min([self._own.count, *(peer.beat.count for peer in peers.values())])
        signs = {
            "its process died": [i for i, p in peers.items() if p.died],
            "no heartbeat": [
                i for i, p in peers.items() if p.heard_at < quiet_since and not p.beat.goodbye
            ],
            "it has shut down": [i for i, p in peers.items() if p.beat.goodbye],
            "alive, but behind": [
                i for i, p in peers.items() if p.beat.count == least < self._own.count
            ],
        }
        context = f"{self.where()} ({self._deadline})"
        for sign, ranks in signs.items():
            if ranks:
                return f"rank {self._rank} gave up waiting for {_listed(ranks)}{context}: {sign}."
        by_call = defaultdict(list)
        for rank, peer in peers.items():
            by_call[peer.beat.call or "no step"].append(rank)
        places = "; ".join(f"{_listed(ranks)} in {call}" for call, ranks in by_call.items())
        return f"rank {self._rank} is stuck{context}. Its peers are alive: {places}."


def _listed(ranks: list[int]) -> str:
    return ", ".join(f"rank {rank}" for rank in ranks)

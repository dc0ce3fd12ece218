"""Ends this process when a peer is lost or a step stalls, wherever its main thread is."""

import logging
import threading
import time
from collections.abc import Callable, Hashable
from typing import NoReturn

import msgspec

from ep_plugin.last_words import exit_with, log_aside
from ep_plugin.metrics.exporter import count_timeout
from ep_plugin.transports.base import Deadline
from ep_plugin.transports.liveness import Beat, Liveness
from ep_plugin.transports.mesh import Mesh
from ep_plugin.transports.progress import Progress
from ep_plugin.transports.ranks import Ranks

LONGEST_INTERVAL_S = 0.5
SETTLE_S = 0.2  # for this rank to reach the wait that a dead peer leaves it in


class Heartbeat:
    """All ranks construct it together. Its thread touches only host memory and its own sockets.

    `current_call` is what the engine is doing that must end, or None while it may rest for ever.
    The same value past the deadline, with no progress, is a stall, and its str() is logged. It and
    `deadline.is_serving` are called from the heartbeat's thread, and must not block.
    """

    def __init__(
        self,
        ranks: Ranks,
        deadline: Deadline,
        current_call: Callable[[], Hashable | None] = lambda: None,
    ) -> None:
        self._rank = ranks.rank
        self._deadline = deadline
        self._current_call = current_call
        self._interval_s = min(deadline.timeout_s / 10, LONGEST_INTERVAL_S)
        self._watched: tuple[Progress, ...] = ()
        self._long_waits: tuple[Callable[[], str | None], ...] = ()
        self._closing = False
        self._mesh = Mesh(ranks)
        self._liveness = Liveness(
            ranks.rank, ranks.share(deadline.is_serving()), deadline, self._long_wait
        )
        # No daemon: it outlives the main thread to say goodbye, as workers run no exit handlers.
        self._thread = threading.Thread(target=self._run, name="ep-plugin-heartbeat", daemon=False)
        self._thread.start()

    def watch(
        self, progress: Progress | None, long_wait: Callable[[], str | None] = lambda: None
    ) -> None:
        """Takes those two of a transport, and puts its phases under the deadline. All ranks watch
        the same transports."""
        self._long_waits += (long_wait,)
        if progress is not None:
            self._watched += (progress,)

    def close(self) -> None:
        """Tells the peers not to miss this rank, as the end of the main thread also does. If a peer
        has just died, the process still exits with an error."""
        self._closing = True
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _long_wait(self) -> str | None:
        return next(filter(None, (long_wait() for long_wait in self._long_waits)), None)

    def _run(self) -> None:
        try:
            verdict = self._beat_until_closed()
        except Exception as error:  # without this thread, nothing would end a hang
            verdict = f"the heartbeat of rank {self._rank} failed: {error!r}."
        if verdict is not None:
            self._exit(verdict)
        self._mesh.close()

    def _beat_until_closed(self) -> str | None:
        liveness = self._liveness
        while True:
            beat = self._sample()
            beat.goodbye = self._closing or not threading.main_thread().is_alive()
            while self._listen(0):
                pass
            if verdict := liveness.verdict():
                return verdict
            self._mesh.send(msgspec.json.encode(beat))
            if beat.goodbye and liveness.may_leave():
                return None
            start = time.monotonic()
            while (left_s := start + self._interval_s - time.monotonic()) > 0:
                self._listen(left_s)
            # The time for which this process was paused is not held against anyone.
            liveness.advance(min(time.monotonic() - start, 2 * self._interval_s))

    def _sample(self) -> Beat:
        call = self._current_call()
        positions = [progress.read() for progress in self._watched]
        return self._liveness.note_self(self._deadline.is_serving(), positions, call)

    def _listen(self, timeout_s: float) -> bool:
        arrived = self._mesh.receive(timeout_s)
        for peer, line in arrived:
            if line is not None:
                self._liveness.note_beat(peer, msgspec.json.decode(line, type=Beat))
            elif self._liveness.note_end(peer):
                # Now, since the engine may end this process before the verdict is due.
                time.sleep(SETTLE_S)
                self._sample()
                where = self._liveness.where()
                log_aside(logging.WARNING, f"rank {self._rank} saw rank {peer} disappear{where}.")
        return bool(arrived)

    def _exit(self, verdict: str) -> NoReturn:
        # The peers then give the same cause, and do not blame this rank.
        last_beat = msgspec.json.encode(Beat(serving=True, verdict=verdict))

        def tell_others() -> None:
            if self._liveness.timed_out:
                count_timeout()
            self._mesh.send(last_beat)

        exit_with(f"{verdict} Rank {self._rank} exits.", tell_others)

"""A worker's side of the watch: it starts the monitor, reports to it, and acts on its notices."""

import logging
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import msgspec

from ep_plugin.errors import LoadError
from ep_plugin.health.exits import log_aside
from ep_plugin.health.messages import Call, LateRank, Notice, Report, Role, Setup
from ep_plugin.health.policy import ExitPolicy, Policy
from ep_plugin.health.sockets import connect_ranks
from ep_plugin.health.timeouts import Timeouts
from ep_plugin.ranks import Ranks

LONGEST_INTERVAL_S = 0.25

Position = Callable[[], tuple[int, str | None]]  # as Transport.position()


class Heartbeat:
    """All ranks construct it together. Its thread touches only host memory and sockets.

    That thread calls `sample` for whether the engine serves, and what it is doing. It gives the
    first fault to `policy`, and then ends.
    """

    def __init__(
        self,
        ranks: Ranks,
        timeouts: Timeouts,
        sample: Callable[[], tuple[bool, Call | None]],
        role: Role,
        policy: Policy | None = None,
        stage: int = 0,
    ) -> None:
        self.late: tuple[LateRank, ...] = ()  # for any thread
        self._rank, self._timeouts, self._role = ranks.rank, timeouts, role
        self._sample, self._policy = sample, policy or ExitPolicy()
        self._interval_s = min(timeouts.shortest_s / 10, LONGEST_INTERVAL_S)
        self._stage = stage
        self._positions: tuple[Position, ...] = ()
        self._closing = self._sampling_failed = False
        # They stay open here too, so that no rank takes a monitor's death for this rank's.
        self._incoming, self._outgoing = connect_ranks(ranks)
        # No daemon: it outlives the main thread to say goodbye, as workers run no exit handlers.
        self._thread = threading.Thread(target=self._run, name="ep-plugin-heartbeat", daemon=False)
        ranks.together(self._start, "See the lines above in that rank's log.")

    def watch(self, position: Position) -> None:
        """Reports a transport's phases too. All ranks watch the same transports."""
        self._positions += (position,)

    def close(self, wait: bool = True) -> None:
        """Tells the other ranks not to miss this one, as the end of the main thread also does. If
        one of them has just died, that is still a fault."""
        self._closing = True
        if wait:
            self._thread.join()

    def _start(self) -> None:
        try:
            self._start_monitor()
            if not self._channel.recv(2**16):  # its first notice
                raise OSError(f"it exited with status {self._monitor.wait()}")
        except OSError as error:
            raise LoadError(
                f"the heartbeat's monitor did not start ({error}). See that `{sys.executable} -c "
                "'import ep_plugin.health.monitor'` works there."
            ) from None
        self._thread.start()

    def _start_monitor(self) -> None:
        self._channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._channel.settimeout(self._timeouts.startup_s)
        incoming, outgoing = (
            {other: connection.fileno() for other, connection in connections.items()}
            for connections in (self._incoming, self._outgoing)
        )
        kills = self._role.may_be_killed and self._policy.ends_process
        worker = (self._rank, self._timeouts, os.getpid(), self._role, kills)
        with theirs:
            setup = Setup(*worker, theirs.fileno(), incoming, outgoing)
            self._monitor = subprocess.Popen(
                [sys.executable, "-Pm", "ep_plugin.health.monitor", msgspec.json.encode(setup)],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[setup.channel, *incoming.values(), *outgoing.values()],
            )

    def _run(self) -> None:
        while True:
            report = self._report()
            try:
                if self._exchange(report):
                    break
            except OSError as error:
                self._monitor.kill()
                if report.goodbye:
                    break
                self._replace_monitor(error)
        self._monitor.wait()
        for connection in (self._channel, *self._incoming.values(), *self._outgoing.values()):
            connection.close()

    def _report(self) -> Report:
        try:
            serving, call = self._sample()
        except Exception as error:  # the monitor still finds lost ranks, and late phases
            if not self._sampling_failed:
                log_aside(logging.ERROR, f"rank {self._rank} cannot tell where it is: {error!r}.")
            self._sampling_failed, serving, call = True, False, None
        positions = [position() for position in self._positions]
        count = sum(count for count, _ in positions)
        phase = next((phase for _, phase in positions if phase), None)
        goodbye = self._closing or not threading.main_thread().is_alive()
        return Report(serving, call, count, phase, goodbye, self._stage)

    def _exchange(self, report: Report) -> bool:
        """Sends it, and takes notices until the next is due. Returns whether the watch is over."""
        self._channel.settimeout(self._interval_s)
        with suppress(TimeoutError, ConnectionError):  # the monitor's last notice may be unread
            self._channel.send(msgspec.json.encode(report), socket.MSG_NOSIGNAL)
        due = time.monotonic() + self._interval_s
        with suppress(TimeoutError):
            while (left_s := due - time.monotonic()) > 0:
                self._channel.settimeout(left_s)
                with suppress(ConnectionResetError):  # said once, before what is left to read
                    if self._act(self._channel.recv(2**20)):
                        return True
        return False

    def _act(self, message: bytes) -> bool:
        if not message:
            raise OSError(f"status {self._monitor.wait()}")
        notice = msgspec.json.decode(message, type=Notice)
        self.late = notice.late
        for level, line in notice.lines:
            log_aside(level, line).join(self._interval_s / 10)  # which keeps them in order
        if notice.fault is not None:
            self._policy.handle(self._rank, notice.fault)
        return notice.may_leave or notice.fault is not None

    def _replace_monitor(self, error: OSError) -> None:
        log_aside(logging.WARNING, f"rank {self._rank} starts its monitor again ({error}).")
        self._channel.close()
        time.sleep(self._interval_s)
        with suppress(OSError):  # the next exchange fails too, and comes back here
            self._start_monitor()

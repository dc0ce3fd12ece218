"""The small process beside each worker that beats for it, and ends it when a rank is lost.

A thread could not do this: a compiler that holds the worker's GIL would silence it, and the other
ranks would take a slow rank for a lost one. It runs as `python -m ep_plugin.health.monitor SETUP`.
"""

import logging
import os
import signal
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from ep_plugin.health.exits import LOGGING_S, log_aside
from ep_plugin.health.faults import Fault
from ep_plugin.health.liveness import Liveness
from ep_plugin.health.mesh import Mesh
from ep_plugin.health.messages import Beat, Notice, Report, Setup

LONGEST_TICK_S = 0.25
DEATH_POLL_S = 0.02  # so that the monitors see deaths in the order in which they happen
EXIT_S = LOGGING_S + 1  # for a worker that answers to exit by itself


class Monitor:
    def __init__(self, setup: Setup) -> None:
        self._setup, role = setup, setup.role
        self._tick_s = min(setup.timeouts.shortest_s / 10, LONGEST_TICK_S)
        self._channel = socket.socket(fileno=setup.channel)
        self._channel.setblocking(False)
        self._mesh = Mesh(setup.incoming, setup.outgoing)
        self._liveness = Liveness(setup.rank, setup.incoming, setup.timeouts, role.ends_with_group)
        self._processes = {"its process": setup.worker_pid} if role.may_be_killed else {}
        if role.engine_pid is not None:
            self._processes["its engine core"] = role.engine_pid

    def run(self) -> None:
        """Until the worker has died, left or been ended. The others then see the mesh close."""
        liveness, last = self._liveness, time.monotonic()
        while self._worker_lives():
            start, last = last, time.monotonic()
            # The time for which this process did not run is not held against anyone.
            liveness.advance(min(last - start, 2 * self._tick_s), self._stopped())
            self._listen()
            for line in liveness.new_deaths():  # a worker that is shutting down may be too busy
                log_aside(logging.WARNING, line)
            beat, lines = liveness.beat(), liveness.news()
            if not self._worker_can_log(beat):
                while lines:
                    log_aside(*lines.pop(0))
            fault = liveness.fault()
            self._mesh.send(msgspec.json.encode(msgspec.structs.replace(beat, fault=fault)))
            notice = Notice(liveness.late(), tuple(lines), fault, liveness.may_leave())
            if beat.answers:  # or else old notices would pile up
                with suppress(OSError):
                    self._channel.send(msgspec.json.encode(notice), socket.MSG_NOSIGNAL)
            if fault is not None and self._setup.kills_on_fault:
                self._end(fault, beat)
            if fault is not None or notice.may_leave:
                break
            self._wait_for_death(self._tick_s)
        self._listen()  # the engine may have ended the worker because another rank had just died
        self._mesh.close()
        for line in liveness.new_deaths(at_once=True):
            log_aside(logging.WARNING, line).join(LOGGING_S)

    def _listen(self) -> None:
        with suppress(OSError):  # there is no more
            while message := self._channel.recv(2**16):
                self._liveness.note_report(msgspec.json.decode(message, type=Report))
        if (pid := self._setup.role.engine_pid) is not None and _is_dead(pid):
            self._liveness.note_orphaned(f"its engine core (pid {pid})")
        for other, line in self._mesh.receive():
            if line is None:
                self._liveness.note_end(other)
            else:
                with suppress(msgspec.DecodeError):  # cut by a monitor that was then replaced
                    self._liveness.note_beat(other, msgspec.json.decode(line, type=Beat))

    def _end(self, fault: Fault, beat: Beat) -> None:
        setup, engine_pid = self._setup, self._setup.role.engine_pid
        if engine_pid is not None and _is_stopped(engine_pid):
            _kill(engine_pid)
        self._wait_for_death(EXIT_S * self._worker_can_log(beat))
        if self._worker_lives():
            line = f"{fault.cause} Rank {setup.rank} is killed."
            log_aside(logging.CRITICAL, line).join(LOGGING_S)
            _kill(setup.worker_pid)

    def _wait_for_death(self, seconds: float) -> None:
        give_up = time.monotonic() + seconds
        while (left_s := give_up - time.monotonic()) > 0 and self._worker_lives():
            time.sleep(min(left_s, DEATH_POLL_S))

    def _worker_lives(self) -> bool:
        return os.getppid() == (pid := self._setup.worker_pid) and not _is_dead(pid)

    def _worker_can_log(self, beat: Beat) -> bool:
        return beat.answers and not _is_stopped(self._setup.worker_pid)

    def _stopped(self) -> str | None:
        stopped = (f"{name} (pid {i})" for name, i in self._processes.items() if _is_stopped(i))
        return next(stopped, None)


def _is_stopped(pid: int) -> bool:
    """By a signal. One that a debugger holds is only late."""
    return b"\nState:\tT" in _proc_file(pid, "status")


def _is_dead(pid: int) -> bool:
    """A dying process gives up its address space first. Its sockets close, and its children get a
    new parent, only once the GPU's driver has cleaned up after it."""
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return True
    return _proc_file(pid, "statm").startswith(b"0 ")


def _proc_file(pid: int, name: str) -> bytes:
    try:
        return Path(f"/proc/{pid}/{name}").read_bytes()
    except OSError:  # it has just ended
        return b""


def _kill(pid: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # it ends with its worker
        signal.signal(number, signal.SIG_IGN)
    logging.basicConfig(
        level=logging.INFO, format="%(levelname)s %(asctime)s %(message)s", datefmt="%m-%d %H:%M:%S"
    )
    Monitor(msgspec.json.decode(sys.argv[1], type=Setup)).run()
    os._exit(0)  # a thread may be stuck in the log

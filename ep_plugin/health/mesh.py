"""Lines between the monitors of all ranks, on connections that never block."""

import socket
from collections.abc import Mapping
from contextlib import suppress


class Mesh:
    """A connection goes one way, so that closing it cannot discard the last line."""

    def __init__(self, incoming: Mapping[int, int], outgoing: Mapping[int, int]) -> None:
        """Takes the file descriptors, by rank."""
        self._incoming, self._outgoing = (
            {other: socket.socket(fileno=descriptor) for other, descriptor in descriptors.items()}
            for descriptors in (incoming, outgoing)
        )
        for connection in (*self._incoming.values(), *self._outgoing.values()):
            connection.setblocking(False)
        self._unsent = dict.fromkeys(outgoing, b"")
        self._unread = dict.fromkeys(incoming, b"")

    def send(self, line: bytes) -> None:
        """To all other ranks. One that has long stopped reading misses it."""
        for other, connection in self._outgoing.items():
            unsent = self._unsent[other] or line + b"\n"
            with suppress(OSError):  # full, or closed, which receive() reports
                self._unsent[other] = unsent[connection.send(unsent, socket.MSG_NOSIGNAL) :]

    def receive(self) -> list[tuple[int, bytes | None]]:
        """(rank, line) for what has arrived. None is the end of that rank's connection."""
        arrived: list[tuple[int, bytes | None]] = []
        for other, connection in list(self._incoming.items()):
            try:
                while data := connection.recv(2**16):
                    *lines, self._unread[other] = (self._unread[other] + data).split(b"\n")
                    arrived += [(other, line) for line in lines]
            except BlockingIOError:
                continue
            except OSError:
                pass
            arrived.append((other, None))
            del self._incoming[other]
        return arrived

    def close(self) -> None:
        """For the other ranks too, though a child of the worker may hold the same sockets."""
        for connection in self._outgoing.values():
            with suppress(OSError):
                connection.shutdown(socket.SHUT_WR)

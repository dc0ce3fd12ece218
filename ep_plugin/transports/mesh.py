"""TCP connections between all ranks, on which neither end ever blocks.

A gloo group would not do: its receives cannot be polled, and one timeout breaks all its pairs.
"""

import fcntl
import os
import secrets
import selectors
import socket
import struct
from contextlib import suppress
from ipaddress import IPv6Address
from pathlib import Path

from ep_plugin.errors import LoadError
from ep_plugin.transports.ranks import Ranks

SET_UP_S = 30.0  # all ranks have met just before, so this is no wait for a slow one

_MEND = (
    "The heartbeat connects the ranks on any TCP port, as gloo does. Set GLOO_SOCKET_IFNAME to an "
    "interface on which all hosts reach each other."
)
_GREETING = struct.Struct("!16sI")  # the listener's token, and the caller's rank
_SIOCGIFADDR = 0x8915


class Mesh:
    """Carries lines. A connection goes one way, so that closing it cannot discard the last one."""

    def __init__(self, ranks: Ranks) -> None:
        self.peers = [rank for rank in range(ranks.size) if rank != ranks.rank]
        self._selector = selectors.DefaultSelector()
        self._outgoing: dict[int, socket.socket] = {}
        self._unsent = dict.fromkeys(self.peers, b"")
        self._unread = dict.fromkeys(self.peers, b"")
        token = secrets.token_bytes(16)
        with ranks.together(_listen, _MEND) as listener:
            listeners = ranks.share((listener.getsockname()[:2], token))
            ranks.together(lambda: self._call(ranks.rank, listeners), _MEND)
            ranks.together(lambda: self._answer(listener, token), _MEND)

    def send(self, line: bytes) -> None:
        """To all peers. One that has long stopped reading misses it."""
        for peer, connection in self._outgoing.items():
            unsent = self._unsent[peer] or line + b"\n"
            with suppress(OSError):  # full, or closed, which receive() reports
                self._unsent[peer] = unsent[connection.send(unsent, socket.MSG_NOSIGNAL) :]

    def receive(self, timeout_s: float) -> list[tuple[int, bytes | None]]:
        """(peer, line) for what has arrived. None is the end of that peer's connection."""
        arrived: list[tuple[int, bytes | None]] = []
        for key, _ in self._selector.select(timeout_s):
            peer, connection = key.data
            try:
                data = connection.recv(2**20)
            except BlockingIOError:
                continue
            except OSError:
                data = b""
            *lines, self._unread[peer] = (self._unread[peer] + data).split(b"\n")
            arrived += [(peer, line) for line in lines]
            if not data:
                arrived.append((peer, None))
                self._selector.unregister(connection)
                connection.close()
        return arrived

    def close(self) -> None:
        incoming = [key.data[1] for key in self._selector.get_map().values()]
        for connection in (*self._outgoing.values(), *incoming):
            connection.close()
        self._selector.close()

    def _call(self, rank: int, listeners: list[tuple[tuple[str, int], bytes]]) -> None:
        for peer in self.peers:
            address, token = listeners[peer]
            try:
                connection = socket.create_connection(address, SET_UP_S)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                connection.sendall(_GREETING.pack(token, rank))
            except OSError as error:
                raise RuntimeError(f"cannot reach rank {peer} at {address}: {error}") from error
            connection.setblocking(False)
            self._outgoing[peer] = connection

    def _answer(self, listener: socket.socket, token: bytes) -> None:
        """All peers have called and greeted by now, so a caller that has not is a stranger."""
        listener.settimeout(SET_UP_S)
        awaited = set(self.peers)
        while awaited:
            try:
                connection, _ = listener.accept()
            except OSError as error:
                raise RuntimeError(f"no call from rank {min(awaited)}: {error}") from error
            connection.settimeout(SET_UP_S / 10)
            theirs, peer = None, None
            with suppress(OSError, struct.error):
                theirs, peer = _GREETING.unpack(connection.recv(_GREETING.size))
            if theirs == token and peer in awaited:
                awaited.remove(peer)
                connection.setblocking(False)
                self._selector.register(connection, selectors.EVENT_READ, (peer, connection))
            else:
                connection.close()


def _listen() -> socket.socket:
    """Where gloo does: on GLOO_SOCKET_IFNAME, else at the host's name, else on loopback."""
    if interface := os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]:
        hosts = _addresses_of(interface)
    else:
        hosts = ["127.0.0.1"]
        with suppress(OSError):
            found = socket.getaddrinfo(socket.gethostname(), None, type=socket.SOCK_STREAM)
            hosts[:0] = [str(address[0]) for *_, address in found]
    for host in hosts:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with suppress(OSError):
            return socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)
    raise LoadError(f"{interface or 'this host'} has no address to listen on. {_MEND}")


def _addresses_of(interface: str) -> list[str]:
    addresses = []
    with suppress(OSError), socket.socket() as probe:
        reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", interface.encode()))
        addresses.append(socket.inet_ntoa(reply[20:24]))
    with suppress(OSError):
        rows = map(str.split, Path("/proc/net/if_inet6").read_text().splitlines())
        addresses += [str(IPv6Address(int(row[0], 16))) for row in rows if row[-1] == interface]
    return addresses

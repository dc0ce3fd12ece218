"""Makes the TCP connections between all ranks that their monitors talk on.

A gloo group would not do: its receives cannot be polled, and one timeout breaks all its pairs.
"""

import fcntl
import os
import secrets
import socket
import struct
from contextlib import suppress
from ipaddress import IPv6Address
from pathlib import Path
from typing import TYPE_CHECKING

from ep_plugin.errors import LoadError

if TYPE_CHECKING:
    from ep_plugin.ranks import Ranks

SET_UP_S = 30.0  # all ranks have met just before, so this is no wait for a slow one

Connections = dict[int, socket.socket]  # by peer

_FIX = (
    "The heartbeat connects the ranks on any TCP port, as gloo does. Set GLOO_SOCKET_IFNAME to an "
    "interface on which all hosts reach each other."
)
_GREETING = struct.Struct("!16sI")  # the listener's token, and the caller's rank
_SIOCGIFADDR = 0x8915


def connect_ranks(ranks: "Ranks") -> tuple[Connections, Connections]:
    """The incoming connections and the outgoing ones. All ranks call this together."""
    peers = set(range(ranks.size)) - {ranks.rank}
    if not peers:
        return {}, {}
    token = secrets.token_bytes(16)
    with ranks.together(_listen, _FIX) as listener:
        listeners = ranks.share((listener.getsockname()[:2], token))
        outgoing = ranks.together(
            lambda: {peer: _call(ranks.rank, peer, *listeners[peer]) for peer in peers}, _FIX
        )
        return ranks.together(lambda: _answer(listener, token, peers), _FIX), outgoing


def _call(rank: int, peer: int, address: tuple[str, int], token: bytes) -> socket.socket:
    try:
        connection = socket.create_connection(address, SET_UP_S)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.sendall(_GREETING.pack(token, rank))
    except OSError as error:
        raise RuntimeError(f"cannot reach rank {peer} at {address}: {error}") from error
    return connection


def _answer(listener: socket.socket, token: bytes, peers: set[int]) -> Connections:
    """All peers have called and greeted by now, so a caller that has not is a stranger."""
    listener.settimeout(SET_UP_S)
    incoming: Connections = {}
    while awaited := peers - incoming.keys():
        try:
            connection, _ = listener.accept()
        except OSError as error:
            raise RuntimeError(f"no call from rank {min(awaited)}: {error}") from error
        connection.settimeout(SET_UP_S / 10)
        theirs, peer = None, -1
        with suppress(OSError, struct.error):
            theirs, peer = _GREETING.unpack(connection.recv(_GREETING.size))
        if theirs == token and peer in awaited:
            incoming[peer] = connection
        else:
            connection.close()
    return incoming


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
    raise LoadError(f"{interface or 'this host'} has no address to listen on. {_FIX}")


def _addresses_of(interface: str) -> list[str]:
    addresses = []
    with suppress(OSError), socket.socket() as probe:
        reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", interface.encode()))
        addresses.append(socket.inet_ntoa(reply[20:24]))
    with suppress(OSError):
        rows = map(str.split, Path("/proc/net/if_inet6").read_text().splitlines())
        addresses += [str(IPv6Address(int(row[0], 16))) for row in rows if row[-1] == interface]
    return addresses

"""Makes the TCP connections between all ranks that their monitors talk on.

A gloo group would not do: its receives cannot be polled, and one timeout breaks all its pairs.
"""

import os
import secrets
import socket
import struct
from contextlib import suppress

import psutil

from ep_plugin.errors import LoadError
from ep_plugin.ranks import Ranks

SET_UP_S = 30.0  # all ranks have met just before, so this is no wait for a slow one

Connections = dict[int, socket.socket]  # by rank

_FIX = (
    "The heartbeat connects the ranks on any TCP port, as gloo does. Set GLOO_SOCKET_IFNAME to an "
    "interface on which all hosts reach each other."
)
_GREETING = struct.Struct("!16sI")  # the listener's token, and the caller's rank


def connect_ranks(ranks: Ranks) -> tuple[Connections, Connections]:
    """The incoming connections and the outgoing ones. All ranks call this together."""
    others = set(range(ranks.size)) - {ranks.rank}
    if not others:
        return {}, {}
    token = secrets.token_bytes(16)
    with ranks.together(_listen, _FIX) as listener:
        listeners = ranks.share((listener.getsockname()[:2], token))
        outgoing = ranks.together(
            lambda: {other: _call(ranks.rank, other, *listeners[other]) for other in others}, _FIX
        )
        return ranks.together(lambda: _answer(listener, token, others), _FIX), outgoing


def _call(rank: int, other: int, address: tuple[str, int], token: bytes) -> socket.socket:
    try:
        connection = socket.create_connection(address, SET_UP_S)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.sendall(_GREETING.pack(token, rank))
    except OSError as error:
        raise RuntimeError(f"cannot reach rank {other} at {address}: {error}") from error
    return connection


def _answer(listener: socket.socket, token: bytes, others: set[int]) -> Connections:
    """All other ranks have called and greeted by now, so a caller that has not is a stranger."""
    listener.settimeout(SET_UP_S)
    incoming: Connections = {}
    while awaited := others - incoming.keys():
        try:
            connection, _ = listener.accept()
        except OSError as error:
            raise RuntimeError(f"no call from rank {min(awaited)}: {error}") from error
        connection.settimeout(SET_UP_S / 10)
        theirs, other = None, -1
        with suppress(OSError, struct.error):
            theirs, other = _GREETING.unpack(connection.recv(_GREETING.size))
        if theirs == token and other in awaited:
            incoming[other] = connection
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
    """IPv4 first. A link-local address, which names its interface, is of no use to other hosts."""
    found = psutil.net_if_addrs().get(interface, [])
    families = (socket.AF_INET, socket.AF_INET6)
    return [one.address for one in found if one.family in families and "%" not in one.address]

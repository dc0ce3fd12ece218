"""The transports that a load can choose from. This module does not need torch."""

from collections.abc import Callable

from ep_plugin.transports.facts import Topology
from ep_plugin.transports.mori.spec import MORI
from ep_plugin.transports.peer.spec import PEER
from ep_plugin.transports.spec import TransportSpec

LOCAL = TransportSpec("local", connect=None)
COLLECTIVE = TransportSpec("collective", "ep_plugin.transports.collective:CollectiveTransport")

# `auto` takes the first that can serve the load, and `collective` only if no other can.
TRANSPORTS = {spec.name: spec for spec in (LOCAL, PEER, COLLECTIVE, MORI)}


def register(spec: TransportSpec) -> None:
    """Adds a transport to this process. Every rank calls it before it reads its options."""
    if spec.name in option_values():
        raise ValueError(f'ep-plugin: "{spec.name}" is already a value of the transport option')
    TRANSPORTS[spec.name] = spec


def option_values() -> tuple[str, ...]:
    return ("auto", *TRANSPORTS)


def find_transport(name: str) -> TransportSpec:
    if name not in TRANSPORTS:
        raise ValueError(f'ep-plugin: "{name}" is not one of {", ".join(TRANSPORTS)}')
    return TRANSPORTS[name]


def candidates(wanted: str, topology: Topology) -> list[TransportSpec]:
    """Those that a load which dispatches would try, in order, for that value of the option."""
    if wanted != "auto":
        return [find_transport(wanted)]
    in_order = sorted(TRANSPORTS.values(), key=lambda spec: spec is COLLECTIVE)
    return [s for s in in_order if s.connect and (topology.num_hosts > 1 or not s.has_rdma)]


def only_for(has: Callable[[TransportSpec], object]) -> str:
    """For a message, such as "for the peer and mori transports"."""
    names = [name for name, spec in TRANSPORTS.items() if has(spec)]
    return f"for the {' and '.join(names)} transport{'s' * (len(names) > 1)}"

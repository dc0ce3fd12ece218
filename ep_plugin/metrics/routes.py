"""Which expert kernels ran and why, in the order of their counters."""

from collections.abc import Iterable
from typing import NamedTuple

from ep_plugin.abi import MAX_ROUTES


class Route(NamedTuple):
    """The labels of a metric. They tell what ran, and choose nothing."""

    name: str
    reason: str


ROUTES = [
    Route("reference", "cpu"),
    Route("tiled", "format"),
    Route("tiled", "large_batch"),
    Route("tiled", "opted_out"),
    Route("tiled", "not_opted_in"),
    Route("tiled", "unsupported_gpu"),
    Route("grouped", "default"),
    Route("grouped", "opted_in"),
    Route("per_pair", "one_token"),
    Route("per_pair", "opted_out"),
    Route("per_pair", "not_opted_in"),
    Route("per_pair", "unsupported_gpu"),
    Route("wgmma", "hopper"),
    Route("decode", "few_tokens"),
    Route("matvec", "few_tokens"),
]


def add_routes(routes: Iterable[Route]) -> None:
    """Gives a counter to each that has none."""
    new = [route for route in dict.fromkeys(routes) if route not in ROUTES]
    if len(ROUTES) + len(new) > MAX_ROUTES:
        raise ValueError(f"the counters hold {MAX_ROUTES} routes, and have no room for {new}")
    ROUTES.extend(new)

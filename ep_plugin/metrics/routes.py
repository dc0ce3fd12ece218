"""Which expert kernels ran and why, in the order of their counters."""

from typing import Literal, NamedTuple

RouteName = Literal["reference", "tiled", "grouped", "per_pair", "wgmma"]
Reason = Literal[
    "cpu",
    "format",
    "large_batch",
    "one_token",
    "default",
    "opted_in",
    "opted_out",
    "not_opted_in",
    "unsupported_gpu",
    "hopper",
]


class Route(NamedTuple):
    name: RouteName
    reason: Reason


ROUTES = (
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
)

"""What the export costs: a refresh, and a scrape."""

import gc
import statistics
import timeit
from collections.abc import Callable
from contextlib import closing
from http.client import HTTPConnection

import msgspec
import numpy as np

from ep_plugin.abi import PHASES
from ep_plugin.errors import RunError
from ep_plugin.metrics import endpoints
from ep_plugin.metrics.counters import WORDS, Counters
from ep_plugin.metrics.exporter import Exporter
from ep_plugin.metrics.page import Rank

RANKS, MOE_LAYERS = 8, range(3, 61)  # R1 on one host
REPEATS = 25


class ScrapeCost(msgspec.Struct, frozen=True):
    ranks: int
    series: int
    refresh_ms: float  # of one rank, without the copy from its GPU
    scrape_ms: float


def describe_rank(rank: int) -> Rank:
    return Rank(
        labels={"model_name": "deepseek-ai/DeepSeek-R1", "engine": "0", "ep_rank": str(rank)},
        info={"ranks": str(RANKS)},
        phases=PHASES,
        layers={layer: {} for layer in MOE_LAYERS},
        peers={peer: peer for peer in range(RANKS) if peer != rank},
    )


def time_scrape() -> ScrapeCost:
    """Medians, over HTTP on loopback, with every counter in use."""
    words, random = np.zeros(WORDS, dtype=np.int64), np.random.default_rng(0)
    exporters = [
        Exporter(describe_rank(rank), lambda: Counters(words.copy())) for rank in range(RANKS)
    ]
    words += random.integers(10**6, size=WORDS)
    for exporter in exporters:
        exporter.refresh()
    port = endpoints.listen("127.0.0.1", 0)
    if port is None:
        raise RunError("a scrape cannot be timed, as nothing may listen on 127.0.0.1.")

    def fetch() -> bytes:
        with closing(HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
            connection.request("GET", "/metrics")
            return connection.getresponse().read()

    series = sum(not line.startswith(b"#") for line in fetch().splitlines())
    return ScrapeCost(RANKS, series, _median_ms(exporters[0].refresh), _median_ms(fetch))


def _median_ms(action: Callable[[], object]) -> float:
    times = timeit.repeat(action, setup=gc.enable, repeat=REPEATS, number=1)  # as in a server
    return round(statistics.median(times) * 1e3, 2)

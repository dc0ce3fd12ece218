"""Copies a worker's counters into files in prometheus_client's multi-process format."""

import logging
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from prometheus_client.mmap_dict import MmapedDict, mmap_key
from prometheus_client.utils import floatToGoString

from ep_plugin.metrics import histogram, routes
from ep_plugin.metrics.directory import worker_directory

INTERVAL_S = 1.0

Samples = dict[int, tuple[str, float]]  # a counter's index -> its key and divisor

logger = logging.getLogger(__name__)


class MetricFile:
    """Samples of one type, present from the start so that a first increase is seen as one."""

    def __init__(self, directory: Path, type: str, samples: Samples, initial: int = 0) -> None:
        # A scrape fails on a half-made file, so it gets its real name only when it is whole.
        draft = directory / f"{type}_ep-plugin-{secrets.token_hex(8)}.draft"
        self._file = MmapedDict(str(draft))
        self._samples = samples
        self._written = dict.fromkeys(samples, -1)
        self.write([initial] * (max(samples) + 1))
        draft.rename(draft.with_suffix(".db"))

    def write(self, counters: list[int]) -> None:
        for index, (key, divisor) in self._samples.items():
            if counters[index] != self._written[index]:
                self._file.write_value(key, counters[index] / divisor, 0.0)
                self._written[index] = counters[index]

    def close(self) -> None:
        self._file.close()


def open_files(
    directory: Path, labels: dict[str, str], phases: Sequence[histogram.Phase]
) -> list[MetricFile]:
    return [
        MetricFile(directory, "histogram", _histogram_samples(labels, phases)),
        MetricFile(directory, "counter", _route_samples(labels)),
    ]


def _key(name: str, suffix: str, help: str, labels: dict[str, str]) -> str:
    return mmap_key(name, name + suffix, list(labels), list(labels.values()), help)


def _histogram_samples(labels: dict[str, str], phases: Sequence[histogram.Phase]) -> Samples:
    def key(suffix: str, **extra: str) -> str:
        return _key(histogram.NAME, suffix, histogram.HELP, labels | extra)

    edges = [floatToGoString(ns / 1e9) for ns in histogram.EDGES_NS] + ["+Inf"]
    samples: Samples = {}
    for series, (phase, batch) in enumerate(histogram.SERIES):
        if phase in phases:
            keys = [(key("_bucket", phase=phase, batch=batch, le=le), 1.0) for le in edges]
            keys.append((key("_sum", phase=phase, batch=batch), 1e9))
            samples.update(enumerate(keys, series * histogram.SERIES_WORDS))
    return samples


def _route_samples(labels: dict[str, str]) -> Samples:
    keys = [
        (_key(routes.NAME, "_total", routes.HELP, labels | {"route": name, "reason": reason}), 1.0)
        for name, reason in routes.ROUTES
    ]
    return dict(enumerate(keys, histogram.NUM_COUNTERS))


def export_constant(name: str, help: str, labels: dict[str, str]) -> None:
    """A gauge that is always 1. Equal labels make one series, however often they are exported."""
    samples = {0: (_key(name, "", help, labels), 1.0)}
    try:
        MetricFile(worker_directory(), "gauge_max", samples, initial=1).close()
    except OSError as error:
        logger.error("ep-plugin: this rank cannot export %s: %s", name, error)


def start_exporter(
    read: Callable[[], list[int]], labels: dict[str, str], phases: Sequence[histogram.Phase]
) -> None:
    """Exports `read()` from a background thread. A failure is logged and never stops serving."""

    def export() -> None:
        try:
            files = open_files(worker_directory(), labels, phases)
            while True:
                time.sleep(INTERVAL_S)
                counters = read()
                for file in files:
                    file.write(counters)
        except (OSError, RuntimeError) as error:
            logger.error("ep-plugin: this rank exports no more metrics: %s", error)

    threading.Thread(target=export, name="ep-plugin-metrics", daemon=True).start()

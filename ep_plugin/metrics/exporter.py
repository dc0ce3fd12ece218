"""Copies a worker's counters into a file in prometheus_client's multi-process format."""

import logging
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from prometheus_client.mmap_dict import MmapedDict, mmap_key
from prometheus_client.utils import floatToGoString

from ep_plugin.metrics import histogram
from ep_plugin.metrics.directory import worker_directory

INTERVAL_S = 1.0

logger = logging.getLogger(__name__)


class HistogramFile:
    """The series of `phases`, present from the start so that a first increase is seen as one."""

    def __init__(
        self, directory: Path, labels: dict[str, str], phases: Sequence[histogram.Phase]
    ) -> None:
        def key(suffix: str, **extra: str) -> str:
            every = labels | extra
            name = histogram.NAME
            return mmap_key(name, name + suffix, list(every), list(every.values()), histogram.HELP)

        edges = [floatToGoString(ns / 1e9) for ns in histogram.EDGES_NS] + ["+Inf"]
        self._samples: dict[int, tuple[str, float]] = {}  # counter -> its key and divisor
        for series, (phase, batch) in enumerate(histogram.SERIES):
            if phase in phases:
                samples = [(key("_bucket", phase=phase, batch=batch, le=le), 1.0) for le in edges]
                samples.append((key("_sum", phase=phase, batch=batch), 1e9))
                self._samples.update(enumerate(samples, series * histogram.SERIES_WORDS))

        # A scrape fails on a half-made file, so it gets its real name only when it is whole.
        draft = directory / f"histogram_ep-plugin-{secrets.token_hex(8)}.draft"
        self._file = MmapedDict(str(draft))
        self._written = [-1] * histogram.NUM_COUNTERS
        self.write([0] * histogram.NUM_COUNTERS)
        draft.rename(draft.with_suffix(".db"))

    def write(self, counters: list[int]) -> None:
        for index, (key, divisor) in self._samples.items():
            if counters[index] != self._written[index]:
                self._file.write_value(key, counters[index] / divisor, 0.0)
        self._written = counters


def start_exporter(
    read: Callable[[], list[int]], labels: dict[str, str], phases: Sequence[histogram.Phase]
) -> None:
    """Exports `read()` from a background thread. A failure is logged and never stops serving."""

    def export() -> None:
        try:
            file = HistogramFile(worker_directory(), labels, phases)
            while True:
                time.sleep(INTERVAL_S)
                file.write(read())
        except (OSError, RuntimeError) as error:
            logger.error("ep-plugin: this rank exports no more metrics: %s", error)

    threading.Thread(target=export, name="ep-plugin-metrics", daemon=True).start()

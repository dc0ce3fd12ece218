"""A worker's thread that reads its counters each second and writes its page."""

import logging
import threading
import time
import zlib
from collections.abc import Callable, Sequence
from weakref import WeakSet

import numpy as np

from ep_plugin.abi import WHOLE_LAYER
from ep_plugin.metrics import directory
from ep_plugin.metrics.counters import Counters
from ep_plugin.metrics.page import Page, Rank, Reading
from ep_plugin.metrics.window import Window

INTERVAL_S = 1.0
LAST_PAGE_S = 0.5  # a rank that has timed out waits this long for the disk

logger = logging.getLogger(__name__)

_running: "WeakSet[Exporter]" = WeakSet()


class Exporter:
    """Counts from its construction on. `read` must not wait for serving. `current_step` tells the
    engine's steps apart, which may hang outside our layers, and is None between them."""

    def __init__(
        self,
        rank: Rank,
        read: Callable[[], Counters],
        current_step: Callable[[], object] = lambda: None,
        clock: Callable[[], float] = time.monotonic,
        late_ranks: Callable[[], Sequence[tuple[int, float, str]]] = tuple,
    ) -> None:
        self.rank, self._late_ranks = rank, late_ranks
        self._read, self._current_step, self._clock = read, current_step, clock
        self._step: object = None
        self._baseline = self._latest = read()
        self._busy_since = now = clock()
        self._window = Window(now, np.zeros_like(self._baseline.buckets[:WHOLE_LAYER]))
        self._last_progress = time.time()
        self._timeouts = 0
        self._page: Page | None = None
        self._reading: Reading | None = None
        self._failing = False
        self._writing = threading.Lock()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="ep-plugin-metrics", daemon=True)

    def start(self) -> None:
        _running.add(self)
        self._thread.start()

    def stop(self, wait: bool = False) -> None:
        _running.discard(self)
        self._stopped.set()
        if wait:
            self._thread.join()

    def refresh(self) -> None:
        """It never raises."""
        try:
            self._reading = self._take_reading()
            self._write()
        except Exception as error:  # the next second may go better, as when a disk was full
            if not self._failing:
                logger.error(
                    "ep-plugin: rank %s cannot export its metrics, and serves on (%s). See "
                    "docs/metrics.md.",
                    self.rank.labels["ep_rank"],
                    error,
                )
            self._failing = True
        else:
            if self._failing:
                logger.info("ep-plugin: rank %s exports again.", self.rank.labels["ep_rank"])
            self._failing = False

    def _run(self) -> None:
        while not self._stopped.is_set():
            self.refresh()
            self._stopped.wait(INTERVAL_S)

    def _take_reading(self) -> Reading:
        last, latest = self._latest, self._read()
        self._latest, now, wall = latest, self._clock(), time.time()
        last_step, self._step = self._step, None
        if not np.array_equal(last.words, latest.words):
            self._last_progress, self._busy_since = wall, now
        elif not latest.is_inside_a_layer:
            self._step = self._current_step()
            if self._step is None or self._step != last_step:
                self._busy_since = now
        counters = latest.since(self._baseline)
        quantiles = self._window.quantiles(now, counters.buckets[:WHOLE_LAYER])
        stall_s, late = now - self._busy_since, self._late_ranks()
        return Reading(counters, quantiles, self._last_progress, stall_s, 0, wall, late)

    def _write(self) -> None:
        with self._writing:
            if self._reading is None:
                return
            # With those that only warm-up took, so that their first increase is seen as one.
            routes = self._latest.routes.nonzero()[0].tolist()
            if self._page is None or (self._page.rank, self._page.routes) != (self.rank, routes):
                self._page = Page(self.rank, routes)
            page = self._page.render(self._reading._replace(timeouts=self._timeouts))
            labels = self.rank.labels  # a program may run several models
            model = zlib.crc32(labels["model_name"].encode(errors="replace"))
            directory.write_page(f"{model:08x}-{labels['engine']}-{labels['ep_rank']}", page)


def count_timeout() -> None:
    """For a rank that is about to exit. It leaves the device alone, which may have trapped."""

    def write(exporter: Exporter) -> None:
        exporter._timeouts = 1  # the heartbeat and a kernel may both see the same one
        try:
            exporter._write()
        except OSError as error:
            logger.error("ep-plugin: the timeout is not in the metrics (%s).", error)

    for exporter in list(_running):
        thread = threading.Thread(target=write, args=[exporter], daemon=True)
        thread.start()
        thread.join(LAST_PAGE_S)

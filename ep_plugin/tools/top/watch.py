"""Scrapes a group's hosts, once for a report or again and again for a terminal."""

import time
from collections.abc import Iterator, Sequence

from ep_plugin.errors import RunError
from ep_plugin.text import printable
from ep_plugin.tools.http import RequestError, fetch_all
from ep_plugin.tools.top.history import SILENT_AFTER_S, History
from ep_plugin.tools.top.readings import parse
from ep_plugin.tools.top.view import View, make_view

RETRY_S = 0.25


class Watch:
    def __init__(
        self, urls: Sequence[str], interval_s: float, timeout_s: float, batch: str | None
    ) -> None:
        self._urls, self._interval_s, self._timeout_s = urls, interval_s, timeout_s
        self._batch = batch
        self._history = History(interval_s)

    def once(self) -> View:
        """After the interval, it also waits until each rank has exported again or is silent."""
        self._require_ranks()
        time.sleep(self._interval_s)
        deadline = time.monotonic() + SILENT_AFTER_S
        while True:
            last, view = time.monotonic() > deadline, self._require_ranks()
            if last or all(r.calls_per_s is not None or r.state == "silent" for r in view.ranks):
                return view
            time.sleep(RETRY_S)

    def live(self) -> Iterator[View]:
        """Only the first scrape can fail it: a server that goes away may come back."""
        yield self._require_ranks()
        while True:
            time.sleep(self._interval_s)
            yield self._scrape()

    def _require_ranks(self) -> View:
        view = self._scrape()
        if not view.ranks:
            raise RunError(view.error)
        return view

    def _scrape(self) -> View:
        readings, errors = [], []
        for url, reply in fetch_all(self._urls, self._timeout_s).items():
            try:
                if isinstance(reply, RequestError):
                    raise reply
                readings += parse(reply)
            except RequestError as error:
                errors.append(printable(f"{url} {error}"))
        return make_view(self._history.update(readings, time.monotonic()), errors, self._batch)

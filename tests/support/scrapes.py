"""Reads a scrape with prometheus_client's parser, and makes pages for it."""

import os
from collections import defaultdict
from unittest import mock

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from ep_plugin.abi import MAX_LAYERS, PHASES
from ep_plugin.metrics import directory
from ep_plugin.metrics.counters import OFFSETS, WORDS, Counters
from ep_plugin.metrics.exporter import Exporter
from ep_plugin.metrics.page import Rank


def samples(text=None):
    """Of that scrape, or of one of this process's directory."""
    text = directory.scrape().decode() if text is None else text
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def totals(found, name, by="ep_rank", **labels):
    """The sum of ep_plugin_NAME's series with those labels, for each value of one label."""
    sums = defaultdict(float)
    for sample in found:
        if sample.name == f"ep_plugin_{name}" and labels.items() <= sample.labels.items():
            sums[sample.labels[by]] += sample.value
    return dict(sums)


def describe(rank=0, size=2, layers=(1, 2), model="tiny", **more):
    return Rank(
        labels={"model_name": model, "engine": str(rank), "ep_rank": str(rank)},
        info=dict(
            version="1",
            ranks=str(size),
            layers=str(len(layers)),
            transport="peer",
            wire="fp8",
            profile="",
            source="table",
        ),
        phases=PHASES,
        layers={layer: {0: 2 * rank, 1: 2 * rank + 1} for layer in layers},
        peers={peer: peer for peer in range(size) if peer != rank},
        **more,
    )


class Worker:
    """An exporter whose counters, clock and engine are the test's."""

    def __init__(self, *arguments, **more):
        words = np.zeros(WORDS + 2 * MAX_LAYERS, dtype=np.int64)
        words[OFFSETS["ns_per_tick_q16"]] = 10 << 16
        self.counters, self.now, self.step = Counters(words), 0.0, None
        self.late = []
        self.rank = describe(*arguments, **more)
        self.begin()

    def begin(self):
        self.exporter = Exporter(
            self.rank, self.read, lambda: self.step, lambda: self.now, lambda: self.late
        )

    def read(self):
        return Counters(self.counters.words.copy())

    def refresh(self, after_s=1):
        self.now += after_s
        self.exporter.refresh()


def export_to(folder, rank):
    """Makes this process a rank that exports."""
    os.environ[directory.VARIABLE] = str(folder)
    worker = Worker(rank)
    worker.refresh()
    worker.exporter.start()


def timeouts_in(folder):
    with mock.patch.dict(os.environ, {directory.VARIABLE: str(folder)}):
        return list(totals(samples(), "timeouts_total").values())

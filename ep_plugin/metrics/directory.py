"""Where workers leave their metrics, and how the front end finds them.

With several API servers, vLLM serves whatever lies in PROMETHEUS_MULTIPROC_DIR. With one, it serves
the default registry, so the first process names a private directory in a variable that the workers
inherit, and registers a collector for it. Only a worker that has metrics creates that directory.
"""

import atexit
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

from prometheus_client import REGISTRY, Metric
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

_SHARED = "PROMETHEUS_MULTIPROC_DIR"
_PRIVATE = "_EP_PLUGIN_METRICS_DIR"


class DirectoryCollector(Collector):
    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def collect(self) -> Iterable[Metric]:
        files = [str(path) for path in self._directory.glob("*.db")]
        metrics: Iterable[Metric] = MultiProcessCollector.merge(files, accumulate=True)
        return metrics


def collect_from_workers() -> None:
    """Call once in each process, before it starts others."""
    if _PRIVATE not in os.environ:
        directory = Path(tempfile.gettempdir(), f"ep-plugin-{secrets.token_hex(16)}")
        os.environ[_PRIVATE] = str(directory)
        atexit.register(_remove, directory, os.getpid())
    REGISTRY.register(DirectoryCollector(Path(os.environ[_PRIVATE])))


def worker_directory() -> Path:
    if shared := os.environ.get(_SHARED):
        return Path(shared)
    if _PRIVATE not in os.environ:
        collect_from_workers()
    directory = Path(os.environ[_PRIVATE])
    directory.mkdir(mode=0o700, exist_ok=True)
    return directory


def _remove(directory: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked child inherits the handler
        shutil.rmtree(directory, ignore_errors=True)

"""Carries pages from Ray's workers, on any host, to the process that started them.

They go through the key-value store of Ray's control service, to which both are connected already.
An actor for the purpose would listen on a port, and a worker takes no call while it serves.
"""

import logging
import os
import secrets
import sys
import threading
import time
import zlib
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

VARIABLE = "_EP_PLUGIN_METRICS_CHANNEL"  # a worker that has it sends its pages there
POLL_S = 0.25
TIMEOUT_S = 5.0

_STORE = "ray.experimental.internal_kv"
_NAMESPACE = b"ep_plugin_metrics"

logger = logging.getLogger(__name__)

Deliver = Callable[[str, bytes], None]  # a page's name, and the page


def send(name: str, page: bytes) -> None:
    store = import_module(_STORE)
    # Ray does not know the workers that an actor has started as processes of its own.
    client = store.internal_kv_get_gcs_client() or _connect(os.environ["RAY_ADDRESS"])
    key = f"{os.environ[VARIABLE]}/{name}".encode()
    client.internal_kv_put(key, zlib.compress(page, 1), True, _NAMESPACE, timeout=TIMEOUT_S)


def collect(deliver: Deliver) -> str:
    """Returns this process's channel. Whenever it is connected to Ray, a thread empties that."""
    return _open_channel(os.getpid(), deliver)


@cache
def _connect(address: str) -> Any:
    return import_module(_STORE).GcsClient(address=address)


@cache
def _open_channel(pid: int, deliver: Deliver) -> str:
    channel = f"{pid}-{secrets.token_hex(16)}"
    arguments = f"{channel}/".encode(), deliver
    threading.Thread(target=_run, args=arguments, name="ep-plugin-relay", daemon=True).start()
    return channel


def _run(prefix: bytes, deliver: Deliver) -> None:
    swept = failing = False
    while True:
        time.sleep(POLL_S)
        # Not imported here, as the process may be forking.
        client = getattr(sys.modules.get(_STORE), "global_gcs_client", None)
        if client is None:
            continue
        try:
            if not swept:  # the last pages of servers that have ended. A live one sends new ones
                client.internal_kv_del(b"", True, _NAMESPACE, timeout=TIMEOUT_S)
                swept = True
            _take_pages(client, prefix, deliver)
        except Exception as error:  # the next poll may go better
            if not failing:
                logger.error(
                    "ep-plugin: the metrics of Ray's workers do not get through, and serving goes "
                    "on (%s). See docs/metrics.md.",
                    error,
                )
            failing = True
        else:
            failing = False


def _take_pages(client: Any, prefix: bytes, deliver: Deliver) -> None:
    if keys := client.internal_kv_keys(prefix, _NAMESPACE, timeout=TIMEOUT_S):
        pages = client.internal_kv_multi_get(keys, _NAMESPACE, timeout=TIMEOUT_S)
        for key in pages:
            client.internal_kv_del(key, False, _NAMESPACE, timeout=TIMEOUT_S)
        for key, page in pages.items():
            deliver(key.removeprefix(prefix).decode(), zlib.decompress(page))

"""Sends requests to the addresses that were given. http.client follows no redirect and uses no
proxy, so nothing goes anywhere else."""

import re
import socket
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from threading import Thread, Timer
from urllib.parse import urlsplit

from ep_plugin.errors import InputError

MAX_BYTES = 64 << 20
MAX_LINE = 8192  # of our own series; the parser takes quadratic time in a line's labels
GIVE_THE_PORT = "Give the port of vLLM's API server, or the one in the option metrics.port."

_LONG_LINE = re.compile(rb"^ep_plugin_.{%d}" % MAX_LINE, re.MULTILINE)


class RequestError(Exception):
    """Its message goes after the URL."""


def metrics_url(given: str) -> str:
    try:
        parts = urlsplit(given if "://" in given else f"http://{given}")
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or not (given.isascii() and given.isprintable()) or " " in given:
        raise InputError(f"{given!r} is no server's address. An example: localhost:8000")
    if parts.username is not None:
        raise InputError("a URL cannot have a user or password. vLLM's /metrics needs none.")
    if parts.netloc.isdecimal():
        raise InputError(f"{given} has no host. An example: localhost:{parts.netloc}")
    path = parts.path.rstrip("/")
    path = parts.path if path.endswith("/metrics") else f"{path}/metrics"
    return parts._replace(path=path, fragment="").geturl()


def fetch_all(urls: Sequence[str], timeout_s: float) -> dict[str, str | RequestError]:
    """In threads that can be left behind: no socket timeout covers a name lookup or a trickle."""
    replies: dict[str, str | RequestError] = dict.fromkeys(urls, _too_slow(timeout_s))

    def fetch(url: str) -> None:
        try:
            replies[url] = _scrape(url, timeout_s)
        except RequestError as error:
            replies[url] = error

    deadline = time.monotonic() + timeout_s
    threads = [Thread(target=fetch, args=(url,), daemon=True) for url in urls]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
    return dict(replies)


def send(
    url: str, timeout_s: float, fix: str, headers: Mapping[str, str], body: bytes | None = None
) -> tuple[int, bytes]:
    """The reply's status and body. `fix` is for an address at which something else listens."""
    parts = urlsplit(url)
    connect = HTTPSConnection if parts.scheme == "https" else HTTPConnection
    target = f"{parts.path}?{parts.query}" if parts.query else parts.path
    try:
        with ExitStack() as stack:
            connection = stack.enter_context(closing(connect(parts.netloc, timeout=timeout_s)))
            connection.connect()
            # Or an endless reply would cost a thread and a socket for each scrape left behind.
            timer = Timer(2 * timeout_s, _hang_up, [connection.sock])
            stack.callback(timer.cancel)
            timer.start()
            connection.request("GET" if body is None else "POST", target, body, headers)
            reply = stack.enter_context(connection.getresponse())
            if len(data := reply.read(MAX_BYTES + 1)) > MAX_BYTES:
                raise RequestError(f"sends more than {MAX_BYTES >> 20} MiB. {fix}")
            if reply.length:
                raise RequestError("broke off its reply. Is the server stopping?")
            return reply.status, data
    except TimeoutError:
        raise _too_slow(timeout_s) from None
    except (OSError, UnicodeError) as error:  # the second is for a host name that cannot be one
        cause = getattr(error, "strerror", None) or error
        raise RequestError(f"cannot be reached ({cause}). Is the server up?") from None
    except HTTPException as error:
        raise RequestError(f"gave no HTTP reply ({type(error).__name__}). {fix}") from None


def _scrape(url: str, timeout_s: float) -> str:
    status, body = send(url, timeout_s, GIVE_THE_PORT, {"Accept": "text/plain; version=0.0.4"})
    if status != 200:
        raise RequestError(f"answers with HTTP status {status}. {GIVE_THE_PORT}")
    if _LONG_LINE.search(body):
        raise RequestError(f"sends a series of more than {MAX_LINE} bytes. {GIVE_THE_PORT}")
    return body.decode(errors="replace")


def _hang_up(sock: socket.socket) -> None:
    with suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)


def _too_slow(timeout_s: float) -> RequestError:
    return RequestError(f"did not answer within {timeout_s:g} s. If it is busy, raise --timeout.")

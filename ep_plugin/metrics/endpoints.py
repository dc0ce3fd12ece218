"""The two ways to a scrape: behind an engine's own /metrics, and on a port of ours."""

import logging
import os
import socket
import threading
import time
from collections.abc import Awaitable, Callable, MutableMapping
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any

from ep_plugin.metrics.directory import scrape

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

RETRY_S = 1.0

_PATHS = ("/metrics", "/metrics/")
_THREAD = "ep-plugin-port"
_CANNOT_LISTEN = (OSError, ValueError, OverflowError)

logger = logging.getLogger(__name__)

_listening: dict[tuple[str, int], "_Server"] = {}
_awaited: set[tuple[str, int]] = set()


class AppendMetrics:
    """ASGI middleware that puts our metrics after those of the application."""

    def __init__(self, app: Callable[[Message, Receive, Send], Awaitable[None]]) -> None:
        self._app = app

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        # A proxy may or may not strip the root path, and "/" or "/m" is no folder of "/metrics".
        path, root = scope.get("path", ""), scope.get("root_path") or ""
        if scope.get("method") != "GET" or {path, path.removeprefix(root)}.isdisjoint(_PATHS):
            return await self._app(scope, receive, send)
        ours = b""

        async def append(message: Message) -> None:
            nonlocal ours
            if message["type"] == "http.response.start" and message["status"] == HTTPStatus.OK:
                ours = scrape()
                message["headers"] = [
                    (name, b"%d" % (int(value) + len(ours)) if name == b"content-length" else value)
                    for name, value in ((n.lower(), v) for n, v in message["headers"])
                ]
            elif message["type"] == "http.response.body" and not message.get("more_body"):
                message["body"] = message.get("body", b"") + ours
            await send(message)

        # So that the reply is plain text, to which more can be added.
        headers = [h for h in scope["headers"] if h[0] not in (b"accept", b"accept-encoding")]
        await self._app({**scope, "headers": headers}, receive, append)


class _Handler(BaseHTTPRequestHandler):
    timeout = 10  # for a caller that says nothing

    def do_GET(self) -> None:
        if self.path.partition("?")[0] not in _PATHS:
            return self.send_error(HTTPStatus.NOT_FOUND, "The metrics are at /metrics")
        body = scrape()
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        logger.debug(format, *args)


class _Server(ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True

    def __init__(self, host: str, port: int) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _Handler)

    def handle_error(self, request: Any, client_address: Any) -> None:
        logger.debug("ep-plugin: a scrape from %s broke off", client_address, exc_info=True)


def listen(host: str, port: int) -> int | None:
    """Serves /metrics until this process ends, and returns the port. A port that is not to be had,
    as while the last server is still ending, is logged and tried again."""
    address = host, port
    if address not in _listening and address not in _awaited:
        try:
            _serve(host, port)
        except _CANNOT_LISTEN as error:
            logger.error(
                "ep-plugin: metrics.port cannot listen on %s (%s), and serving goes on without it "
                "until it can. Give each server on this host a port of its own, at one of the "
                "host's addresses.",
                _spell(host, port),
                error,
            )
            _awaited.add(address)
            threading.Thread(target=_retry, args=address, name=_THREAD, daemon=True).start()
    return _listening[address].server_address[1] if address in _listening else None


def _serve(host: str, port: int) -> None:
    server = _listening[host, port] = _Server(host, port)
    threading.Thread(target=server.serve_forever, name=_THREAD, daemon=True).start()
    logger.info("ep-plugin: metrics are at http://%s/metrics", _spell(host, port))


def _retry(host: str, port: int) -> None:
    while (host, port) not in _listening:
        time.sleep(RETRY_S)
        with suppress(*_CANNOT_LISTEN):
            _serve(host, port)
    _awaited.discard((host, port))


def _spell(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _close_in_child() -> None:
    """A forked worker would keep the port taken after its server has ended."""
    _awaited.clear()
    while _listening:
        _listening.popitem()[1].socket.close()


os.register_at_fork(after_in_child=_close_in_child)

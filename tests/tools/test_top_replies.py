"""Replies that are too large for `ep-plugin top`, or that never end."""

import socket
import threading
from contextlib import contextmanager, suppress
from itertools import chain, repeat

import pytest

from ep_plugin.tools.http import fetch_all

OK = b"HTTP/1.1 200 OK\r\n"


@contextmanager
def answering(pieces, pause_s=0):
    """Gives a URL, and then waits until the pieces are sent or the caller has hung up."""
    over = threading.Event()

    def answer():
        with suppress(OSError), listener.accept()[0] as connection:
            connection.recv(4096)
            for piece in pieces:
                connection.sendall(piece)
                if over.wait(pause_s):
                    return

    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=answer, daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/metrics"
            thread.join(60)
            assert not thread.is_alive()
        finally:
            over.set()


@pytest.mark.parametrize(
    ("body", "text"),
    [
        (repeat(bytes(1 << 20)), "sends more than 64 MiB"),
        ([b"\nep_plugin_info{" + b'a="b",' * 100_000 + b"} 1\n"], "a series of more than 8192"),
    ],
    ids=["reply", "series"],
)
def test_what_is_too_large_is_refused(body, text):
    with answering(chain([OK + b"\r\n"], body)) as url:
        assert text in str(fetch_all([url], 60)[url])


def test_a_long_line_of_somebody_elses_does_no_harm():
    body = b"other{" + b'a="b",' * 100_000 + b"} 1\n"
    with answering([OK + b"\r\n", body]) as url:
        assert fetch_all([url], 60) == {url: body.decode()}


@pytest.mark.parametrize("start", [OK + b"Header: ", OK + b"\r\n"], ids=["header", "body"])
def test_a_reply_that_trickles_is_hung_up_on(start):
    with answering(chain([start], repeat(b"x")), pause_s=0.01) as url:
        assert "did not answer within 0.3 s" in str(fetch_all([url], 0.3)[url])

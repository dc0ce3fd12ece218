"""A server's whole reply to a request, where its own methods give only the answer."""

import json
import urllib.request

from integration.demo.server import LIMIT_S


def post_json(server, path, body):
    url, headers = f"http://127.0.0.1:{server.port}{path}", {"Content-Type": "application/json"}
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(request, timeout=LIMIT_S) as reply:
        return json.load(reply)

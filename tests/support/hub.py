"""As much of the Hugging Face hub as its library needs to list and download, on loopback."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

REPOSITORY = "maker/Tiny-GGUF"
_ROUTE = re.compile(
    r"(?:/api/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)(?:/(.+))?)?"
)


class Hub(ThreadingHTTPServer):
    """`revisions` has the files of each branch of its one repository: {branch: {name: path}}."""

    def __init__(self, revisions, token=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.revisions, self.token = revisions, token
        self.commits = {branch: _sha(branch) for branch in revisions}
        self.downloaded = []  # the files that were asked for whole
        self.bytes_sent = 0  # of files
        self.is_down = False
        self.url = f"http://127.0.0.1:{self.server_port}"


def _sha(text):
    return hashlib.sha1(text.encode()).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        route = _ROUTE.fullmatch(unquote(urlsplit(self.path).path))
        if hub.is_down or route is None:
            return self._reply(403 if hub.is_down else 404)
        repository, kind, revision, name = route.groups()
        allowed = hub.token is None or self.headers["Authorization"] == f"Bearer {hub.token}"
        if repository != REPOSITORY or not allowed:
            return self._reply(401, {"X-Error-Code": "RepoNotFound"})
        branch = next((b for b, c in hub.commits.items() if (revision or "main") in (b, c)), None)
        if branch is None:
            return self._reply(404, {"X-Error-Code": "RevisionNotFound"})
        files = hub.revisions[branch]
        if kind == "resolve":
            return self._file(name, files[name], hub.commits[branch])
        entries = [
            dict(type="file", path=n, rfilename=n, size=path.stat().st_size, oid=_sha(str(path)))
            for n, path in files.items()
        ]
        model = {"id": repository, "sha": hub.commits[branch], "siblings": entries}
        return self._reply(200, {}, json.dumps(entries if kind == "tree" else model).encode())

    def do_HEAD(self):
        self.do_GET()

    def _file(self, name, path, commit):
        content, headers = path.read_bytes(), {"X-Repo-Commit": commit, "ETag": _sha(str(path))}
        if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
            content = content[int(part[1]) : int(part[2]) + 1]
        if self.command == "GET":
            self.server.bytes_sent += len(content)
            self.server.downloaded += [] if part else [name]
        self._reply(206 if part else 200, headers, content)

    def _reply(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serve(revisions, cache, token=None):
    """This process's hub library talks to it, and to no other."""
    with Hub(revisions, token) as hub:
        thread = threading.Thread(target=hub.serve_forever, args=(0.01,))
        thread.start()
        settings = mock.patch.multiple(
            constants,
            ENDPOINT=hub.url,
            HUGGINGFACE_CO_URL_TEMPLATE=hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            HF_HUB_CACHE=str(cache),
            HF_HUB_OFFLINE=False,
            HF_HUB_DISABLE_IMPLICIT_TOKEN=True,
            HF_HUB_DISABLE_TELEMETRY=True,
        )
        try:
            with settings:
                yield hub
        finally:
            hub.shutdown()
            thread.join()


def offline():
    return mock.patch.object(constants, "HF_HUB_OFFLINE", True)

"""Runs `vllm serve` on loopback, and talks to it."""

import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPException, HTTPResponse
from pathlib import Path
from typing import Any
from urllib.error import HTTPError

import torch

from integration.demo.causes import find_cause

# On a busy CPU, vLLM compiles for minutes as it starts and again in its first step.
LIMIT_S = 1800
EXIT_S = 5  # for a server that has failed a request to log why, and exit

LOOPBACK = Path(__file__).parents[1] / "loopback"  # for the PYTHONPATH
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": str(LIMIT_S),
    "VLLM_ENGINE_READY_TIMEOUT_S": str(LIMIT_S),
}

_SMALL = [
    "--max-model-len=256",
    "--max-num-seqs=16",
    "--max-num-batched-tokens=512",
    "--no-enable-prefix-caching",
    "--gpu-memory-utilization=0.05",
    "--kv-cache-memory-bytes=128M",
]
# BF16 matmuls are slow on most CPUs.
_ON_CPU = ["--enforce-eager", "--dtype=float32"]

_COMPLETION: dict[str, object] = {"ignore_eos": True, "return_token_ids": True}
_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class ServerError(RuntimeError):
    pass


def small_engine() -> list[str]:
    """vLLM's flags for a tiny model on this machine."""
    return _SMALL + ([] if torch.cuda.is_available() else _ON_CPU)


def plugin_flag(**options: object) -> list[str]:
    return ["--additional-config", json.dumps({"ep_plugin": options})]


@dataclass(frozen=True)
class Server:
    port: int
    process: subprocess.Popen[bytes]
    log: Path

    def get(self, path: str) -> str:
        with _opener.open(f"http://127.0.0.1:{self.port}{path}", timeout=120) as reply:
            return str(reply.read().decode())

    def post(self, path: str, body: object = None) -> None:
        with self._post(path, body, {}):
            pass

    def complete(
        self, prompt: Sequence[int] | str, max_tokens: int, **extra: object
    ) -> dict[str, Any]:
        body = dict(_COMPLETION, prompt=prompt, max_tokens=max_tokens) | extra
        with self._post("/v1/completions", body, {}) as reply:
            return dict(json.load(reply)["choices"][0])

    def stream(
        self, prompt: Sequence[int] | str, max_tokens: int, engine: int, **extra: object
    ) -> Iterator[int]:
        """Tokens from one DP engine as they come. An answer that is cut short raises."""
        body = dict(_COMPLETION, prompt=prompt, max_tokens=max_tokens, stream=True) | extra
        with self._post("/v1/completions", body, {"X-data-parallel-rank": str(engine)}) as reply:
            for line in reply:
                if not line.startswith(b"data: {"):
                    continue
                event = json.loads(line.removeprefix(b"data: "))
                if "error" in event:
                    raise self.error(f"A request failed ({event['error']})")
                (choice,) = event["choices"]
                yield from choice["token_ids"] or ()
                if choice["finish_reason"] == "length":
                    return
        raise self.error("An answer ended early")

    def wait_until_ready(self) -> None:
        give_up = time.monotonic() + LIMIT_S
        while self.process.poll() is None and time.monotonic() < give_up:
            with suppress(OSError):
                self.get("/health")
                return
            time.sleep(0.2)
        raise self.error("vLLM did not start")

    def error(self, what: str) -> ServerError:
        """Its first line is the cause."""
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(EXIT_S)
        cause = find_cause(self.log.read_text(errors="replace"), self.process.returncode)
        return ServerError("\n".join([*filter(None, [cause]), f"{what}. The log is {self.log}."]))

    @contextmanager
    def _post(self, path: str, body: object, headers: dict[str, str]) -> Iterator[HTTPResponse]:
        url = f"http://127.0.0.1:{self.port}{path}"
        data = json.dumps(body).encode() if body else b""
        request = urllib.request.Request(url, data, {"Content-Type": "application/json"} | headers)
        try:
            with _opener.open(request, timeout=LIMIT_S) as reply:
                yield reply
        except HTTPError as error:
            said = error.read().decode(errors="replace")
            raise self.error(f"A request failed ({error}: {said})") from None
        except (OSError, HTTPException) as error:
            raise self.error(f"A request failed ({error!r})") from None


def free_port(in_a_row: int = 1) -> int:
    """The first of that many. They lie below those that Linux hands out, since a server binds its
    port long after this, and any socket could have been given it meanwhile."""
    for _ in range(100):
        first = secrets.choice(range(10_000, 30_000))
        with suppress(OSError):
            for port in range(first, first + in_a_row):
                socket.create_server(("127.0.0.1", port)).close()
            return first
    raise ServerError("No port from 10000 to 30000 can be bound on 127.0.0.1.")


@contextmanager
def serve(
    model: Path,
    arguments: Sequence[str],
    log: Path,
    environment: Mapping[str, str] | None = None,
    wait: bool = True,
    popen: Callable[..., subprocess.Popen[bytes]] = subprocess.Popen,
) -> Iterator[Server]:
    """A headless node has no /health to `wait` for."""
    port = free_port()
    # The `vllm` on the PATH may belong to another Python, which does not have this checkout.
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(model)]
    command += ["--host=127.0.0.1", f"--port={port}", *small_engine(), *arguments]
    variables = {**os.environ, **ENVIRONMENT, **(environment or {})}
    paths = [variables.get("PYTHONPATH"), str(LOOPBACK)]
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    with log.open("w") as output:
        process = popen(
            command, env=variables, stdout=output, stderr=output, start_new_session=True
        )
    try:
        server = Server(port, process, log)
        if wait:
            server.wait_until_ready()
        yield server
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(15)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # what is left of the group started above
        process.wait()

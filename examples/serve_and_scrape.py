"""Starts `vllm serve` with the plugin, sends requests, and reads each rank's times from /metrics.

python examples/serve_and_scrape.py MODEL [--port N] [flags of vllm serve]
"""

import argparse
import json
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from urllib.request import ProxyHandler, Request, build_opener

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

http = build_opener(ProxyHandler({}))  # the server is on this host


@contextmanager
def serving(model: str, port: int, flags: list[str]) -> Iterator[str]:
    """Gives the server's URL once it is ready, and stops it afterwards. It logs to stderr."""
    try:  # or another server would answer in this one's place
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        sys.exit(f"Port {port} cannot be used: {error.strerror}. Give another with --port.")
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model]
    command += ["--host=127.0.0.1", f"--port={port}", *flags]
    url = f"http://127.0.0.1:{port}"
    with subprocess.Popen(command, stdout=sys.stderr) as server:
        try:
            while True:
                time.sleep(1)
                if server.poll() is not None:
                    sys.exit("vLLM did not start. Its log is above.")
                with suppress(OSError), http.open(f"{url}/health", timeout=5):
                    break
            yield url
        finally:
            server.terminate()


def complete(url: str, prompt: str) -> str:
    body = json.dumps({"prompt": prompt, "max_tokens": 32, "ignore_eos": True}).encode()
    request = Request(f"{url}/v1/completions", body, {"Content-Type": "application/json"})
    with http.open(request) as reply:
        return str(json.load(reply)["choices"][0]["text"])


def scrape(url: str) -> list[Sample]:
    with http.open(f"{url}/metrics") as reply:
        families = text_string_to_metric_families(reply.read().decode())
    return [sample for family in families for sample in family.samples]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--port", type=int, default=8000)
    given, flags = parser.parse_known_args()

    plugin = ["--additional-config", '{"ep_plugin": {}}']
    with serving(given.model, given.port, [*plugin, *flags]) as url:
        prompts = [f"{n} times {n} is" for n in range(8)]
        with ThreadPoolExecutor(len(prompts)) as pool:
            answers = pool.map(lambda prompt: complete(url, prompt), prompts)
        for prompt, answer in zip(prompts, answers, strict=True):
            print(f"{prompt!r} -> {answer!r}")
        time.sleep(3)  # each rank exports once a second
        samples = scrape(url)

    name = "ep_plugin_phase_latency_seconds"
    figures = {}
    for sample in samples:
        if sample.name in (name, f"{name}_count"):
            row = tuple(sample.labels[label] for label in ("ep_rank", "phase", "batch"))
            figures[*row, sample.labels.get("quantile", "calls")] = sample.value
    if not figures:
        sys.exit("The plugin exported no metrics. Run `ep-plugin doctor`.")
    print(f"\n{'rank':6}{'phase':10}{'batch':8}{'calls':>7}{'p50 us':>10}{'p99 us':>10}")
    for (rank, phase, batch, figure), calls in figures.items():
        if figure == "calls" and calls:
            p50, p99 = (figures[rank, phase, batch, q] * 1e6 for q in ("0.5", "0.99"))
            print(f"{rank:6}{phase:10}{batch:8}{calls:7.0f}{p50:10.0f}{p99:10.0f}")


if __name__ == "__main__":
    main()

"""Serves a tiny model with real vLLM, and keeps what the tests judge."""

import os
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from pathlib import Path

import psutil
import torch

import ep_plugin
from integration.demo import latency
from integration.demo.agreement import MEDIAN_LIMIT, measure_agreement
from integration.demo.server import serve
from support import warm


def parallel(dp=1, tp=1, ep=True, pp=1):
    arguments = [f"--data-parallel-size={dp}", f"--tensor-parallel-size={tp}"]
    arguments += ["--enable-expert-parallel"] * ep + [f"--pipeline-parallel-size={pp}"] * (pp > 1)
    if 0 < torch.cuda.device_count() < dp * tp * pp:
        arguments += ["--worker-cls=support.gpu_worker.Worker", "--disable-custom-all-reduce"]
        arguments += ["--distributed-executor-backend=mp"] * (tp * pp > 1)
    return arguments


def environment(folder):
    """Each server compiles into a cache of its own. They share what vLLM knows of a model's class,
    which it keeps by the hash of the source, and starts another interpreter to find out."""
    shared = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    shared /= f"ep-plugin/modelinfos-{metadata.version('vllm')}"
    for path in (shared, folder / "cache"):
        path.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        (folder / "cache/modelinfos").symlink_to(shared)
    paths = [Path(__file__).parents[1], Path(__file__).parents[2], os.environ.get("PYTHONPATH", "")]
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, map(str, paths))),
        "TRITON_INTERPRET": "0",
        "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
        "VLLM_CACHE_ROOT": str(folder / "cache"),
        "VLLM_USE_DEEP_GEMM": "0",  # it compiles for minutes
    }


popen = partial(warm.popen, "support.before_serving")


def start(model, arguments, folder, wait=True, **variables):
    arguments = ["--served-model-name=tiny", *arguments]
    return serve(model, arguments, folder / "log", environment(folder) | variables, wait, popen)


def directories_of(process):
    """Those that it made for metrics."""
    return list(Path(tempfile.gettempdir()).glob(f"ep-plugin-{process.pid}-*"))


def assert_only_on_loopback(server):
    parent, addresses = psutil.Process(server.process.pid), set()
    for process in (parent, *parent.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            sockets = process.net_connections()
            addresses |= {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN}
    assert addresses == {"127.0.0.1"}, addresses


def stop_and_see_no_directory_left(server):
    assert_only_on_loopback(server)
    with_metrics = "ep_plugin_info" in server.get("/metrics")
    modes = [path.stat().st_mode & 0o777 for path in directories_of(server.process)]
    assert modes == [0o700] * with_metrics
    server.process.terminate()
    assert server.process.wait(120) == 0
    assert not directories_of(server.process)


@dataclass
class Run:
    gaps: dict
    lone: object  # the gaps of one request alone, whose steps have a single token
    decode_counts: dict  # what that request added, by rank and phase
    first_scrape: str  # before any request
    scrape: str
    log: str


def ask_many_lengths(server):
    """Steps of each small size, of sizes around each power of two, and of a full batch."""
    lengths = {*range(1, 20), *(2**n + d for n in (5, 6, 7) for d in (-1, 0, 1)), 100, 200, 255}
    for length in sorted(lengths):
        server.complete(list(range(length)), 1)
    with ThreadPoolExecutor(6) as pool:
        for length in (60, 129, 250):
            list(pool.map(server.complete, [list(range(length))] * 6, [1] * 6))


def compiled_while_serving(log):
    """Those of our Triton kernels that vLLM's monitor, which starts after the warm-up, reported."""
    ours = {
        name
        for source in Path(ep_plugin.__file__).parent.rglob("*.py")
        for name in re.findall(r"^@triton\.jit.*?^def (\w+)", source.read_text(), re.M | re.S)
    }
    return ours & set(re.findall(r"JIT compilation during inference: (?:\w+\.)*(\w+)", log))


def run(model, reference, arguments, folder, many_lengths=False):
    with start(model, arguments, folder) as server:
        first_scrape = server.get("/metrics")
        gaps = measure_agreement(server, reference)
        if many_lengths:
            ask_many_lengths(server)
        before = latency.parse(latency.settled(server.get))
        lone = measure_agreement(server, reference, lengths=[3])["decode"]
        scrape = latency.settled(server.get)
        stop_and_see_no_directory_left(server)
    counts = {key: after.since(before[key]).count for key, after in latency.parse(scrape).items()}
    print(gaps, lone, counts)
    log = server.log.read_text()
    assert not compiled_while_serving(log)
    return Run(gaps, lone, counts, first_scrape, scrape, log)


def disagreements(gaps, stock, fp8=False):
    """Where a server is too far from transformers, given how far stock vLLM is."""
    found = []
    for stage, ours in gaps.items():
        # FP32 on the CPU agrees to the last digits, where a ratio says nothing.
        floor = 0 if torch.cuda.is_available() else 1e-4
        limits = {
            "median": 1.5 * stock[stage].median if fp8 else MEDIAN_LIMIT,
            "p90": max(2 * stock[stage].p90, floor),
        }
        for name, limit in limits.items():
            if not getattr(ours, name) <= limit:
                found.append(f"{stage} {name}: {getattr(ours, name):.4f} is over {limit:.4f}")
    return found

"""Runs servers side by side on one device, and times each while the others idle."""

import os
import sys
import time
from collections import defaultdict
from collections.abc import Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from integration.demo.latency import settled
from integration.demo.server import Server, plugin_flag, serve
from integration.throughput import kernels, validity
from integration.throughput.load import RequestLoad
from integration.throughput.model import count_parameters
from integration.throughput.report import STOCK, FirstTokenRow, ThroughputRow

PLUGIN = "plugin"
PLUGIN_OPTIONS = {"metrics": {"per_expert": True}}
KERNELS = "kernels.txt"
BATCHED_TOKENS = 8192  # vLLM's default on an H100 or H200
LARGEST_GRAPH = 512  # as in vLLM's defaults
KV_BLOCK = 128  # the most that an attention back end rounds a sequence to
BESIDE_THE_WEIGHTS = 4 << 30  # of GPU memory, for each server
ROOT = Path(__file__).parents[2]

_START = time.monotonic()


def note(text: str) -> None:
    print(f"[{time.monotonic() - _START:4.0f} s] {text}", file=sys.stderr, flush=True)


def environment() -> dict[str, str]:
    paths = filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])
    return {"PYTHONPATH": os.pathsep.join(paths)}


@dataclass
class ServerBenchmark:
    config: Any
    model: Path
    load: RequestLoad
    concurrencies: Sequence[int]
    repeats: int
    out: Path
    profiles: bool

    rows: list[ThroughputRow] = field(default_factory=list)
    first_token_rows: list[FirstTokenRow] = field(default_factory=list)
    stock_kernels: dict[str, list[str]] = field(default_factory=dict)
    effective_experts: float = 0.0
    distinct_tokens: float = 1.0
    gaps_to_stock: dict[str, float] = field(default_factory=dict)

    def run(self, extras: Mapping[str, dict[str, Any]]) -> Generator[None, None, None]:
        """Stock stays up, and the others join it as many at a time as fit. Yields whenever there
        are new rows, so that a later failure does not lose them."""
        waiting = [(PLUGIN, PLUGIN_OPTIONS), *extras.items()]
        room = self._candidates_at_once() or len(waiting)
        with self._start(STOCK, []) as stock:
            while waiting:
                group, waiting = waiting[:room], waiting[room:]
                with ExitStack() as stack:
                    candidates = {
                        name: stack.enter_context(self._start(name, plugin_flag(**options)))
                        for name, options in group
                    }
                    self._compare(stock, candidates)
                    yield
                    # The profiler may slow a process for good, so it comes after its last timing.
                    done = candidates if waiting else candidates | {STOCK: stock}
                    if self.profiles:
                        for name, server in done.items():
                            self._profile(name, server)

    def validity(self) -> validity.Validity:
        return validity.Validity(
            self.config.n_routed_experts,
            self.effective_experts,
            self.distinct_tokens,
            self.gaps_to_stock,
        )

    def arguments(self) -> list[str]:
        """Of every server. There are graphs only for the sizes that the load has."""
        config, load, most = self.config, self.load, max(self.concurrencies)
        length = load.prompt_tokens + max(load.output_tokens, kernels.STEPS)
        length += -length % KV_BLOCK
        longest = max(length, load.long_prompt_tokens + KV_BLOCK)
        latent = config.kv_lora_rank + config.qk_rope_head_dim
        itemsize = 2 if torch.cuda.is_available() else 4
        cache = ((most + 8) * length + longest) * config.num_hidden_layers * latent * itemsize
        sizes = {min(n * load.prompt_tokens, LARGEST_GRAPH) for n in self.concurrencies}
        sizes |= {1, *self.concurrencies}
        return [
            "--load-format=seeded",
            "--worker-extension-cls=integration.throughput.weights.Register",
            f"--max-model-len={longest}",
            f"--max-num-seqs={most}",
            f"--max-num-batched-tokens={BATCHED_TOKENS}",
            f"--kv-cache-memory-bytes={cache}",
            "--disable-uvicorn-access-log",
            *(["--cudagraph-capture-sizes", *map(str, sorted(sizes))] * torch.cuda.is_available()),
        ]

    def _candidates_at_once(self) -> int | None:
        if not torch.cuda.is_available():
            return None
        itemsize = 1 if hasattr(self.config, "quantization_config") else 2
        each = count_parameters(self.config) * itemsize + BESIDE_THE_WEIGHTS
        memory = torch.cuda.get_device_properties(0).total_memory
        if memory < 2 * each:
            sys.exit(
                f"Two servers need {2 * each / 1e9:.0f} GB, and the GPU has {memory / 1e9:.0f}. "
                "Use a larger one, or --format fp8."
            )
        return int(memory // each) - 1

    @contextmanager
    def _start(self, name: str, flag: list[str]) -> Iterator[Server]:
        arguments = self.arguments() + flag
        if self.profiles:
            arguments += kernels.profiler_flag(self._traces(name))
        log = self.out / f"{name}.log"
        note(f"Starting {name}; its log is {log}.")
        with serve(self.model, arguments, log, environment(), wait=False) as server:
            yield server

    def _compare(self, stock: Server, candidates: dict[str, Server]) -> None:
        servers = candidates | {STOCK: stock}
        for name, server in servers.items():
            server.wait_until_ready()
            note(f"{name} is ready.")
        self.stock_kernels = kernels.chosen(stock.log.read_text(errors="replace"))
        wanted = self.load.log_probabilities(stock)
        for name, server in candidates.items():
            if "ep-plugin: transport=" not in server.log.read_text(errors="replace"):
                sys.exit(f"vLLM did not load the plugin in {name}. Run `ep-plugin doctor`.")
            got = self.load.log_probabilities(server)
            self.gaps_to_stock[name] = validity.median_gap(got, wanted)
        with ThreadPoolExecutor() as pool:
            list(pool.map(self._warm_up, servers.values()))
        note("All are warm.")
        self._time(servers)
        if PLUGIN in candidates:
            self.effective_experts = validity.effective_experts(settled(candidates[PLUGIN].get))

    def _warm_up(self, server: Server) -> None:
        for concurrency in self.concurrencies:
            self.load.run(server, concurrency, seed=0)
        self.load.first_token_ms(server, seed=0)

    def _time(self, servers: dict[str, Server]) -> None:
        rates, waits = defaultdict(list), defaultdict(list)
        for repeat in range(1, self.repeats + 1):
            order = list(servers)[:: -1 if repeat % 2 else 1]
            for concurrency in self.concurrencies:
                for name in order:
                    timing = self.load.run(servers[name], concurrency, seed=repeat)
                    rates[name, concurrency].append(timing.tokens_per_s)
                    distinct = validity.distinct_tokens(timing.answers)
                    self.distinct_tokens = min(self.distinct_tokens, distinct)
                last = ", ".join(f"{name} {rates[name, concurrency][-1]:.1f}" for name in servers)
                note(f"Repeat {repeat} at {concurrency}: {last}")
            for name in order:
                waits[name].append(self.load.first_token_ms(servers[name], seed=repeat))
            last = ", ".join(f"{name} {waits[name][-1]:.1f}" for name in servers)
            note(f"Repeat {repeat}, ms to first token: {last}")
        candidates = [name for name in servers if name != STOCK]
        self.rows += [
            ThroughputRow(name, n, rates[STOCK, n], rates[name, n])
            for name in candidates
            for n in self.concurrencies
        ]
        self.first_token_rows += [FirstTokenRow(n, waits[STOCK], waits[n]) for n in candidates]

    def _profile(self, name: str, server: Server) -> None:
        note(f"Profiling {name}.")
        events = kernels.record(server, self._traces(name), torch.cuda.is_available())
        summary = kernels.summarize(events, self.config.num_hidden_layers)
        with (self.out / KERNELS).open("a") as file:
            file.write(f"# {name}\n\n{summary}\n\n")

    def _traces(self, name: str) -> Path:
        return self.model.parent / f"traces-{name}"

"""Compiles, checks and times the tiles of one rank's experts, on its own GPU."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from math import exp
from statistics import median
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from ep_plugin.experts.backends import Batch
from ep_plugin.experts.backends.tiled import LIMITS, default_tiles, tiles_for
from ep_plugin.experts.operands import Chunk
from ep_plugin.experts.swiglu import Experts
from ep_plugin.experts.timing import Inputs, Round, microseconds
from ep_plugin.ops.device import describe
from ep_plugin.ops.library import synchronize
from ep_plugin.runtime.trial.fitness import NVIDIA_SPILLS
from ep_plugin.tools.bench.experts.batches import DTYPE, as_layer, draw
from ep_plugin.tools.bench.experts.exact import Exact
from ep_plugin.tools.bench.experts.weights import Share
from ep_plugin.tools.bench.stats import Samples
from ep_plugin.tools.ranks.setup import BenchSetup
from ep_plugin.tools.tuner.descent import TileSpace
from ep_plugin.tools.tuner.evidence import Side, TrialRuns
from ep_plugin.tools.tuner.protocol import run_trial
from ep_plugin.tools.workloads.workload import digest
from ep_plugin.tuning.settings import Tiles, TileSpan

SEARCH_ROUNDS = 5

# A round has as many calls as take about the time of reading this much, at so many FLOPs a byte.
_ROUND_BYTES, _FLOPS_PER_BYTE, _MAX_CALLS = 3e9, 150, 32
_MAX_THREADS = 32


class SearchStart(NamedTuple):
    reference_us: float
    others: list[Tiles]  # worth a try, though they are more than a step away
    space: TileSpace


class TileBench:
    """`tokens` is a step's bound, so the experts see that many rows from each rank."""

    def __init__(self, setup: BenchSetup, format: str, wire: str) -> None:
        self._workload = workload = setup.workload
        self._method, self._device, self._fp8_wire = setup.method, setup.first_device, wire == "fp8"
        self._share, self._sources = Share(workload.model, format, setup.shares), setup.ranks
        self._copies = [made.experts for made in self._share.make(workload.seed, self._device)]
        self._experts = experts = self._copies[0]
        self._matrices = (experts.gate, experts.up, experts.down)
        self._points: dict[int, tuple[list[Inputs], Exact]] = {}
        self._started: tuple[int, Round, SearchStart] | None = None
        self.format, self.no_tiles = experts.format, experts.why_no_tiles(DTYPE)

    def why_not(self, tokens: int) -> str | None:
        """Why no tile changes what runs at this bound, or None if they do."""
        backend, route = self._experts.choose(self._size(tokens), DTYPE)
        if backend.no_tiles:
            return f"{self.format} takes the {route.name} route in C++, which has no tiles to tune"
        return None

    def reference(self, tokens: int) -> Tiles:
        return tiles_for(self._experts, self._size(tokens), DTYPE)

    def timed_run(self, tokens: int, tiles: Tiles | None) -> Callable[[], list[float]]:
        """A run of those tiles, or of the reference: a call's microseconds in each timed round."""
        kernel = self._checked_round(tokens, tiles)
        return lambda: microseconds([kernel], self._method.warmup, self._method.rounds)[0]

    def trial(self, tokens: int, tiles: Tiles, number: int) -> tuple[TrialRuns, str]:
        """With the digest of its routing."""

        def open_side(side: Side) -> AbstractContextManager[Callable[[], Samples]]:
            run = self.timed_run(tokens, tiles if side == "candidate" else None)
            return nullcontext(lambda: [run()])

        routing = digest(self._workload.ids(rank, tokens) for rank in range(self._sources))
        return run_trial(open_side, number, lambda: None), routing

    def search_start(self, tokens: int) -> SearchStart:
        """Checks and times the reference, unless this process has just done so."""
        if self._started is None or self._started[0] != tokens:
            self._started = None  # frees its graph's memory
            reference, model = self._checked_round(tokens, None), self._workload.model
            # A step in `pairs` alone seldom pays, so the table's rows for other sizes are tried.
            row = sum(self._size(tokens).pairs_per_expert > limit for limit in LIMITS)
            limits = LIMITS[max(0, row - 1) : row + 2]
            start = SearchStart(
                median(microseconds([reference], 2, SEARCH_ROUNDS)[0]),
                [default_tiles(self._matrices, DTYPE, limit) for limit in limits],
                TileSpace(describe(self._device), self.format, model.hidden, model.intermediate),
            )
            self._started = tokens, reference, start
        return self._started[2]

    def relative_time(self, tiles: Tiles) -> float | str:
        """Against the reference of search_start(), with which it alternates; or why it is of no
        use. A wrong result raises RunError, as such a kernel may have written anywhere."""
        from triton import TritonError

        assert self._started is not None
        tokens, reference, start = self._started
        try:
            with _launched_kernels() as kernels:
                self._run_masked(tokens, tiles)
        except (TritonError, RuntimeError) as error:
            synchronize(self._device)  # raises again if it is the GPU that failed
            return str(error).strip().partition("\n")[0]
        words = max((kernel.n_spills for kernel in kernels), default=0)
        if words > (NVIDIA_SPILLS if start.space.gpu.sm else 0):  # as a load would refuse it
            return f"it spills {words} register(s)"
        both = [reference, self._checked_round(tokens, tiles)]

        def ratio() -> float:
            base, own = map(median, microseconds(both, 1, SEARCH_ROUNDS))
            return own / base

        # Among so many, one will have had luck, and the descent would follow it.
        return max(first, ratio(), ratio()) if (first := ratio()) < 1 else first

    def compile(self, tokens: int, candidates: Sequence[Tiles]) -> None:
        """In threads, as Triton's compiler lets go of the GIL."""

        def warm(tiles: Tiles) -> None:
            with suppress(Exception):  # it fails again when it is measured, and is judged there
                self._run_masked(tokens, tiles)

        with ThreadPoolExecutor(min(_MAX_THREADS, len(os.sched_getaffinity(0)))) as pool:
            list(pool.map(warm, candidates))
        synchronize(self._device)

    def _size(self, tokens: int) -> Batch:
        model = self._workload.model
        return Batch(self._sources * tokens, model.topk, model.num_experts, self._fp8_wire)

    def _point(self, tokens: int) -> tuple[list[Inputs], Exact]:
        if tokens not in self._points:
            share, load = self._share, self._size(tokens).pairs_per_expert
            read, multiplied = (1 - exp(-load)) * share.expert_bytes, load * share.pair_flops
            cost = len(share.held) * max(1, read, multiplied / _FLOPS_PER_BYTE)
            calls = min(max(1, int(_ROUND_BYTES / cost)), _MAX_CALLS)
            batches = [
                draw(self._workload, self._sources, tokens, index, self._device, self._fp8_wire)
                for index in range(calls if self._device.type == "cuda" else 1)
            ]
            self._points[tokens] = batches, Exact(share, self._experts, batches)
        return self._points[tokens]

    def _with(self, experts: Experts, tokens: int, tiles: Tiles | None) -> Experts:
        if tiles is None:
            return experts
        rows = self._size(tokens).tokens
        return experts.with_tiles([TileSpan(rows, rows, tiles)])

    def _checked_round(self, tokens: int, tiles: Tiles | None) -> Round:
        batches, exact = self._point(tokens)
        layers = [as_layer(self._with(experts, tokens, tiles)) for experts in self._copies]
        if tiles is not None:
            # Scratch memory is reused: right results left in it would hide rows that are skipped.
            as_layer(self._experts)(exact.batch._replace(x=torch.zeros_like(exact.batch.x)))
        name = "the reference's tiles" if tiles is None else f"the tiles {tiles}"
        exact.check(f"the result of {name} at {tokens} tokens", layers[0])
        return Round(layers, batches, self._method.mode == "graph")

    def _run_masked(self, tokens: int, tiles: Tiles) -> None:
        """No kernel is specialized on the number of rows, so one masked row launches those that
        the point will run."""
        batch, size = self._point(tokens)[0][0], self._size(tokens)
        x, scales = batch.x[:1], None if batch.scales is None else batch.scales[:1]
        out = torch.empty_like(x, dtype=DTYPE)
        if scales is not None and x.dtype != self._experts.traits.input_encoding:
            x, scales = torch.zeros_like(out), None
        chunk = Chunk(x, scales, batch.weights[:1], torch.full_like(batch.ids[:1], -1), out)
        experts = self._with(self._experts, tokens, tiles)
        experts.choose(size, DTYPE)[0].run(experts, chunk, size)


@contextmanager
def _launched_kernels() -> Iterator[list[Any]]:
    """Triton's hooks are told a kernel's name, but not what it spills."""
    from triton.compiler import CompiledKernel

    kernels, describe_launch = [], CompiledKernel.launch_metadata

    def note(kernel: Any, *args: Any) -> Any:
        kernels.append(kernel)
        return describe_launch(kernel, *args)

    with patch.object(CompiledKernel, "launch_metadata", note):
        yield kernels

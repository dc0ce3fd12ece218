"""Times and searches the tiles of one rank's experts, on its own GPU."""

import logging
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from math import exp
from statistics import median

import torch

from ep_plugin.errors import RunError
from ep_plugin.experts.backends import Batch
from ep_plugin.experts.backends.tiled import LIMITS, TILED, default_tiles, tiles_for
from ep_plugin.experts.operands import Chunk
from ep_plugin.experts.swiglu import Experts
from ep_plugin.experts.timing import Inputs, Round, microseconds
from ep_plugin.ops.library import synchronize
from ep_plugin.tools.bench.experts.batches import DTYPE, as_layer, draw
from ep_plugin.tools.bench.experts.exact import Exact
from ep_plugin.tools.bench.experts.weights import Share
from ep_plugin.tools.ranks.setup import BenchSetup
from ep_plugin.tools.tuner.descent import MAX_CANDIDATES, descend
from ep_plugin.tuning.settings import Tiles, TileSpan

SEARCH_STEPS = 2 * MAX_CANDIDATES  # at most: a search that stops gaining ends sooner
SEARCH_ROUNDS = 5

# A round has as many calls as take about the time of reading this much, at so many FLOPs a byte.
_ROUND_BYTES, _FLOPS_PER_BYTE, _MAX_CALLS = 3e9, 150, 32

logger = logging.getLogger("ep_plugin")


class TileBench:
    """`tokens` is a step's bound, so the experts see that many rows from each rank."""

    def __init__(self, setup: BenchSetup, format: str, device: torch.device, wire: str) -> None:
        self._workload = workload = setup.workload
        self._method, self._device, self._fp8_wire = setup.method, device, wire == "fp8"
        self._share = Share(workload.model, format, setup.ranks)
        self._copies = [weights.experts for weights in self._share.make(workload.seed, device)]
        self._experts = experts = self._copies[0]
        self._matrices = (experts.gate, experts.up, experts.down)
        self._points: dict[int, tuple[list[Inputs], Exact]] = {}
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

    def search(self, tokens: int, tick: Callable[[str], None]) -> list[tuple[Tiles, float]]:
        """The candidates that ran, best first. Each alternates with the reference, and its median
        is corrected for the drift of that one's."""
        reference = self._checked_round(tokens, None)
        reference_us = median(microseconds([reference], 2, SEARCH_ROUNDS)[0])

        def measure(candidates: Sequence[Tiles]) -> dict[Tiles, float]:
            self._compile(tokens, candidates, tick)
            times = {}
            for tiles in candidates:
                if kernel := self._candidate(tokens, tiles):
                    base, own = map(median, microseconds([reference, kernel], 1, SEARCH_ROUNDS))
                    times[tiles] = reference_us * own / base
                del kernel  # frees its graph's memory
                tick(f"timed {tiles}")
            return times

        # A step in `pairs` alone seldom pays, so the table's rows for other sizes are tried too.
        load = self._size(tokens).pairs_per_expert
        row = sum(load > limit for limit in LIMITS)
        others = [
            default_tiles(self._matrices, DTYPE, limit)
            for limit in LIMITS[max(0, row - 1) : row + 2]
        ]
        return descend(
            self.reference(tokens), reference_us, others, self._share.formats[0], measure
        )

    def _size(self, tokens: int) -> Batch:
        model = self._workload.model
        return Batch(self._share.num_ranks * tokens, model.topk, model.num_experts)

    def _point(self, tokens: int) -> tuple[list[Inputs], Exact]:
        if tokens not in self._points:
            share, load = self._share, self._size(tokens).pairs_per_expert
            read, multiplied = (1 - exp(-load)) * share.expert_bytes, load * share.pair_flops
            cost = len(share.held) * max(1, read, multiplied / _FLOPS_PER_BYTE)
            calls = min(max(1, int(_ROUND_BYTES / cost)), _MAX_CALLS)
            batches = [
                draw(self._workload, share.num_ranks, tokens, index, self._device, self._fp8_wire)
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

    def _candidate(self, tokens: int, tiles: Tiles) -> Round | None:
        from triton import OutOfResources, TritonError

        try:
            return self._checked_round(tokens, tiles)
        except OutOfResources:
            pass
        except RunError as error:
            logger.warning("%s", error)
        except (TritonError, RuntimeError) as error:
            synchronize(self._device)  # raises again if it is the GPU that failed
            cause = str(error).strip().partition("\n")[0]
            logger.warning("the tiles %s do not run, and are skipped: %s", tiles, cause)
        return None

    def _compile(
        self, tokens: int, candidates: Sequence[Tiles], tick: Callable[[str], None]
    ) -> None:
        """In threads, as Triton's compiler lets go of the GIL. No kernel is specialized on the
        number of rows, so one masked row compiles what the point will run."""
        model, device = self._workload.model, self._device
        x = torch.zeros((1, model.hidden), dtype=DTYPE, device=device)
        weights = torch.zeros((1, model.topk), device=device)
        ids = torch.full((1, model.topk), -1, dtype=torch.int32, device=device)

        def warm(tiles: Tiles | None) -> None:
            experts, size = self._with(self._experts, tokens, tiles), self._size(tokens)
            with suppress(Exception):  # it fails again when it is measured, and is judged there
                TILED.run(experts, Chunk(x, None, weights, ids, torch.empty_like(x)), size)

        warm(None)  # the kernels that the threads share
        with ThreadPoolExecutor(min(16, len(os.sched_getaffinity(0)))) as pool:
            for tiles, _ in zip(candidates, pool.map(warm, candidates), strict=True):
                tick(f"compiled {tiles}")

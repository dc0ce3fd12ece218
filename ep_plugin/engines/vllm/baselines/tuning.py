"""Tunes a baseline at its first call with each token count, which must not be in a capture."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from math import inf

import torch
from torch import Tensor
from triton.errors import TritonError
from vllm.model_executor.layers.fused_moe import override_config
from vllm.utils.flashinfer import autotune

from ep_plugin.engines.vllm.baselines.case import Case, Kernel
from ep_plugin.ops.library import capture

Tiles = dict[str, int] | None  # None is vLLM's own choice

# The winners in vLLM's tuned files for the H100 and H200, for shapes like DeepSeek's.
_KEYS = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M", "num_warps", "num_stages")
_BF16 = (
    (16, 32, 64, 1, 4, 4), (16, 64, 64, 1, 4, 5), (16, 64, 128, 1, 4, 5), (16, 64, 256, 1, 4, 3),
    (16, 128, 128, 1, 8, 3), (16, 256, 128, 1, 8, 2), (32, 128, 64, 16, 4, 4),
    (64, 64, 64, 1, 4, 3), (64, 128, 64, 1, 4, 4), (128, 128, 64, 1, 8, 3),
    (128, 256, 64, 1, 8, 4), (128, 256, 64, 16, 8, 4),
)  # fmt: skip
_FP8 = (
    (8, 32, 128, 1, 4, 5), (8, 64, 128, 1, 4, 4), (16, 64, 128, 1, 4, 5), (16, 128, 128, 1, 4, 3),
    (16, 128, 128, 1, 8, 4), (32, 128, 128, 16, 4, 3), (64, 128, 128, 1, 4, 4),
    (64, 128, 128, 16, 4, 4), (64, 128, 128, 64, 4, 3),
)  # fmt: skip

_CALLS, _REPLAYS = 8, 3


def autotuned(kernel: Kernel | str) -> Kernel | str:
    """By FlashInfer's tuner, which the server runs for every size at its start."""
    if isinstance(kernel, str):
        return kernel
    tuned: set[int] = set()

    def call(x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        if len(x) not in tuned:
            with autotune(tune_mode=True, tuning_buckets=(len(x),)):
                kernel(x, weights, ids)
            tuned.add(len(x))
        return kernel(x, weights, ids)

    return call


def candidates(fp8: bool, rows_per_expert: float) -> list[Tiles]:
    """Those whose height suits that many rows."""
    rows = min(max(rows_per_expert, 2), 128)
    fitting = (tile for tile in (_FP8 if fp8 else _BF16) if tile[0] / 8 <= rows <= 2 * tile[0])
    return [None, *(dict(zip(_KEYS, tile, strict=True), SPLIT_K=1) for tile in fitting)]


class TileSearch:
    """Finds Triton's fastest tiles, once for all copies of some weights."""

    def __init__(self) -> None:
        self._best: dict[object, Tiles] = {}

    def tuned(self, case: Case, triton: Kernel) -> Kernel:
        return partial(self._call, case, triton)

    def _call(self, case: Case, triton: Kernel, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        experts = case.experts
        key = (experts.gate.format, *experts.gate.shape, experts.num_global, len(x))
        if key not in self._best:
            # Each call has other experts, so that no cache holds their weights.
            shifts = (call * experts.num_global // _CALLS for call in range(_CALLS))
            routings = [(ids + shift) % experts.num_global for shift in shifts]

            def run() -> None:
                for routing in routings:
                    triton(x, weights, routing)

            choices = candidates(bool(case.scales), ids.numel() / experts.num_global)
            self._best[key] = min(choices, key=partial(_milliseconds, run))
        with override_config(self._best[key]):
            return triton(x, weights, ids)


def _milliseconds(run: Callable[[], None], tiles: Tiles) -> float:
    with override_config(tiles):
        try:
            run()
        except TritonError:  # too large for this GPU, or too small for this Triton
            return inf
        _, replay = capture(run)
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(_REPLAYS + 1)]
    for mark in marks:
        replay()
        mark.record()
    marks[-1].synchronize()
    return float(min(start.elapsed_time(end) for start, end in pairwise(marks)))

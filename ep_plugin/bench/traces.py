"""Saved routing: a .npy file of expert ids, as vLLM's routed-experts capture returns them."""

import hashlib
from functools import lru_cache
from pathlib import Path
from tokenize import TokenError
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ep_plugin.bench.errors import InputError
from ep_plugin.bench.models import Model
from ep_plugin.bench.routings import seed_of

_FORMAT = "Save integer ids, [tokens, topk] or [tokens, layers, topk], with numpy.save."
_OTHER_MODEL = "Give the --model that it was saved from."


class Trace(NamedTuple):
    layers: list[NDArray[Any]]  # each [tokens, topk]
    digest: str  # of the ids, however they were stored
    highest: int

    def window(self, seed: int, rank: int, tokens: int, batch: int) -> NDArray[np.int32]:
        """As in a real step, all ranks are in one layer. They take adjacent runs of its tokens."""
        layer = self.layers[(seed_of("layer", seed) + batch) % len(self.layers)]
        start = (seed_of("window", seed, tokens, batch) + rank * tokens) % len(layer)
        return np.ascontiguousarray(layer[(start + np.arange(tokens)) % len(layer)], dtype=np.int32)


def read_trace(path: Path, model: Model) -> Trace:
    try:
        status = path.stat()
        return _read(path, model, (status.st_ino, status.st_size, status.st_mtime_ns))
    except OSError as error:
        raise InputError(f"the trace {path} cannot be read ({error.strerror}). {_FORMAT}") from None


@lru_cache(maxsize=1)
def _read(path: Path, model: Model, version: object) -> Trace:
    ids = _open(path)
    _check(ids, model, f"the trace {path}")
    layers = list(ids.swapaxes(0, 1)) if ids.ndim == 3 else [ids]
    # vLLM leaves zeros for the dense layers, which would send every token to expert 0.
    layers = [layer.copy() for layer in layers if layer.any() and layer.max() >= 0]
    if not layers:
        raise InputError(
            f"the trace {path} routes nothing: each layer is all 0 or all -1. Capture it again, "
            "with --enable-return-routed-experts."
        )
    hasher = hashlib.sha256(repr((len(layers), *layers[0].shape)).encode())
    for layer in layers:
        hasher.update(layer.astype("<i4").tobytes())
    return Trace(layers, hasher.hexdigest()[:16], int(ids.max()))


def _open(path: Path) -> NDArray[Any]:
    """Mapped, which never unpickles, nor allocates what a damaged header asks for."""
    try:
        return np.asarray(np.lib.format.open_memmap(path, mode="r"))
    except (ValueError, OverflowError, SyntaxError, TokenError) as error:
        raise InputError(
            f"the trace {path} is not a whole .npy file of numbers ({error}). {_FORMAT}"
        ) from None


def _check(ids: NDArray[Any], model: Model, name: str) -> None:
    if ids.dtype.kind not in "iu" or ids.ndim not in (2, 3) or not ids.size:
        raise InputError(f"{name} holds {ids.dtype} of shape {list(ids.shape)}. {_FORMAT}")
    if ids.shape[-1] != model.topk:
        raise InputError(
            f"{name} has {ids.shape[-1]} experts per token, but {model.name} has {model.topk}. "
            f"{_OTHER_MODEL}"
        )
    lowest, highest = int(ids.min()), int(ids.max())
    if lowest < -1 or highest >= model.num_experts:
        where = np.unravel_index(ids.argmin() if lowest < -1 else ids.argmax(), ids.shape)
        raise InputError(
            f"{name} has id {ids[where]} at {list(map(int, where))}, but {model.name} has experts "
            f"0 to {model.num_experts - 1}, and -1 masks a slot. {_OTHER_MODEL}"
        )

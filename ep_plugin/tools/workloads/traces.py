"""Saved routing: a .npy file of expert ids, as vLLM's routed-experts capture returns them."""

import hashlib
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ep_plugin.errors import InputError
from ep_plugin.tools.workloads.models import Model
from ep_plugin.tools.workloads.routings import seed_of

MAX_BYTES = 256 << 20
_HASHED_AT_ONCE = 1 << 20  # ids, since each takes four bytes meanwhile

_FORMAT = "Save integer ids, [tokens, topk] or [tokens, layers, topk], with numpy.save."
_OTHER_MODEL = "Give the --model that it was saved from."


class Recording(NamedTuple):
    """A trace that is shipped. Its ids mean nothing for another number of experts or top-k."""

    path: Path
    source: str
    num_experts: int
    topk: int


# integration/record_routing.py records them.
RECORDINGS = {
    "granite": Recording(
        Path(__file__).with_name("recorded") / "granite.npy",
        "ibm-granite/granite-3.1-1b-a400m-instruct",
        num_experts=32,
        topk=8,
    )
}


class Trace(NamedTuple):
    layers: NDArray[Any]  # [layers, tokens, topk]
    digest: str  # of the ids, however they were stored
    highest: int

    def window(self, seed: int, rank: int, tokens: int, batch: int) -> NDArray[np.int32]:
        """As in a real step, all ranks are in one layer. They take adjacent runs of its tokens."""
        layer = self.layers[(seed_of("layer", seed) + batch) % len(self.layers)]
        start = (seed_of("window", seed, tokens, batch) + rank * tokens) % len(layer)
        return np.ascontiguousarray(layer[(start + np.arange(tokens)) % len(layer)], dtype=np.int32)


def read_recording(name: str, model: Model) -> Trace:
    recording = RECORDINGS[name]
    if (model.num_experts, model.topk) != (recording.num_experts, recording.topk):
        raise InputError(
            f"--routing {name} was recorded with top-{recording.topk} of {recording.num_experts} "
            f"experts, and {model.name} has top-{model.topk} of {model.num_experts}. Give --model "
            f"{recording.source}, or the path of a trace of your own model."
        )
    return read_trace(recording.path, model)


def read_trace(path: Path, model: Model) -> Trace:
    try:
        status = path.stat()
        if status.st_size > MAX_BYTES:
            raise InputError(
                f"the trace {path} is over the limit of {MAX_BYTES >> 20} MiB. Save fewer of its "
                "tokens, or its ids as int16."
            )
        return _read(path, model, (status.st_ino, status.st_size, status.st_mtime_ns))
    except OSError as error:
        raise InputError(f"the trace {path} cannot be read ({error.strerror}). {_FORMAT}") from None


@lru_cache(maxsize=1)
def _read(path: Path, model: Model, version: object) -> Trace:
    ids = _open(path)
    _check(ids, model, f"the trace {path}")
    layers = ids.swapaxes(0, 1) if ids.ndim == 3 else ids[None]
    # vLLM leaves zeros for the dense layers, which would send every token to expert 0.
    layers = layers[layers.any(axis=(1, 2)) & (layers.max(axis=(1, 2)) >= 0)]
    if not len(layers):
        raise InputError(
            f"the trace {path} routes nothing: each layer is all 0 or all -1. Capture it again, "
            "with --enable-return-routed-experts."
        )
    hasher = hashlib.sha256(repr(layers.shape).encode())
    for start in range(0, len(layers), step := 1 + _HASHED_AT_ONCE // layers[0].size):
        hasher.update(layers[start : start + step].astype("<i4").tobytes())
    return Trace(layers, hasher.hexdigest()[:16], int(ids.max()))


def _open(path: Path) -> NDArray[Any]:
    """Mapped, which never unpickles, nor allocates what a damaged header asks for."""
    try:
        with np.errstate(over="raise"):
            mapped = np.lib.format.open_memmap(path, mode="r")
    except OSError:
        raise
    except Exception:  # NumPy evaluates the header as Python, and lets errors of every type out
        raise InputError(
            f"the trace {path} is not a whole .npy file of numbers. {_FORMAT}"
        ) from None
    if mapped.offset + mapped.nbytes != path.stat().st_size:
        raise InputError(
            f"the trace {path} has more bytes after its first array. Join the arrays with "
            "numpy.concatenate, and save them once."
        )
    return np.asarray(mapped)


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

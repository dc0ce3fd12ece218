"""The tables that GGUF's I-quants and MXFP4 look their weights up in, from the `gguf` package.

A codebook is 32-bit words. The first four have 16 signed levels, and the others a grid's entries.
An entry of four weights has their magnitudes as bytes. An entry of eight has a nibble for each,
which names its level; with its sign set, a weight has the level that lies four further on.
"""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from ep_plugin.ops.packed import LAYOUTS, LEVELS


def codebook(format: str, device: torch.device) -> Tensor | None:
    """The first call for a device copies to it, and so must not be captured in a graph."""
    name = LAYOUTS[format].codebook
    return None if name is None else on_device(name, device)


@cache
def on_device(name: str, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.from_numpy(_build(name)).to(device)


def _build(name: str) -> np.ndarray:
    try:
        from gguf import quants
    except ImportError:
        raise ValueError(
            f"{name} weights need the tables of the gguf package; run: pip install 'gguf>=0.19'"
        ) from None

    kind, levels, entries = getattr(quants, name), np.zeros(LEVELS, np.int8), np.zeros(0, np.uint8)
    kind.init_grid()
    if kind.grid is None:
        levels[:] = kind.kvalues
    elif kind.grid_shape[1] == 4:
        entries = kind.grid.astype(np.uint8).ravel()
    else:
        values, places = np.unique(kind.grid.ravel(), return_inverse=True)
        entries = (places[::2] | places[1::2] << 4).astype(np.uint8)
        both = values, -values
        if shift := getattr(kind, "delta", None):  # IQ1's sign is that of a shift, the unit here
            both = values / shift + 1, values / shift - 1
        levels.reshape(-1, 4)[:2, : len(values)] = both
    return np.concatenate([levels.view(np.int32), entries.view(np.int32)])

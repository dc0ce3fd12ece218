"""Keeps the rows and slots that are not a rank's away from kernels that would trust them.

`names` is int32 [global experts]: the id by which a kernel knows each of the rank's experts, and -1
for the others. A slot is live if its expert has a name, and a row if one of its slots is. All
tensors are contiguous.
"""

import torch
from torch import Tensor

from ep_plugin.ops.library import on_device

_BLOCK = 2048
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}  # not every GPU's Triton knows FP8


def screen_input(
    x: Tensor, weights: Tensor, ids: Tensor, names: Tensor, fillers: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """x, weights and ids, in which dead rows are zero, live slots have their names, and each dead
    slot has weight zero and its id from `fillers` [k]."""
    new_x = torch.empty_like(x)
    if not x.is_cuda:
        keep_live_rows(x, ids, names, new_x)
        named = _named(ids, names)
        return new_x, weights.masked_fill(named < 0, 0), torch.where(named < 0, fillers, named)
    new_weights, new_ids = torch.empty_like(weights), torch.empty_like(ids)
    launch(ids, names, x, new_x, (weights, fillers, new_weights, new_ids))
    return new_x, new_weights, new_ids


def keep_live_rows(rows: Tensor, ids: Tensor, names: Tensor, out: Tensor) -> None:
    """Copies the live rows to `out`, and zeroes its others."""
    if rows.is_cuda:
        launch(ids, names, rows, out, (None,) * 4)
    else:
        live = (_named(ids, names) >= 0).any(1, keepdim=True)
        torch.mul(_bits(rows), live, out=_bits(out))


def launch(
    ids: Tensor, names: Tensor, rows: Tensor, out: Tensor, routing: tuple[Tensor | None, ...]
) -> None:
    from ep_plugin.ops.triton_screen import screen_kernel

    if rows.shape != out.shape or rows.dtype != out.dtype or len(ids) != len(rows):
        raise ValueError(
            f"expected {len(ids)} rows like {out.dtype} {list(out.shape)}, "
            f"not {rows.dtype} {list(rows.shape)}"
        )
    topk, cols = ids.shape[1], rows.shape[1]
    with on_device(rows.device):
        screen_kernel[len(rows), -(-cols // _BLOCK)](
            ids, names, _bits(rows), _bits(out), *routing, NUM_EXPERTS=len(names),
            TOPK=topk, SLOTS=max(2, 1 << (topk - 1).bit_length()), COLS=cols, BLOCK=_BLOCK,
        )  # fmt: skip


def _named(ids: Tensor, names: Tensor) -> Tensor:
    unknown = (ids < 0) | (ids >= len(names))
    return names[ids.masked_fill(unknown, 0)].masked_fill_(unknown, -1)


def _bits(tensor: Tensor) -> Tensor:
    return tensor.view(_BITS[tensor.itemsize])

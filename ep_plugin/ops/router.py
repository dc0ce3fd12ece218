"""Ops over csrc/router."""

import torch
from torch import Tensor

from ep_plugin.abi import FEW_TOKENS, MAX_GATE_COLS, PACK_BYTES, SCORINGS
from ep_plugin.ops import extension
from ep_plugin.ops.library import address, dtype_code, kernel_op, optional_address, stream_of


def gate_takes(x: Tensor, gate: Tensor) -> bool:
    def is_in_packs(rows: Tensor) -> bool:
        aligned = rows.is_contiguous() and rows.data_ptr() % PACK_BYTES == 0
        return aligned and rows.dtype == torch.bfloat16 and rows.shape[1] * 2 % PACK_BYTES == 0

    fits = 0 < len(x) <= FEW_TOKENS and x.shape[1] <= MAX_GATE_COLS
    return fits and is_in_packs(x) and is_in_packs(gate)


@kernel_op("logits")
def gate_logits(x: Tensor, gate: Tensor, logits: Tensor) -> None:
    """logits [T, experts] = x [T, hidden] times gate [experts, hidden], where gate_takes() them."""
    (tokens, hidden), experts = x.shape, len(gate)
    extension.load().gate_logits(
        x=address("x", x, torch.bfloat16, tokens, hidden),
        gate=address("gate", gate, torch.bfloat16, experts, hidden),
        logits=address("logits", logits, logits.dtype, tokens, experts),
        dtype=dtype_code("logits", logits),
        tokens=tokens,
        experts=experts,
        hidden=hidden,
        stream=stream_of(x),
    )


@kernel_op("weights", "ids")
def choose_experts(
    logits: Tensor,
    bias: Tensor | None,
    padding: Tensor | None,
    scoring: str,
    groups: int,
    kept_groups: int,
    renormalize: bool,
    scale: float,
    weights: Tensor,
    ids: Tensor,
) -> None:
    """Writes weights and ids [T, k], as experts.router.Router describes them."""
    (tokens, experts), topk = logits.shape, ids.shape[1]
    if tokens == 0:
        return
    extension.load().choose_experts(
        logits=address("logits", logits, logits.dtype, tokens, experts),
        bias=optional_address("bias", bias, torch.float32, experts),
        padding=optional_address("padding", padding, torch.bool, tokens),
        weights=address("weights", weights, torch.float32, tokens, topk),
        ids=address("ids", ids, torch.int32, tokens, topk),
        tokens=tokens,
        experts=experts,
        topk=topk,
        groups=groups,
        kept_groups=kept_groups,
        scoring=SCORINGS.index(scoring),
        renormalize=renormalize,
        scale=scale,
        dtype=dtype_code("logits", logits),
        stream=stream_of(logits),
    )

"""Finds the padding rows that vLLM's router has left unmasked.

Attention does not write such a row, so it holds whatever was in memory. Computed, it would read
experts that no token needs, and a NaN in it would be reported as a wrong answer.
"""

import logging
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm import envs
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask

from ep_plugin.engines.vllm import patches

logger = logging.getLogger(__name__)

_SKIP_PADDING = patches.SKIP_PADDING.name

building_a_draft = ContextVar("building_a_draft", default=False)


def have_padding_marked() -> None:
    """Only vLLM's model runner knows which rows are padding, and with that variable at 0 it does
    not say. The variable is for kernels that cannot take an id of -1, so it keeps that meaning."""
    if not getattr(envs, _SKIP_PADDING):
        patches.SKIP_PADDING.replace(True)
        logger.info(
            "ep-plugin: padding is left out in spite of %s=0, which only keeps ids of -1 away from "
            "vLLM's expert kernels.",
            _SKIP_PADDING,
        )


def leave_padding_to_vllm() -> None:
    """On its own path nothing stands between the router and those kernels."""
    if getattr(envs, _SKIP_PADDING) != kernels_may_skip_padding():
        patches.SKIP_PADDING.replace(kernels_may_skip_padding())


def kernels_may_skip_padding() -> bool:
    return bool(envs.environment_variables[_SKIP_PADDING]())


def load_draft(stock: Callable[..., None], *args: object, **kwargs: object) -> None:
    token = building_a_draft.set(True)
    try:
        stock(*args, **kwargs)
    finally:
        building_a_draft.reset(token)


@dataclass(frozen=True)
class Padding:
    router_masks: bool
    in_draft: bool
    shares: int  # the TP ranks that share out an engine's batch
    engine: int

    def mask(self, x: Tensor, topk_ids: Tensor) -> Tensor:
        """The ids, with -1 in those rows."""
        if (marked := self.marked(len(x))) is not None:
            topk_ids = torch.where(marked[:, None], -1, topk_ids)
        if self.in_draft:
            # vLLM does not mark a draft's padding. A token that is not finite when it arrives is a
            # bad guess whatever its experts add, and the target then rejects it.
            size = torch.linalg.vector_norm(x, 1, dim=1, keepdim=True, dtype=torch.float32)
            topk_ids = torch.where(size < torch.inf, topk_ids, -1)
        return topk_ids

    def marked(self, rows: int) -> Tensor | None:
        """Routers read the first rows of the batch's marks, also on a rank that has later ones.
        Some models cut the marks to the rank's share beforehand, and those are left as they are."""
        first_rows: Tensor | None = get_moe_padding_mask(rows)
        if first_rows is not None and self.shares > 1:
            context, start = get_forward_context(), get_tensor_model_parallel_rank() * rows
            tokens = int(context.dp_metadata.num_tokens_across_dp_cpu[self.engine])
            if start and len(context.is_padding) == tokens and rows == -(-tokens // self.shares):
                own: Tensor = context.is_padding[start : start + rows]
                return own if len(own) == rows else F.pad(own, (0, rows - len(own)), value=True)
        return None if self.router_masks else first_rows

"""Finds the padding rows that vLLM's router has left unmasked.

Attention does not write such a row, so it holds whatever was in memory. Computed, it would read
experts that no token needs, and a NaN in it would be reported as a wrong answer.
"""

import re
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask


def is_draft(config: Any, layer_name: str) -> bool:
    """A DeepSeek draft's layers follow the target's in number."""
    number = re.search(r"\d+", layer_name)
    layers = config.model_config.hf_text_config.num_hidden_layers
    return number is not None and int(number[0]) >= layers


@dataclass(frozen=True)
class Padding:
    router_masks: bool
    in_draft: bool
    shares: int  # the TP ranks that share out an engine's batch
    engine: int

    def mask(self, x: Tensor, topk_ids: Tensor) -> Tensor:
        """The ids, with -1 in those rows."""
        if (marked := self._marked(len(x))) is not None:
            topk_ids = torch.where(marked[:, None], -1, topk_ids)
        if self.in_draft:
            # vLLM does not mark a draft's padding. A token that arrives as NaN stays so in the
            # residual, whatever its experts add.
            topk_ids = torch.where(
                x.sum(1, keepdim=True, dtype=torch.float32).isnan(), -1, topk_ids
            )
        return topk_ids

    def _marked(self, rows: int) -> Tensor | None:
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

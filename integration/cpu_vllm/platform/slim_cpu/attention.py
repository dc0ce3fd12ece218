"""Paged attention in plain torch, for models without MLA. compile.sh leaves vLLM's kernel out.

The cache is [blocks, KV heads, block size, 2 x head size], with each key before its value.
"""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.v1.attention.backend import AttentionType, CommonAttentionMetadata
from vllm.v1.attention.backends import cpu_attn


class Builder(cpu_attn.CPUAttentionMetadataBuilder):
    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> CommonAttentionMetadata:
        if common_attn_metadata.causal is not True:
            raise NotImplementedError("The slim CPU build of vLLM has only causal attention.")
        return common_attn_metadata


class Attention(cpu_attn.CPUAttentionBackendImpl):
    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        for feature, used in {
            f"{self.attn_type} attention": self.attn_type != AttentionType.DECODER,
            "ALiBi": self.alibi_slopes is not None,
            "attention sinks": self.sinks is not None,
            "a sliding window": self.sliding_window != -1,
            "a cap on attention logits": self.logits_soft_cap,
            "an FP8 KV cache": self.kv_cache_dtype.startswith("fp8"),
        }.items():
            if used:
                raise NotImplementedError(f"The slim CPU build of vLLM does not support {feature}.")

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        (rows,) = torch.where(slot_mapping >= 0)  # padding has no slot
        slots, block_size = slot_mapping[rows], kv_cache.shape[2]
        kv_cache[slots // block_size, :, slots % block_size] = torch.cat([key, value], -1)[rows]

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: CommonAttentionMetadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        output.zero_()  # for padding, and for a warm-up, which has no metadata
        if attn_metadata is None:
            return output
        for request, (start, end) in enumerate(pairwise(attn_metadata.query_start_loc.tolist())):
            length = int(attn_metadata.seq_lens[request])
            blocks = attn_metadata.block_table_tensor[request, : -(-length // kv_cache.shape[2])]
            cached = kv_cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length]
            # The queries are the sequence's last tokens, where is_causal would take its first.
            visible = torch.ones((end - start, length), dtype=torch.bool).tril(length - end + start)
            output[start:end] = F.scaled_dot_product_attention(
                query[start:end].transpose(0, 1).float(),
                *cached.float().chunk(2, dim=-1),
                attn_mask=visible,
                scale=self.scale,
                enable_gqa=True,
            ).transpose(0, 1)
        return output


class Backend(cpu_attn.CPUAttentionBackend):
    @staticmethod
    def get_impl_cls() -> type[Attention]:
        return Attention

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder
